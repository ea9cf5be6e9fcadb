"""One side's peak of GPU memory, in a process that other sides have used too."""

from itertools import chain
from typing import Any

import torch
from torch import nn


class MemoryMeter:
    """Counts a pipeline's weights and all that is allocated from now on, CUDA graphs' pools included.

    With `inherits`, what was allocated earlier counts too: a running engine's packed weights and graphs.
    """

    def __init__(self, pipe: Any, inherits: bool = False) -> None:
        self._device = pipe._execution_device
        self._foreign = 0
        if self._device.type == "cuda" and not inherits:
            in_use = torch.cuda.memory_allocated(self._device) + self._idle_in_graphs()
            self._foreign = in_use - _weight_bytes(pipe)

    def reset_peak(self) -> None:
        if self._device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(self._device)

    def peak(self) -> int | None:
        if self._device.type != "cuda":
            return None
        return torch.cuda.max_memory_allocated(self._device) + self._idle_in_graphs() - self._foreign

    def _idle_in_graphs(self) -> int:
        """A graph's intermediate tensors are free to the allocator, yet every replay writes to them."""
        torch.cuda.empty_cache()  # drops the pools whose graphs are gone
        return sum(
            segment["total_size"] - segment["allocated_size"]
            for segment in torch.cuda.memory_snapshot()
            if segment["device"] == (self._device.index or 0) and any(segment["segment_pool_id"])
        )


def _weight_bytes(pipe: Any) -> int:
    networks = [part for part in pipe.components.values() if isinstance(part, nn.Module)]
    tensors = chain.from_iterable(chain(network.parameters(), network.buffers()) for network in networks)
    # Only the allocator's own storage can be resized: a parked weight's is in the computer's memory.
    storages = filter(
        torch.UntypedStorage.resizable, (tensor.untyped_storage() for tensor in tensors if tensor.is_cuda)
    )
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())
