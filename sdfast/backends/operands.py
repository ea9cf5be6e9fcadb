"""What operations take and return: layers' weights, epilogues, and activations with their statistics."""

from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal, NamedTuple, TypeVar

import torch
from torch import Tensor

CELL = 8  # the side of a square of outputs that a convolution computes from one halo tile


@dataclass(frozen=True, eq=False)
class Norm:
    weight: Tensor
    bias: Tensor
    eps: float
    groups: int = 1
    packed: Any = None  # in each kind of layer: the backend's own form of it, which `Backend.pack` sets


@dataclass(frozen=True, eq=False)
class MatMul:
    """A layer that is a matrix multiplication."""

    weight: Tensor
    bias: Tensor | None = None
    _: KW_ONLY
    bypass: Tensor | None = None  # [outputs, channels]: the weight of `Epilogue.bypass`
    peaks: Tensor | None = None  # [outputs]: what 127 stands for, if the weight is in INT8. See int8.py
    offloaded: bool = False  # its weight and its bypass are in host memory: see offloading.py
    packed: Any = None

    @property
    def nbytes(self) -> int:
        return self.weight.nbytes + (0 if self.bypass is None else self.bypass.nbytes)

    @property
    def int8(self) -> bool:
        return self.peaks is not None

    @property
    def dtype(self) -> torch.dtype:
        """Of its input, its output and its other operands."""
        return (self.weight if self.peaks is None else self.peaks).dtype

    @property
    def bias_or_zeros(self) -> Tensor:
        return self.weight.new_zeros(len(self.weight)) if self.bias is None else self.bias


@dataclass(frozen=True, eq=False)
class Linear(MatMul):
    """Its weight is [outputs, inputs]."""

    geglu: bool = False  # the second half of the outputs gates the first
    norm: Norm | None = None  # a LayerNorm that comes first. Only `after` and quantising set it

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

    def as_conv(self) -> "Conv":
        return Conv(self.weight[:, None, None], self.bias, bypass=self.bypass, peaks=self.peaks)

    def output_shape(self, shape: torch.Size) -> tuple[int, ...]:
        return (*shape[:-1], len(self.weight) // (1 + self.geglu))


@dataclass(frozen=True, eq=False)
class Conv(MatMul):
    """Its weight is [outputs, height, width, inputs]."""

    stride: tuple[int, int] = (1, 1)
    padding: tuple[int, int] = (0, 0)
    upsample: bool = False  # each pixel of the input is doubled first

    @property
    def same_size_3x3(self) -> bool:
        return (*self.weight.shape[1:3], *self.stride, *self.padding) == (3, 3, 1, 1, 1, 1)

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


class Attending(NamedTuple):
    """Cross-attention to a prompt, with the layers before and after it."""

    query: Linear
    out: Linear
    keys: Tensor  # [batch, tokens, channels], as are the values
    values: Tensor
    heads: int


class Quantised(NamedTuple):
    """The input of a layer in INT8, rotated."""

    values: Tensor  # int8 [rows, channels], or for a convolution [cells, 10, 10, channels]
    scales: Tensor  # float32 [rows] or [cells]
    shape: torch.Size  # of the tensor that it stands for

    @property
    def device(self) -> torch.device:
        return self.values.device


class Activation(NamedTuple):
    """A layer's output. A backend may leave sums and sums of squares beside it, which spare a norm a pass.

    They describe this very tensor, so whoever computes another one from it leaves them behind.
    """

    tensor: Tensor
    group_statistics: Tensor | None = None  # float32 [images, bands of up to 64 pixels, channel pairs, 2]
    row_statistics: Tensor | None = None  # float32 [strips of columns, rows, 2]
