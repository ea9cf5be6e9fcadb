"""One call of an operation, which can be served by one of our kernel's plans or by the vendor."""

from abc import ABC, abstractmethod
from typing import Any, Self

import torch
from torch import Tensor

from sdfast.backends.cuda.card import Card
from sdfast.backends.cuda.compiler import Variant
from sdfast.backends.reference import Backend

VENDOR = Backend()
HOPPER_SHARED_BYTES = 228 << 10  # of a multiprocessor; each block costs 1 KB more than it asks for

Plan = Any  # a named tuple of small integers: tile sizes, stages, splits


class Call(ABC):
    x: Tensor
    paired = False  # with a like call on another stream, which favours plans that leave it half of the GPU

    @property
    @abstractmethod
    def key(self) -> str:
        """The operation's name and then its shape: everything that its speed depends on."""

    @property
    def table_key(self) -> str:
        return self.key + " paired" * self.paired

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
    def plans(self, card: Card) -> list[Plan]:
        """The ways that our kernel can serve this call, the likeliest winner first. Empty if it cannot."""

    @abstractmethod
    def variant(self, card: Card, plan: Plan) -> Variant: ...

    @abstractmethod
    def run(self, card: Card, plan: Plan) -> Tensor: ...

    @abstractmethod
    def run_vendor(self) -> Tensor: ...

    def with_copied_weights(self) -> Self:
        """For timing: in a real step, no layer finds its weights in the cache."""
        return self

    def _variant(self, name: str, wgmma_widths: tuple[int, ...] = (), **constants: Any) -> Variant:
        return Variant.of(name, wgmma_widths, BFLOAT16=int(self.x.dtype == torch.bfloat16), **constants)


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def dense(x: Tensor) -> Tensor:
    """`x` if kernels can read it in whole vectors, and otherwise a copy that they can."""
    return (
        x if x.is_contiguous() and x.data_ptr() % 16 == 0 else x.clone(memory_format=torch.contiguous_format)
    )


def strided(x: Tensor) -> Tensor:
    """The same for a kernel that takes strides for all but the last dimension."""
    aligned = x.stride(-1) == 1 and x.data_ptr() % 16 == 0 and all(s and s % 8 == 0 for s in x.stride()[:-1])
    return x if aligned else x.clone(memory_format=torch.contiguous_format)
