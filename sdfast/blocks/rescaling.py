"""Packs a VAE whose activations overflow half precision, as SDXL's own does, so that they fit.

Between two GroupNorms everything is linear, and a norm forgets its input's scale but for its eps. So all that
lies between norms can be smaller by a power of two, and the output stays what it was.
"""

from dataclasses import replace
from typing import Any

import torch

from sdfast.backends.operands import Conv, Linear, Norm, SomeProduct
from sdfast.blocks.network import Network
from sdfast.blocks.packing import Packer, require

SCALE = 2**-6  # room for four million, while a weight of 0.004 is still a normal number

_WRITERS = ("conv_in", "conv1", "conv2", "to_out.0")  # from unscaled values to scaled ones
_CARRIERS = ("conv_shortcut", "samplers.0.conv")  # from scaled values to scaled ones


def pack_rescaled(kind: type[Network], model: Any, packer: Packer) -> Network:
    if next(model.parameters()).dtype != torch.float16:
        return kind(model, packer)
    network = kind(model, _RescalingPacker(packer, model))
    require(not packer.fallbacks, "some of its layers cannot be rescaled")
    return network


class _RescalingPacker(Packer):
    def __init__(self, packer: Packer, model: Any) -> None:
        vars(self).update(vars(packer))
        self._names = {module: name for name, module in model.named_modules()}

    def conv(self, layer: Any) -> Conv:
        return _rescale(super().conv(layer), self._names[layer])

    def linear(self, layer: Any) -> Linear:
        return _rescale(super().linear(layer), self._names[layer])

    def norm(self, layer: Any) -> Norm:
        norm = super().norm(layer)
        return replace(norm, eps=norm.eps * SCALE**2)


def _rescale(product: SomeProduct, name: str) -> SomeProduct:
    if name.endswith(_WRITERS):
        product = replace(product, weight=product.weight * SCALE)
    if name.endswith(_WRITERS + _CARRIERS) and product.bias is not None:
        product = replace(product, bias=product.bias * SCALE)
    return product
