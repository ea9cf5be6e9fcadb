"""The weights that operations take. Most are views of a model's own parameters, not copies."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor


@dataclass(eq=False)
class Norm:
    weight: Tensor
    bias: Tensor
    eps: float
    groups: int = 1


@dataclass(eq=False)
class Linear:
    weight: Tensor  # [outputs, inputs]
    bias: Tensor | None = None
    norm: Norm | None = None  # a LayerNorm that comes first. Only `after` sets it
    feeds_norm: bool = False  # a GroupNorm reads the output, so a backend may prepare its statistics
    feeds_layer_norm: bool = False  # and likewise a layer that was put `after` a LayerNorm
    derived: dict[str, Any] = field(default_factory=dict)  # a backend's own forms of these weights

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
        return Linear(weight, bias.to(weight.dtype), plain)


@dataclass(eq=False)
class Conv:
    weight: Tensor  # [outputs, height, width, inputs]
    bias: Tensor | None = None
    stride: tuple[int, int] = (1, 1)
    padding: tuple[int, int] = (0, 0)
    feeds_norm: bool = False
    derived: dict[str, Any] = field(default_factory=dict)

    def output_size(self, height: int, width: int) -> tuple[int, int]:
        return (
            (height + 2 * self.padding[0] - self.weight.shape[1]) // self.stride[0] + 1,
            (width + 2 * self.padding[1] - self.weight.shape[2]) // self.stride[1] + 1,
        )


class Bypass(NamedTuple):
    """A second product, added to an operation's own: the concatenated `inputs` times `weight`."""

    inputs: tuple[Tensor, ...]  # one or two, each [..., channels] with the output's leading shape
    weight: Tensor  # [outputs, all channels]
