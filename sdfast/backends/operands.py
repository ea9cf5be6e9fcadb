"""What operations take and return: layers' weights, epilogues, and activations with their statistics."""

from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, Literal, NamedTuple, Self, TypeVar

import torch
from torch import Tensor

FP8, FP8_MAX = torch.float8_e4m3fn, 448


def to_fp8(x: Tensor) -> Tensor:
    """It saturates, as the kernels do."""
    return x.clamp(-FP8_MAX, FP8_MAX).to(FP8)


@dataclass(frozen=True, eq=False)
class Norm:
    weight: Tensor
    bias: Tensor
    eps: float
    groups: int = 1
    fp8: bool = False  # its output is rounded, for a layer in FP8
    packed: Any = None  # in each kind of layer: the backend's own form of it, which `Backend.pack` sets

    @property
    def output_dtype(self) -> torch.dtype:
        return FP8 if self.fp8 else self.weight.dtype


@dataclass(frozen=True, eq=False)
class MatMul:
    """A layer that is a matrix multiplication.

    A weight in FP8 takes an input in FP8, and has a bias, whose type all its other operands share.
    """

    weight: Tensor
    bias: Tensor | None = None
    _: KW_ONLY
    bypass: Tensor | None = None  # [outputs, channels]: the weight of `Epilogue.bypass`
    unit: float = 1  # what a 1 in the weight or the bypass stands for. A power of two, and 1 unless in FP8
    half_sums: bool = False  # whether short runs of the reduction may add up in fp16
    offloaded: bool = False  # its weight and its bypass are in host memory: see offloading.py
    packed: Any = None

    @property
    def nbytes(self) -> int:
        return self.weight.nbytes + (0 if self.bypass is None else self.bypass.nbytes)

    @property
    def fp8(self) -> bool:
        return self.weight.dtype == FP8

    @property
    def dtype(self) -> torch.dtype:
        return self.bias.dtype if self.fp8 and self.bias is not None else self.weight.dtype

    @property
    def output_dtype(self) -> torch.dtype:
        return self.dtype

    @property
    def bias_or_zeros(self) -> Tensor:
        return self.weight.new_zeros(len(self.weight)) if self.bias is None else self.bias

    def widened(self) -> Self:
        """The same values with no FP8."""
        if not self.fp8:
            return self
        bypass = None if self.bypass is None else self.bypass * self.unit
        return replace(self, weight=self.weight.to(self.dtype) * self.unit, bypass=bypass, unit=1)


@dataclass(frozen=True, eq=False)
class Linear(MatMul):
    """Its weight is [outputs, inputs]."""

    geglu: bool = False  # the second half of the outputs gates the first. In FP8, so is the result
    norm: Norm | None = None  # a LayerNorm that comes first. Only `after` sets it

    def after(self, norm: Norm) -> "Linear":
        """This layer behind a LayerNorm, whose weight and bias move into the layer's own.

        Each row of the new weight sums to zero, so the multiplication ignores its input's mean, and all that
        is left of the norm is to divide each row of the output by its input's spread.
        """
        wide = self.weight.to(torch.promote_types(self.weight.dtype, torch.float32))
        bias = wide @ norm.bias.to(wide.dtype) + (0 if self.bias is None else self.bias)
        scaled = wide * norm.weight
        weight = _round_to_zero_sums(scaled.sub_(scaled.mean(1, keepdim=True)), self.weight.dtype)
        plain = Norm(torch.ones_like(norm.weight), torch.zeros_like(norm.bias), norm.eps)
        return Linear(weight, bias.to(weight.dtype), self.geglu, norm=plain)

    @property
    def output_dtype(self) -> torch.dtype:
        return self.weight.dtype if self.geglu else self.dtype

    def as_conv(self) -> "Conv":
        return Conv(self.weight[:, None, None], self.bias, bypass=self.bypass)

    def output_shape(self, shape: torch.Size) -> tuple[int, ...]:
        return (*shape[:-1], len(self.weight) // (1 + self.geglu))


@dataclass(frozen=True, eq=False)
class Conv(MatMul):
    """Its weight is [outputs, height, width, inputs]."""

    stride: tuple[int, int] = (1, 1)
    padding: tuple[int, int] = (0, 0)
    upsample: bool = False  # each pixel of the input is doubled first

    def windows(self, height: int, width: int) -> tuple[int, int]:
        """How often the filter fits down and across an image."""
        return (
            (height + 2 * self.padding[0] - self.weight.shape[1]) // self.stride[0] + 1,
            (width + 2 * self.padding[1] - self.weight.shape[2]) // self.stride[1] + 1,
        )

    def output_shape(self, shape: torch.Size) -> tuple[int, ...]:
        return shape[0], *self.windows(shape[1] << self.upsample, shape[2] << self.upsample), len(self.weight)


def _round_to_zero_sums(rows: Tensor, dtype: torch.dtype) -> Tensor:
    """Rounds rows that sum to zero so that they nearly still do.

    No weight may take much of what rounding leaves over, since its input channel may be an outlier. So each
    takes a share in proportion to its size, which only tips those that lay near a tie. Smaller and smaller
    weights, whose steps are finer, then take what remains.
    """
    rounded = rows.to(dtype)
    if rounded is rows:
        return rows
    sizes = rows.abs()
    usual = sizes.mean(1, keepdim=True)
    for share in (1, 1 / 4, 1 / 16):
        sizes *= sizes < share * usual
        excess = rounded.sum(1, keepdim=True, dtype=rows.dtype)
        rounded = rows.addcmul_(
            sizes, (excess / sizes.sum(1, keepdim=True)).nan_to_num_(0, 0, 0), value=-1
        ).to(dtype)
    return rounded


AnyLayer = TypeVar("AnyLayer", Norm, Linear, Conv)
SomeMatMul = TypeVar("SomeMatMul", Linear, Conv)


@dataclass(frozen=True, eq=False)
class Epilogue:
    """After a matrix multiplication: `relu(silu(result + bias + bypass + shift) * scale + residual)`."""

    bypass: tuple[Tensor, ...] = ()  # one or two inputs, side by side, of a second multiplication
    shift: Tensor | None = None  # [batch or 1, outputs]
    silu: bool = False
    scale: Tensor | None = None  # float32 [batch]
    residual: Tensor | None = None  # repeated, if its batch is smaller
    relu: bool = False
    statistics: Literal["groups", "rows"] | None = None  # that a norm will want of the output


PLAIN = Epilogue()


class Activation(NamedTuple):
    """A layer's output. A backend may leave sums and sums of squares beside it, which spare a norm a pass.

    They describe this very tensor, so whoever computes another one from it leaves them behind.
    """

    tensor: Tensor
    group_statistics: Tensor | None = None  # float32 [images, bands of 64 pixels, channel pairs, 2]
    row_statistics: Tensor | None = None  # float32 [strips of columns, rows, 2]
