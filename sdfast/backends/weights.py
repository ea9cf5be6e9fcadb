"""The weights that operations take. Most are views of a model's own parameters, not copies."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor


@dataclass(eq=False)
class Linear:
    weight: Tensor  # [outputs, inputs]
    bias: Tensor | None = None
    derived: dict[str, Any] = field(default_factory=dict)  # a backend's own forms of these weights


@dataclass(eq=False)
class Conv:
    weight: Tensor  # [outputs, height, width, inputs]
    bias: Tensor | None = None
    stride: tuple[int, int] = (1, 1)
    padding: tuple[int, int] = (0, 0)
    derived: dict[str, Any] = field(default_factory=dict)

    def output_size(self, height: int, width: int) -> tuple[int, int]:
        return (
            (height + 2 * self.padding[0] - self.weight.shape[1]) // self.stride[0] + 1,
            (width + 2 * self.padding[1] - self.weight.shape[2]) // self.stride[1] + 1,
        )


@dataclass(eq=False)
class Norm:
    weight: Tensor
    bias: Tensor
    eps: float
    groups: int = 1


class Bypass(NamedTuple):
    """A second product, added to an operation's own: the concatenated `inputs` times `weight`."""

    inputs: tuple[Tensor, ...]  # one or two, each [..., channels] with the output's leading shape
    weight: Tensor  # [outputs, all channels]
