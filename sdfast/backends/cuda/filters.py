"""A layer's weights as the GEMM kernels read them."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from sdfast.backends.cuda.call import dense
from sdfast.backends.weights import Conv


@dataclass(eq=False)
class Filters:
    """For nearly every layer these are its own tensors, not copies."""

    weight: Tensor  # [phases, outputs to a multiple of 32, taps y, taps x, inputs to a multiple of 8]
    bias: Tensor

    @classmethod
    def of(cls, conv: Conv, upsample: bool) -> "Filters":
        weight = pad(pad(conv.weight, 0, 32), -1, 8)
        bias = weight.new_zeros(len(weight)) if conv.bias is None else pad(conv.bias, 0, 32)
        return cls(dense(_fold_upsampling(weight) if upsample else weight[None]), dense(bias))


def pad(x: Tensor, dimension: int, multiple: int) -> Tensor:
    missing = -x.shape[dimension] % multiple
    return F.pad(x, (0, 0) * (x.ndim - 1 - dimension % x.ndim) + (0, missing)) if missing else x


def reordered(weight: Tensor, geglu: bool) -> Tensor:
    """A view with the rows in the order that `weight_row` in gemm_epilogue.cuh describes."""
    if geglu:
        return weight.unflatten(0, (2, -1, 4, 4)).permute(1, 3, 2, 0, 4)
    return weight.unflatten(0, (-1, 4, 4, 2)).transpose(1, 2)


def _fold_upsampling(weight: Tensor) -> Tensor:
    """A 3x3 filter on doubled pixels is, for each pixel of a 2x2 cell, a 2x2 filter on the original ones."""

    def fold(taps: Tensor, dimension: int) -> list[Tensor]:
        before, centre, after = taps.unbind(dimension)
        return [torch.stack(pair, dimension) for pair in ((before, centre + after), (before + centre, after))]

    return torch.stack([cell.to(weight.dtype) for row in fold(weight.float(), 1) for cell in fold(row, 2)])
