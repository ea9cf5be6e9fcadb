"""Where packed weights lie. In the low-memory mode, those that find no room visit the card for each call."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache

import torch
from torch import Tensor

from sdfast.backends.cuda.filters import Filters
from sdfast.backends.cuda.host_memory import in_host_memory, is_in_host_memory
from sdfast.backends.operands import SomeProduct

# Only a prompt's keys and values have larger weights. Those are read once a picture, from where they lie.
LARGEST_VISITOR = 1 << 27


def among_weights(x: Tensor) -> Tensor:
    """A copy in memory that holds weights alone.

    PyTorch's allocator frees only whole segments, so weights that stay among parked ones and temporaries
    would hold gigabytes of gaps. It has separate segments for each stream.
    """
    with torch.cuda.stream(_idle_stream(x.device)):
        memory = torch.empty_like(x)
    return memory.copy_(x)


@cache
def _idle_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device, priority=-1)  # engines borrow only those of ordinary priority


def placed(layer: SomeProduct, headroom: int) -> SomeProduct:
    """A packed layer, on the card if that leaves so many bytes free, or else in the computer's memory."""
    size = layer.packed.weight.nbytes
    stays = size <= LARGEST_VISITOR and free_bytes(layer.weight.device) - size >= headroom
    return _moved(layer, _on_card if stays else in_host_memory)


def fetched(layer: SomeProduct) -> SomeProduct:
    """For one call, in which every tile of rows reads all the weights."""
    weight = layer.packed.weight
    return (
        _moved(layer, _on_card) if is_in_host_memory(weight) and weight.nbytes <= LARGEST_VISITOR else layer
    )


def free_bytes(device: torch.device) -> int:
    """That PyTorch's allocator may still take from the card."""
    free, total = torch.cuda.mem_get_info(device)
    allowed = int(total * torch.cuda.get_per_process_memory_fraction(device))
    return min(free, allowed - torch.cuda.memory_reserved(device))


def _on_card(x: Tensor) -> Tensor:
    return x.clone() if is_in_host_memory(x) else x


def _moved(layer: SomeProduct, move: Callable[[Tensor], Tensor]) -> SomeProduct:
    old: Filters = layer.packed
    new = Filters(move(old.weight), old.bias, None if old.bypass is None else move(old.bypass))

    def follow(own: Tensor | None, before: Tensor | None, after: Tensor | None) -> Tensor | None:
        """The layer's own tensors are mostly the packed ones, and must not keep their old place alive."""
        if own is None or before is None or after is None or own.data_ptr() != before.data_ptr():
            return own
        return after.view(own.dtype).view(own.shape)

    weight, bypass = (
        follow(layer.weight, old.weight, new.weight),
        follow(layer.bypass, old.bypass, new.bypass),
    )
    return replace(layer, weight=weight, bypass=bypass, packed=new)  # type: ignore[arg-type]
