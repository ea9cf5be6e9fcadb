"""The attention layers of a network: the UNet's transformers and the VAE's single attention."""

from dataclasses import replace
from typing import Any

from diffusers.models import attention_processor as processors
from diffusers.models.activations import GEGLU
from diffusers.models.attention import BasicTransformerBlock, FeedForward
from diffusers.models.transformers.transformer_2d import Transformer2DModel
from torch import Tensor

from sdfast.backends.operands import Activation, Epilogue, Linear, Norm
from sdfast.backends.reference import Backend
from sdfast.blocks import fp8
from sdfast.blocks.layers import FOR_GROUP_NORM, Conditioning
from sdfast.blocks.packing import Packer, expect, require, stack

# These differ only in how they compute the same softmax attention.
PLAIN_PROCESSORS = (
    processors.AttnProcessor,
    processors.AttnProcessor2_0,
    processors.FusedAttnProcessor2_0,
    processors.SlicedAttnProcessor,
    processors.XFormersAttnProcessor,
)
IP_PROCESSORS = (processors.IPAdapterAttnProcessor, processors.IPAdapterAttnProcessor2_0)
FOR_LAYER_NORM = Epilogue(statistics="rows")


def _expect_attention(attention: Any, standalone: bool = False) -> None:
    expect(attention, processors.Attention)
    processor = type(attention.processor)
    known = PLAIN_PROCESSORS + IP_PROCESSORS * attention.is_cross_attention
    require(processor in known, f"unknown attention processor {processor.__name__}")
    extras = (attention.spatial_norm, attention.norm_q, attention.norm_k, attention.norm_cross)
    plain = not any(extras) and attention.scale_qk and attention.rescale_output_factor == 1
    wrapped = (attention.group_norm is not None, attention.residual_connection)
    require(plain and wrapped == (standalone, standalone), "an attention variant")


def _projections(attention: Any, packer: Packer, names: str) -> Linear:
    """Those of `qkv` or of `kv`, side by side. After `fuse_qkv_projections`, stock reads its own copy."""
    if isinstance(attention.processor, processors.FusedAttnProcessor2_0):
        return packer.linear(getattr(attention, f"to_{names}"))
    return stack([packer.linear(getattr(attention, f"to_{name}")) for name in names])


class SelfAttention:
    def __init__(self, attention: Any, packer: Packer, norm: Norm | None = None) -> None:
        qkv = _projections(attention, packer, "qkv")
        if norm:
            qkv = fp8.normalised(qkv.after(norm)) if packer.fp8 else qkv.after(norm)
        self.heads, self.qkv = attention.heads, packer.keep(qkv)
        self.out = packer.keep(packer.linear(attention.to_out[0]))

    def __call__(self, ops: Backend, x: Activation, epilogue: Epilogue) -> Activation:
        qkv = ops.linear(x.tensor, self.qkv, row_statistics=x.row_statistics).tensor
        query, key, value = qkv.flatten(1, 2).chunk(3, dim=-1)
        attended = ops.attention(query, key, value, self.heads).unflatten(1, qkv.shape[1:3])
        return ops.linear(attended, self.out, epilogue)


class CrossAttention:
    def __init__(self, attention: Any, packer: Packer, norm: Norm) -> None:
        self.heads, self.query = attention.heads, packer.keep(packer.linear(attention.to_q).after(norm))
        self.out = packer.keep(packer.linear(attention.to_out[0]))
        # The sum of two attentions needs no pass of its own: the second is a bypass with the same weights.
        self.out_of_two = packer.vary(self.out, bypass=self.out.weight)
        self.module, self.keys_values = attention, packer.text.add(_projections(attention, packer, "kv"))
        self.adapter: list[Tensor] = []  # the key and value weights of an IP-Adapter that is in the model
        if isinstance(processor := attention.processor, IP_PROCESSORS):
            require(len(processor.to_k_ip) == 1, "several IP-Adapters")
            layers = processor.to_k_ip[0], processor.to_v_ip[0]
            self.adapter = [packer.keep(packer.linear(layer)).weight for layer in layers]

    def __call__(self, ops: Backend, conditioning: Conditioning, x: Activation) -> Activation:
        epilogue, prompt = replace(FOR_LAYER_NORM, residual=x.tensor), self._own(conditioning.keys_values)
        if conditioning.reference is None:
            attended = ops.prompt_attention(x.tensor, self.query, *prompt, self.heads, x.row_statistics)
            return ops.linear(attended, self.out, epilogue)
        query = ops.linear(x.tensor, self.query, row_statistics=x.row_statistics).tensor
        attended, referred = (
            ops.attention(query.flatten(1, 2), key, value, self.heads).unflatten(1, query.shape[1:3])
            for key, value in (prompt, self._own(conditioning.reference))
        )
        return ops.linear(attended, self.out_of_two, replace(epilogue, bypass=(referred,)))

    def _own(self, keys_values: Tensor) -> tuple[Tensor, Tensor]:
        """This layer's keys and values, among those of all layers."""
        key, value = keys_values[..., self.keys_values].chunk(2, dim=-1)
        return key, value


