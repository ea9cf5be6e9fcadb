"""The attention layers of a network: the UNet's transformers and the VAE's single attention."""

from dataclasses import replace

from torch import Tensor

from sdfast.backends.layout import repeat_batch
from sdfast.backends.operands import Activation, Attending, Epilogue, Linear, Norm
from sdfast.backends.protocol import Backend
from sdfast.networks.config import LAYER_NORM_EPS, TRANSFORMER_EPS, Config
from sdfast.networks.layers import FOR_GROUP_NORM, Conditioning
from sdfast.networks.packing import Packer, stack


def _projections(name: str, packer: Packer, letters: str) -> Linear:
    """Those of `qkv` or of `kv`, side by side. The weights may hold them so already."""
    if packer.has(joint := f"{name}.to_{letters}"):
        return packer.linear(joint)
    return stack([packer.linear(f"{name}.to_{letter}") for letter in letters])


class SelfAttention:
    def __init__(self, name: str, config: Config, packer: Packer, norm: Norm | None = None) -> None:
        qkv = _projections(name, packer, "qkv")
        self.heads, self.qkv = config.heads[len(qkv.weight) // 3], packer.keep_linear(qkv, norm)
        self.out = packer.keep_linear(packer.linear(f"{name}.to_out.0"))
        self.int8 = packer.rounds_all

    def attend(self, ops: Backend, qkv: Tensor) -> Tensor:
        query, key, value = qkv.flatten(1, 2).chunk(3, dim=-1)
        return ops.attention(query, key, value, self.heads, self.int8).unflatten(1, qkv.shape[1:3])


class CrossAttention:
    def __init__(self, name: str, config: Config, packer: Packer, norm: Norm) -> None:
        query = packer.linear(f"{name}.to_q")
        self.name, self.heads = name, config.heads[len(query.weight)]
        # SD 1.5's heads attend in this layer's own kernel, which saves more than INT8 would.
        self.query = packer.keep_linear(query, norm, small=len(query.weight) // self.heads % 40 == 0)
        self.out = packer.keep_linear(packer.linear(f"{name}.to_out.0"))
        self.keys_values = packer.text.add(_projections(name, packer, "kv"))
        # A host may attend by itself: from queries, keys and values, each [batch, tokens, width].
        self.hosted = packer.hosted.get(f"{name}.attend")

    def for_chain(self, conditioning: Conditioning) -> Attending | None:
        """None if there is more to it than attention to the text."""
        if self.hosted or conditioning.image_prompt is not None:
            return None
        return Attending(self.query, self.out, *self._own(conditioning.keys_values), self.heads)

    def attend(self, ops: Backend, conditioning: Conditioning, x: Activation) -> Tensor:
        """Where it cannot be part of a chain."""
        prompt = self._own(conditioning.keys_values)
        query = ops.linear(x.tensor, self.query, row_statistics=x.row_statistics).tensor
        if self.hosted:
            attended = self.hosted(repeat_batch(query, len(prompt[0])).flatten(1, 2), *prompt)
            return attended.contiguous().unflatten(1, query.shape[1:3])
        assert conditioning.image_prompt is not None
        to_text, to_image = (
            ops.attention(query.flatten(1, 2), key, value, self.heads).unflatten(1, query.shape[1:3])
            for key, value in (prompt, self._own(conditioning.image_prompt))
        )
        return to_text + to_image

    def _own(self, keys_values: Tensor) -> tuple[Tensor, Tensor]:
        """This layer's keys and values, among those of all layers."""
        key, value = keys_values[..., self.keys_values].chunk(2, dim=-1)
        return key, value


class TransformerBlock:
    def __init__(self, name: str, config: Config, packer: Packer, project_out: Linear | None) -> None:
        """A transformer's last block takes in the projection that follows it."""
        norm1, norm2, norm3 = (packer.norm(f"{name}.norm{n}", LAYER_NORM_EPS) for n in "123")
        self.self_attention = SelfAttention(f"{name}.attn1", config, packer, norm1)
        self.cross_attention = CrossAttention(f"{name}.attn2", config, packer, norm2)
        expand = replace(packer.linear(f"{name}.ff.net.0.proj"), geglu=True)
        contract = packer.linear(f"{name}.ff.net.2")
        if project_out:
            contract = _compose(project_out, contract)
        self.expand, self.contract = packer.keep_linear(expand, norm3), packer.keep_linear(contract)

    def after_attention(
        self, ops: Backend, conditioning: Conditioning, attended: Tensor, x: Tensor
    ) -> tuple[Tensor, Tensor]:
        """From self-attention's result and the stream `x`, to the stream and the input of `contract`."""
        own, cross = self.self_attention, self.cross_attention
        if attending := cross.for_chain(conditioning):
            return ops.chain(attended, own.out, self.expand, x, attending)
        stream = ops.linear(attended, own.out, Epilogue(residual=x, statistics="rows"))
        return ops.chain(cross.attend(ops, conditioning, stream), cross.out, self.expand, stream.tensor)


class Transformer:
    def __init__(self, name: str, config: Config, packer: Packer) -> None:
        self.norm = packer.keep(packer.norm(f"{name}.norm", TRANSFORMER_EPS, config.groups))
        self.project_in = packer.keep(packer.linear(f"{name}.proj_in"))
        *others, last = packer.numbered(f"{name}.transformer_blocks")
        self.blocks = [TransformerBlock(block, config, packer, None) for block in others]
        self.blocks.append(TransformerBlock(last, config, packer, packer.linear(f"{name}.proj_out")))

    def __call__(self, ops: Backend, conditioning: Conditioning, image: Activation) -> Activation:
        # One name for each wide tensor in turn, so that it is freed as soon as it has been read.
        inputs, layer, x = ops.group_norm([image], self.norm), self.project_in, None
        for block in self.blocks:
            x, inputs = ops.chain(inputs, layer, block.self_attention.qkv, x)
            inputs = block.self_attention.attend(ops, inputs)
            x, inputs = block.after_attention(ops, conditioning, inputs, x)
            layer = block.contract
        assert x is not None
        return ops.linear(inputs, layer, replace(FOR_GROUP_NORM, bypass=(x,), residual=image.tensor))


class ImageAttention:
    def __init__(self, name: str, config: Config, packer: Packer) -> None:
        self.norm = packer.keep(packer.norm(f"{name}.group_norm", config.eps, config.groups))
        self.attention = SelfAttention(name, config, packer)

    def __call__(self, ops: Backend, conditioning: None, x: Activation) -> Activation:
        qkv = ops.linear(ops.group_norm([x], self.norm), self.attention.qkv).tensor
        epilogue = replace(FOR_GROUP_NORM, residual=x.tensor)
        return ops.linear(self.attention.attend(ops, qkv), self.attention.out, epilogue)


def _compose(outer: Linear, inner: Linear) -> Linear:
    """outer(inner(hidden) + x) as one layer: both on `hidden`, and `outer` on the bypass `x`."""
    assert outer.bias is not None and inner.bias is not None
    weight, dtype = outer.weight.float(), outer.weight.dtype
    bias = weight @ inner.bias.float() + outer.bias
    return Linear((weight @ inner.weight.float()).to(dtype), bias.to(dtype), bypass=outer.weight)
