"""What operations take and return: layers' weights, epilogues, and activations with their statistics."""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeVar

import torch
from torch import Tensor


@dataclass(frozen=True, eq=False)
class Norm:
    weight: Tensor
    bias: Tensor
    eps: float
    groups: int = 1
    packed: Any = None  # in each kind of layer: the backend's own form of it, which `Backend.pack` sets


@dataclass(frozen=True, eq=False)
class Linear:
    weight: Tensor  # [outputs, inputs]
    bias: Tensor | None = None
    geglu: bool = False  # the second half of the outputs gates the first
    bypass: Tensor | None = None  # [outputs, channels]: the weight of `Epilogue.bypass`
    norm: Norm | None = None  # a LayerNorm that comes first. Only `after` sets it
    packed: Any = None

    def after(self, norm: Norm) -> "Linear":
        """This layer behind a LayerNorm, whose weight and bias move into the layer's own.

        Each row of the new weight sums to zero, so the product ignores its input's mean, and all that is
        left of the norm is to divide each row of the product by its input's spread.
        """
        wide = self.weight.to(torch.promote_types(self.weight.dtype, torch.float32))
        bias = wide @ norm.bias.to(wide.dtype) + (0 if self.bias is None else self.bias)
        scaled = wide * norm.weight
        weight = (scaled - scaled.mean(1, keepdim=True)).to(self.weight.dtype)
        # Rounding leaves each row a small sum, which its smallest element has the precision to absorb.
        smallest, excess = weight.abs().argmin(1, keepdim=True), weight.sum(1, True, dtype=wide.dtype)
        weight.scatter_(1, smallest, (weight.gather(1, smallest) - excess).to(weight.dtype))
        plain = Norm(torch.ones_like(norm.weight), torch.zeros_like(norm.bias), norm.eps)
        return Linear(weight, bias.to(weight.dtype), self.geglu, norm=plain)

    def as_conv(self) -> "Conv":
        return Conv(self.weight[:, None, None], self.bias, bypass=self.bypass)

    def output_shape(self, shape: torch.Size) -> tuple[int, ...]:
        return (*shape[:-1], len(self.weight) // (1 + self.geglu))


@dataclass(frozen=True, eq=False)
class Conv:
    weight: Tensor  # [outputs, height, width, inputs]
    bias: Tensor | None = None
    stride: tuple[int, int] = (1, 1)
    padding: tuple[int, int] = (0, 0)
    upsample: bool = False  # each pixel of the input is doubled first
    bypass: Tensor | None = None
    packed: Any = None

    def windows(self, height: int, width: int) -> tuple[int, int]:
        """How often the filter fits down and across an image."""
        return (
            (height + 2 * self.padding[0] - self.weight.shape[1]) // self.stride[0] + 1,
            (width + 2 * self.padding[1] - self.weight.shape[2]) // self.stride[1] + 1,
        )

    def output_shape(self, shape: torch.Size) -> tuple[int, ...]:
        return shape[0], *self.windows(shape[1] << self.upsample, shape[2] << self.upsample), len(self.weight)


Weights = TypeVar("Weights", Norm, Linear, Conv)


@dataclass(frozen=True, eq=False)
class Epilogue:
    """What follows a product: `relu(silu(product + bias + bypass + shift) * scale + residual)`."""

    bypass: tuple[Tensor, ...] = ()  # one or two inputs, side by side, of a second product
    shift: Tensor | None = None  # [batch or 1, outputs]
    silu: bool = False
    scale: Tensor | None = None  # float32 [batch]
    residual: Tensor | None = None  # repeated, if its batch is smaller
    relu: bool = False
    statistics: Literal["groups", "rows"] | None = None  # that a norm will want of the output


PLAIN = Epilogue()


class Activation(NamedTuple):
    """A product's output. A backend may leave sums and sums of squares beside it, which spare a norm a pass.

    They describe this very tensor, so whoever computes another one from it leaves them behind.
    """

    tensor: Tensor
    group_statistics: Tensor | None = None  # float32 [images, bands of 64 pixels, channel pairs, 2]
    row_statistics: Tensor | None = None  # float32 [strips of columns, rows, 2]
