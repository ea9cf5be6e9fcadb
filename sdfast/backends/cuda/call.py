"""One call of an operation, which one of our kernel's plans or the vendor's kernel can serve."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any, Self

from torch import Tensor

from sdfast.backends.contracts import Contract
from sdfast.backends.cuda.arch import Arch
from sdfast.backends.cuda.device import Device, Launch
from sdfast.backends.operands import Conv, Linear, Norm
from sdfast.backends.pytorch import TorchBackend

VENDOR = TorchBackend()

Plan = Any  # a named tuple of small integers: tile sizes, stages, splits


@dataclass(eq=False)
class Call(ABC):
    """Making one checks its contract. `plans` and `launch` depend on shapes alone; `run` adds pointers."""

    # With a like call on another stream, which favours plans that leave it half of the GPU.
    paired: bool = field(default=False, kw_only=True)

    @property
    @abstractmethod
    def shape(self) -> str:
        """The operation's name and then all that its speed depends on."""

    @property
    def key(self) -> str:
        return self.shape + " paired" * self.paired

    @property
    def flops(self) -> int:
        return 0

    @property
    @abstractmethod
    def bytes_moved(self) -> int:
        """With each input read once and the output written once."""

    @property
    def weight_bytes(self) -> int:
        return 0

    @property
    def spares_a_pass(self) -> bool:
        """Whether our kernel also measures its output for the next norm, which the vendor's does not."""
        return False

    @abstractmethod
    def plans(self, arch: Arch) -> list[Plan]:
        """The ways that our kernel can serve this call, the likeliest winner first. Empty if it cannot."""

    @abstractmethod
    def launch(self, arch: Arch, plan: Plan) -> Launch: ...

    @abstractmethod
    def run(self, device: Device, plan: Plan) -> Any: ...

    @abstractmethod
    def run_vendor(self) -> Any: ...

    def with_copied_weights(self) -> Self:
        """For timing: in a real step, no layer finds its weights in the cache."""
        return self


class Layout(Contract):
    """What the kernels need beyond an operation's own contract: they move memory in vectors of 16 bytes."""

    def dense(self, operand: str, x: Tensor | None) -> None:
        if x is not None:
            self.require(x.is_contiguous(), operand, f"is not contiguous: its strides are {list(x.stride())}")
            self.rows(operand, x)

    def rows(self, operand: str, x: Tensor | None) -> None:
        """For a kernel that takes strides for all but the last dimension. Ragged rows are copied anyway."""
        if x is not None and x.shape[-1] * x.itemsize % 16 == 0:
            self.require(x.stride(-1) == 1, operand, f"has rows with a stride of {x.stride(-1)}")
            starts = [
                stride * x.itemsize
                for size, stride in zip(x.shape, x.stride()[:-1], strict=False)
                if size > 1
            ]
            aligned = all(start % 16 == 0 for start in (x.data_ptr(), *starts))
            self.require(aligned, operand, "has rows that are not aligned to 16 bytes")

    def packed(self, layer: Linear | Conv | Norm) -> None:
        """A kernel reads its weights while the one before it still runs, so they must be long written."""
        self.require(layer.packed is not None, "the weight", "has not been packed by this backend")


def output_constants(norm: Norm) -> dict[str, int]:
    return {"FP8_OUTPUT": 1} if norm.fp8 else {}


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)
