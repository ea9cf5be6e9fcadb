"""A layer's weights as the kernels read them."""

from dataclasses import replace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from sdfast.backends.operands import Conv, Linear, Norm


class Filters(NamedTuple):
    """For nearly every layer these are views of its own tensors, not copies. An INT8 pair is one input."""

    weight: Tensor  # [phases, outputs to a multiple of 32, taps y, taps x, inputs to a multiple of 8]
    bias: Tensor
    bypass: Tensor | None

    @classmethod
    def of(cls, conv: Conv) -> "Filters":
        weight = pad(pad(conv.weight.view(conv.dtype), 0, 32), -1, 8)
        bias = pad(conv.bias_or_zeros, 0, 32)
        phases = fold_upsampling(weight) if conv.upsample and conv.same_size_3x3 else weight[None]
        bypass = None if conv.bypass is None else aligned(pad(conv.bypass, 0, 32))
        return cls(aligned(phases), aligned(bias), bypass)


def pack_layer(layer: Any) -> Any:
    """A Norm, Linear or Conv with its `packed` set."""
    if isinstance(layer, Norm):
        return replace(layer, packed=(aligned(layer.weight), aligned(layer.bias)))
    if isinstance(layer, Linear):
        return replace(layer, norm=layer.norm and pack_layer(layer.norm), packed=Filters.of(layer.as_conv()))
    return replace(layer, packed=Filters.of(layer))


def with_copied_weights(layer: Linear | Conv) -> Any:
    bypass = None if layer.bypass is None else layer.bypass.clone()
    return pack_layer(replace(layer, weight=layer.weight.clone(), bypass=bypass))


def aligned(x: Tensor) -> Tensor:
    """`x` if kernels can read it in whole vectors, and otherwise a copy that they can."""
    return (
        x if x.is_contiguous() and x.data_ptr() % 16 == 0 else x.clone(memory_format=torch.contiguous_format)
    )


def pad(x: Tensor, dimension: int, multiple: int) -> Tensor:
    missing = -x.shape[dimension] % multiple
    return F.pad(x, (0, 0) * (x.ndim - 1 - dimension % x.ndim) + (0, missing)) if missing else x


def reordered(weight: Tensor, geglu: bool) -> Tensor:
    """A view with the rows in the order that `weight_row` in gemm_epilogue.cuh describes."""
    if geglu:
        return weight.unflatten(0, (2, -1, 4, 4)).permute(1, 3, 2, 0, 4)
    return weight.unflatten(0, (-1, 4, 4, 2)).transpose(1, 2)


def in_order(weight: Tensor) -> Tensor:
    """A view of the same shape as `reordered` gives, with the rows as they are."""
    return weight.unflatten(0, (-1, 4, 4, 2))


def fold_upsampling(weight: Tensor) -> Tensor:
    """A 3x3 filter on doubled pixels is, for each pixel of a 2x2 cell, a 2x2 filter on the original ones."""

    def fold(taps: Tensor, dimension: int) -> list[Tensor]:
        before, centre, after = taps.unbind(dimension)
        return [torch.stack(pair, dimension) for pair in ((before, centre + after), (before + centre, after))]

    return torch.stack([cell.to(weight.dtype) for row in fold(weight.float(), 1) for cell in fold(row, 2)])
