"""Lets a layer that cannot be fused run its own code between fused ones."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from sdfast.backends.operands import Activation
from sdfast.backends.reference import channels_first, channels_last, join, repeat_batch
from sdfast.blocks.attention import ImageAttention, Transformer
from sdfast.blocks.layers import Conditioning, Downsample, Layer, ResNet, Upsample
from sdfast.blocks.packing import Packer, Unsupported


def _resnet(module: Any, conditioning: Conditioning | None, x: Tensor) -> Tensor:
    return module(x, conditioning and conditioning.time)


def _transformer(module: Any, conditioning: Conditioning, x: Tensor) -> Tensor:
    x = repeat_batch(x, len(conditioning.text))
    return module(x, encoder_hidden_states=conditioning.text, return_dict=False)[0]


def _single_input(module: Any, conditioning: Conditioning | None, x: Tensor) -> Tensor:
    return module(x)


def _upsample(module: Any, size: tuple[int, ...], x: Tensor) -> Tensor:
    return module(x, size)


STOCK_CALLS: dict[type, Callable[..., Tensor]] = {
    ResNet: _resnet,
    Transformer: _transformer,
    ImageAttention: _single_input,
    Downsample: _single_input,
    Upsample: _upsample,
}


def fused_or_stock(kind: type, module: Any, packer: Packer) -> Layer:
    def stock(ops: object, context: object, *parts: Activation) -> Activation:
        return Activation(channels_last(STOCK_CALLS[kind](module, context, channels_first(join(parts)))))

    try:
        with packer.block(module):
            return kind(module, packer)
    except Unsupported as reason:
        packer.fallbacks.append(str(reason))
        return stock