class TransformerBlock:
    def __init__(self, block: Any, packer: Packer, project_out: Linear | None) -> None:
        """A transformer's last block takes in the projection that follows it."""
        expect(block, BasicTransformerBlock)
        expect(block.ff, FeedForward)
        expect(block.ff.net[0], GEGLU)
        plain = block.norm_type == "layer_norm" and block.pos_embed is None and not block.only_cross_attention
        require(plain and block.attn2 is not None and block.attn2.is_cross_attention, "a transformer variant")
        _expect_attention(block.attn1)
        _expect_attention(block.attn2)
        self.self_attention = SelfAttention(block.attn1, packer, packer.norm(block.norm1))
        self.cross_attention = CrossAttention(block.attn2, packer, packer.norm(block.norm2))
        expand = replace(packer.linear(block.ff.net[0].proj), geglu=True).after(packer.norm(block.norm3))
        contract = packer.linear(block.ff.net[2])
        if project_out:
            contract = _compose(project_out, contract)
        if packer.fp8:
            expand, contract = fp8.feed_forward(expand, contract)
        self.expand, self.contract = packer.keep(expand), packer.keep(contract)

    def __call__(self, ops: Backend, conditioning: Conditioning, x: Activation, image: Tensor) -> Activation:
        """`image` is the transformer's input, which its last block adds."""
        x = self.self_attention(ops, x, replace(FOR_LAYER_NORM, residual=x.tensor))
        x = self.cross_attention(ops, conditioning, x)
        hidden = ops.linear(x.tensor, self.expand, row_statistics=x.row_statistics).tensor
        if self.contract.bypass is None:
            return ops.linear(hidden, self.contract, replace(FOR_LAYER_NORM, residual=x.tensor))
        return ops.linear(hidden, self.contract, replace(FOR_GROUP_NORM, bypass=(x.tensor,), residual=image))


class Transformer:
    def __init__(self, model: Any, packer: Packer) -> None:
        expect(model, Transformer2DModel)
        require(model.is_input_continuous, "a transformer variant")
        self.norm = packer.keep(packer.norm(model.norm))
        self.project_in = packer.keep(packer.linear(model.proj_in))
        *blocks, last = model.transformer_blocks
        self.blocks = [TransformerBlock(block, packer, None) for block in blocks]
        self.blocks.append(TransformerBlock(last, packer, packer.linear(model.proj_out)))

    def __call__(self, ops: Backend, conditioning: Conditioning, image: Activation) -> Activation:
        x = ops.linear(ops.group_norm([image], self.norm), self.project_in, FOR_LAYER_NORM)
        for block in self.blocks:
            x = block(ops, conditioning, x, image.tensor)
        return x


class ImageAttention:
    def __init__(self, attention: Any, packer: Packer) -> None:
        _expect_attention(attention, standalone=True)
        self.norm = packer.keep(packer.norm(attention.group_norm))
        self.attention = SelfAttention(attention, packer)

    def __call__(self, ops: Backend, conditioning: None, x: Activation) -> Activation:
        normalised = Activation(ops.group_norm([x], self.norm))
        return self.attention(ops, normalised, replace(FOR_GROUP_NORM, residual=x.tensor))


def _compose(outer: Linear, inner: Linear) -> Linear:
    """outer(inner(hidden) + x) is one product: both layers on `hidden`, and `outer` on the bypass `x`."""
    assert outer.bias is not None and inner.bias is not None
    weight, dtype = outer.weight.float(), outer.weight.dtype
    bias = weight @ inner.bias.float() + outer.bias
    return Linear((weight @ inner.weight.float()).to(dtype), bias.to(dtype), bypass=outer.weight)
