"""The attention layers of a network: the UNet's transformers and the VAE's single attention."""

from dataclasses import replace

from torch import Tensor

from sdfast.backends.layout import repeat_batch
from sdfast.backends.operands import Activation, Epilogue, Linear, Norm
from sdfast.backends.protocol import Backend
from sdfast.networks.config import LAYER_NORM_EPS, TRANSFORMER_EPS, Config
from sdfast.networks.layers import FOR_GROUP_NORM, Conditioning
from sdfast.networks.packing import Packer, stack

FOR_LAYER_NORM = Epilogue(statistics="rows")
# INT8 costs a pass that quantises the input. That always pays where INT8 is four times as fast. Where it is
# twice as fast, it pays only for layers that widen or narrow a transformer's rows, and only for wide rows.
_ALWAYS_PAYS, _WIDE = 4, 640


def keep_linear(packer: Packer, layer: Linear, norm: Norm | None = None) -> Linear:
    """A transformer's layer, in INT8 where that pays."""
    outputs, inputs = layer.weight.shape
    return packer.keep_rounded(
        layer, norm, 1 if outputs != inputs and min(outputs, inputs) >= _WIDE else _ALWAYS_PAYS
    )


def _projections(name: str, packer: Packer, letters: str) -> Linear:
    """Those of `qkv` or of `kv`, side by side. The weights may hold them so already."""
    if packer.has(joint := f"{name}.to_{letters}"):
        return packer.linear(joint)
    return stack([packer.linear(f"{name}.to_{letter}") for letter in letters])


class SelfAttention:
    def __init__(self, name: str, config: Config, packer: Packer, norm: Norm | None = None) -> None:
        qkv = _projections(name, packer, "qkv")
        self.heads, self.qkv = config.heads[len(qkv.weight) // 3], keep_linear(packer, qkv, norm)
        self.out = keep_linear(packer, packer.linear(f"{name}.to_out.0"))
        self.int8 = packer.int8_speedup >= _ALWAYS_PAYS

    def __call__(self, ops: Backend, x: Activation, epilogue: Epilogue) -> Activation:
        qkv = ops.linear(x.tensor, self.qkv, row_statistics=x.row_statistics).tensor
        query, key, value = qkv.flatten(1, 2).chunk(3, dim=-1)
        attended = ops.attention(query, key, value, self.heads, self.int8).unflatten(1, qkv.shape[1:3])
        return ops.linear(attended, self.out, epilogue)


class CrossAttention:
    def __init__(self, name: str, config: Config, packer: Packer, norm: Norm) -> None:
        self.name, self.query = name, keep_linear(packer, packer.linear(f"{name}.to_q"), norm)
        self.heads = config.heads[len(self.query.weight)]
        self.out = keep_linear(packer, packer.linear(f"{name}.to_out.0"))
        self.keys_values = packer.text.add(_projections(name, packer, "kv"))
        # A host may attend by itself: from queries, keys and values, each [batch, tokens, width].
        self.hosted = packer.hosted.get(f"{name}.attend")

    def __call__(self, ops: Backend, conditioning: Conditioning, x: Activation) -> Activation:
        epilogue, prompt = replace(FOR_LAYER_NORM, residual=x.tensor), self._own(conditioning.keys_values)
        if conditioning.image_prompt is None and not self.hosted:
            attended = ops.prompt_attention(x.tensor, self.query, *prompt, self.heads, x.row_statistics)
            return ops.linear(attended, self.out, epilogue)
        query = ops.linear(x.tensor, self.query, row_statistics=x.row_statistics).tensor
        if self.hosted:
            attended = self.hosted(repeat_batch(query, len(prompt[0])).flatten(1, 2), *prompt)
            return ops.linear(attended.contiguous().unflatten(1, query.shape[1:3]), self.out, epilogue)
        assert conditioning.image_prompt is not None
        to_text, to_image = (
            ops.attention(query.flatten(1, 2), key, value, self.heads).unflatten(1, query.shape[1:3])
            for key, value in (prompt, self._own(conditioning.image_prompt))
        )
        return ops.linear(to_text + to_image, self.out, epilogue)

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
        self.expand, self.contract = keep_linear(packer, expand, norm3), keep_linear(packer, contract)

    def __call__(self, ops: Backend, conditioning: Conditioning, x: Activation, image: Tensor) -> Activation:
        """`image` is the transformer's input, which its last block adds."""
        x = self.self_attention(ops, x, replace(FOR_LAYER_NORM, residual=x.tensor))
        x = self.cross_attention(ops, conditioning, x)
        hidden = ops.linear(x.tensor, self.expand, row_statistics=x.row_statistics).tensor
        if self.contract.bypass is None:
            return ops.linear(hidden, self.contract, replace(FOR_LAYER_NORM, residual=x.tensor))
        return ops.linear(hidden, self.contract, replace(FOR_GROUP_NORM, bypass=(x.tensor,), residual=image))


class Transformer:
    def __init__(self, name: str, config: Config, packer: Packer) -> None:
        self.norm = packer.keep(packer.norm(f"{name}.norm", TRANSFORMER_EPS, config.groups))
        self.project_in = packer.keep(packer.linear(f"{name}.proj_in"))
        *others, last = packer.numbered(f"{name}.transformer_blocks")
        self.blocks = [TransformerBlock(block, config, packer, None) for block in others]
        self.blocks.append(TransformerBlock(last, config, packer, packer.linear(f"{name}.proj_out")))

    def __call__(self, ops: Backend, conditioning: Conditioning, image: Activation) -> Activation:
        x = ops.linear(ops.group_norm([image], self.norm), self.project_in, FOR_LAYER_NORM)
        for block in self.blocks:
            x = block(ops, conditioning, x, image.tensor)
        return x


class ImageAttention:
    def __init__(self, name: str, config: Config, packer: Packer) -> None:
        self.norm = packer.keep(packer.norm(f"{name}.group_norm", config.eps, config.groups))
        self.attention = SelfAttention(name, config, packer)

    def __call__(self, ops: Backend, conditioning: None, x: Activation) -> Activation:
        normalised = Activation(ops.group_norm([x], self.norm))
        return self.attention(ops, normalised, replace(FOR_GROUP_NORM, residual=x.tensor))


def _compose(outer: Linear, inner: Linear) -> Linear:
    """outer(inner(hidden) + x) as one layer: both on `hidden`, and `outer` on the bypass `x`."""
    assert outer.bias is not None and inner.bias is not None
    weight, dtype = outer.weight.float(), outer.weight.dtype
    bias = weight @ inner.bias.float() + outer.bias
    return Linear((weight @ inner.weight.float()).to(dtype), bias.to(dtype), bypass=outer.weight)
