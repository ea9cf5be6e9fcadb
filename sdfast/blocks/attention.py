"""The attention layers of a network: the UNet's transformers and the VAE's single attention."""

from typing import Any

from diffusers.models import attention_processor as processors
from diffusers.models.activations import GEGLU
from diffusers.models.attention import BasicTransformerBlock, FeedForward
from diffusers.models.transformers.transformer_2d import Transformer2DModel
from torch import Tensor

from sdfast.backends.weights import Bypass, Linear
from sdfast.blocks.layers import Conditioning
from sdfast.blocks.packing import Packer, expect, require, stack

# These differ only in how they compute the same softmax attention.
PLAIN_PROCESSORS = (
    processors.AttnProcessor,
    processors.AttnProcessor2_0,
    processors.SlicedAttnProcessor,
    processors.XFormersAttnProcessor,
)


def _expect_attention(attention: Any, standalone: bool = False) -> None:
    expect(attention, processors.Attention)
    processor = type(attention.processor)
    require(processor in PLAIN_PROCESSORS, f"unknown attention processor {processor.__name__}")
    extras = (attention.spatial_norm, attention.norm_q, attention.norm_k, attention.norm_cross)
    plain = not any(extras) and attention.scale_qk and attention.rescale_output_factor == 1
    wrapped = (attention.group_norm is not None, attention.residual_connection)
    require(plain and wrapped == (standalone, standalone), "an attention variant")


class SelfAttention:
    def __init__(self, attention: Any, packer: Packer) -> None:
        self.ops, self.heads = packer.ops, attention.heads
        self.qkv = stack([packer.linear(layer) for layer in (attention.to_q, attention.to_k, attention.to_v)])
        self.out = packer.linear(attention.to_out[0])

    def __call__(self, x: Tensor, residual: Tensor) -> Tensor:
        query, key, value = self.ops.linear(x, self.qkv).flatten(1, 2).chunk(3, dim=-1)
        attended = self.ops.attention(query, key, value, self.heads).unflatten(1, x.shape[1:3])
        return self.ops.linear(attended, self.out, residual=residual)


class CrossAttention:
    def __init__(self, attention: Any, packer: Packer) -> None:
        self.ops, self.heads = packer.ops, attention.heads
        self.query, self.out = packer.linear(attention.to_q), packer.linear(attention.to_out[0])
        self.key = packer.text.add(packer.linear(attention.to_k))
        self.value = packer.text.add(packer.linear(attention.to_v))

    def __call__(self, x: Tensor, keys_values: Tensor) -> Tensor:
        query = self.ops.linear(x, self.query).flatten(1, 2)
        key, value = keys_values[..., self.key], keys_values[..., self.value]
        attended = self.ops.attention(query, key, value, self.heads).unflatten(1, x.shape[1:3])
        return self.ops.linear(attended, self.out, residual=x)


class TransformerBlock:
    def __init__(self, block: Any, packer: Packer) -> None:
        expect(block, BasicTransformerBlock)
        expect(block.ff, FeedForward)
        expect(block.ff.net[0], GEGLU)
        plain = block.norm_type == "layer_norm" and block.pos_embed is None and not block.only_cross_attention
        require(plain and block.attn2 is not None and block.attn2.is_cross_attention, "a transformer variant")
        _expect_attention(block.attn1)
        _expect_attention(block.attn2)
        self.ops = packer.ops
        self.self_attention = SelfAttention(block.attn1, packer)
        self.cross_attention = CrossAttention(block.attn2, packer)
        self.self_attention.qkv = self.self_attention.qkv.after(packer.norm(block.norm1))
        self.cross_attention.query = self.cross_attention.query.after(packer.norm(block.norm2))
        self.expand = packer.linear(block.ff.net[0].proj).after(packer.norm(block.norm3))
        self.contract = packer.linear(block.ff.net[2])
        for layer in (self.self_attention.out, self.cross_attention.out, self.contract):
            layer.feeds_layer_norm = True

    def __call__(self, conditioning: Conditioning, x: Tensor) -> tuple[Tensor, Tensor]:
        """Stops short of `contract`: returns its input, and the residual to add to its output."""
        x = self.cross_attention(self.self_attention(x, x), conditioning.keys_values)
        return self.ops.linear(x, self.expand, geglu=True), x


class Transformer:
    def __init__(self, model: Any, packer: Packer) -> None:
        expect(model, Transformer2DModel)
        require(model.is_input_continuous, "a transformer variant")
        self.ops = packer.ops
        self.norm = packer.norm(model.norm)
        self.project_in, self.project_out = packer.linear(model.proj_in), packer.linear(model.proj_out)
        self.project_in.feeds_layer_norm = True
        *self.blocks, self.last = [TransformerBlock(block, packer) for block in model.transformer_blocks]
        self.last.contract = _compose(self.project_out, self.last.contract)

    def __call__(self, conditioning: Conditioning, image: Tensor) -> Tensor:
        ops = self.ops
        x = ops.linear(ops.group_norm([image], self.norm), self.project_in)
        for block in self.blocks:
            hidden, x = block(conditioning, x)
            x = ops.linear(hidden, block.contract, residual=x)
        # out(contract(hidden) + x) is one product: the composed layer on `hidden`, and `out` on `x`.
        hidden, x = self.last(conditioning, x)
        bypass = Bypass((x,), self.project_out.weight)
        return ops.linear(hidden, self.last.contract, bypass=bypass, residual=image)


class ImageAttention:
    def __init__(self, attention: Any, packer: Packer) -> None:
        _expect_attention(attention, standalone=True)
        self.ops, self.norm = packer.ops, packer.norm(attention.group_norm)
        self.attention = SelfAttention(attention, packer)
        self.attention.out.feeds_norm = True

    def __call__(self, conditioning: Conditioning, x: Tensor) -> Tensor:
        return self.attention(self.ops.group_norm([x], self.norm), x)


def _compose(outer: Linear, inner: Linear) -> Linear:
    assert outer.bias is not None and inner.bias is not None
    weight, dtype = outer.weight.float(), outer.weight.dtype
    bias = weight @ inner.bias.float() + outer.bias
    return Linear((weight @ inner.weight.float()).to(dtype), bias.to(dtype), feeds_norm=True)
