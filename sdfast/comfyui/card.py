"""A GPU's backends and graphs, which all models on it share."""

import os
from collections.abc import Callable
from functools import cache, cached_property
from typing import Any

import torch
from torch import Tensor

from sdfast import memory
from sdfast.backends import create_backend
from sdfast.backends.graphs import GraphCache
from sdfast.backends.protocol import Backend
from sdfast.backends.streams import First, Second
from sdfast.comfyui.recorder import PieceRecorder
from sdfast.errors import SdfastError
from sdfast.readers.support import Unsupported, require

# ComfyUI takes the graphs' pool in PyTorch's own allocator for free memory. It leaves more than this spare.
KEPT_BETWEEN_RUNS = 1 << 30


class Card:
    def __init__(self, device: torch.device) -> None:
        self.device, self.failure = device, ""
        self._backends: dict[torch.dtype, Backend] = {}
        self._working = 0  # about what this run's graphs hold, in bytes
        self._direct = False  # whether this run does without graphs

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
        graphs.recorder = graphs.recorder and PieceRecorder(graphs.streams)
        return graphs

    def run(self, method: Any, working: int, **inputs: Any) -> Any:
        """Work that takes about `working` bytes, as a graph unless memory is short.

        Dynamic VRAM fills the GPU with weights, and evicts them for a new tensor but not for a replay.
        """
        if working > self._working:
            self._working, self._direct = working, self._lacks(2 * working)
            if self._direct:
                self.graphs.clear()
                self.release()
        return method(method.__self__.ops, **inputs) if self._direct else self.graphs.run(method, **inputs)

    def side_by_side(self, first: Callable[[], First], second: Callable[[], Second]) -> tuple[First, Second]:
        """From within a method that is run. In turn, the two take less memory."""
        return (first(), second()) if self._direct else self.graphs.streams.side_by_side(first, second)

    def call_node(self, work: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        """From within a method that is run. The result is shaped like the first input."""
        if isinstance(recorder := self.graphs.recorder, PieceRecorder) and not self._direct:
            return recorder.interrupt(work, *inputs)
        return work(*(x.contiguous() for x in inputs))

    def end_run(self) -> None:
        """The graphs' working memory stays for the next run, unless other models may miss it."""
        working, self._working, self._direct = self._working, 0, False
        short = self._lacks(4 * working)
        if memory.graphs_allocate(self.device):
            if short:
                self.release()  # the next replay takes it again
        elif short or working > KEPT_BETWEEN_RUNS:
            self.graphs.clear()
            self.release()

    def release(self) -> None:
        """Gives the driver back the memory that nothing uses now."""
        if memory.graphs_allocate(self.device) and not self.failure:
            from sdfast.backends.cuda.driver import checked, current, driver  # absent on a Mac

            torch.cuda.synchronize(self.device)
            with current(self.device):
                driver.cuDeviceGraphMemTrim(checked(driver.cuDeviceGet(self.device.index or 0)))
        memory.release()

    def _lacks(self, size: int) -> bool:
        return self.device.type == "cuda" and torch.cuda.mem_get_info(self.device)[0] < size


card_of = cache(Card)
