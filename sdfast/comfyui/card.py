"""A GPU's backends and graphs, which all models on it share."""

import os
from collections.abc import Callable
from functools import cache, cached_property
from typing import Any

import torch

from sdfast import memory
from sdfast.backends import create_backend
from sdfast.backends.graphs import GraphCache
from sdfast.backends.protocol import Backend
from sdfast.backends.recorder import Recorder
from sdfast.errors import SdfastError
from sdfast.readers.support import Unsupported, require

# ComfyUI takes the graphs' working memory for free memory. It always leaves more than this much spare.
_KEPT_BETWEEN_RUNS = 1 << 30


class Card:
    def __init__(self, device: torch.device) -> None:
        self.device, self.failure = device, ""
        self._backends: dict[torch.dtype, Backend] = {}
        self._working = 0  # about what the graphs hold, in bytes

    def backend(self, dtype: torch.dtype) -> Backend:
        require(not self.failure, self.failure)
        if dtype not in self._backends:
            try:
                name = os.environ.get("SDFAST_COMFYUI_BACKEND") or "cuda"
                self._backends[dtype] = create_backend(name, self.device, dtype)
            except SdfastError as error:
                raise Unsupported(str(error)) from None
        return self._backends[dtype]

    @cached_property
    def graphs(self) -> GraphCache:
        graphs = GraphCache(self.device)
        if self._allocates_in_graphs:
            graphs.recorder = AsyncRecorder(graphs.streams)
        return graphs

    def run(self, method: Any, working: int, **inputs: Any) -> Any:
        """As a graph, which takes about `working` bytes."""
        self._working = max(self._working, working)
        return self.graphs.run(method, **inputs)

    def end_run(self) -> None:
        """A large job records again the next time, which is little beside its own length."""
        if self._working > _KEPT_BETWEEN_RUNS:
            self._working = 0
            self.graphs.clear()
            self.release()

    def release(self) -> None:
        """Gives the driver back the memory of dropped networks and graphs."""
        if self._allocates_in_graphs and not self.failure:
            from sdfast.backends.cuda.driver import checked, current, driver  # absent on a Mac

            torch.cuda.synchronize(self.device)
            with current(self.device):
                driver.cuDeviceGraphMemTrim(checked(driver.cuDeviceGet(self.device.index or 0)))
        memory.release()

    @property
    def _allocates_in_graphs(self) -> bool:
        return self.device.type == "cuda" and torch.cuda.get_allocator_backend() == "cudaMallocAsync"


card_of = cache(Card)


class AsyncRecorder(Recorder):
    """For cudaMallocAsync, ComfyUI's usual allocator: allocating and freeing become part of the graph."""

    def record(self, work: Callable[[], Any]) -> tuple[Callable[[], None], Any]:
        """The work returns a tensor or a list of them."""
        outputs = work()  # made outside the graph, so that nothing allocated inside it outlives a replay

        def fill_outputs() -> None:
            for output, value in zip(_listed(outputs), _listed(work()), strict=True):
                output.copy_(value)

        def recorded() -> None:
            fill_outputs()
            # A tensor is freed on the stream that made it, and a graph must end with all streams joined.
            self._streams.side_by_side(lambda: None, lambda: None)

        return super().record(recorded)[0], outputs


def _listed(outputs: Any) -> list[torch.Tensor]:
    return outputs if isinstance(outputs, list) else [outputs]
