"""Records work on a GPU as CUDA graphs."""

import gc
from collections.abc import Callable
from typing import Any, TypeVar
from weakref import WeakSet

import torch

from sdfast.backends.streams import WHOLE_DEVICE, Streams

Outputs = TypeVar("Outputs")


class Recorder:
    """Its graphs share their working memory, which is freed with the last of them."""

    def __init__(self, streams: Streams) -> None:
        self._streams = streams
        self._graphs: WeakSet[torch.cuda.CUDAGraph] = WeakSet()

    @property
    def pool(self) -> Any:
        return next((graph.pool() for graph in self._graphs), None)

    def record(self, work: Callable[[], Outputs]) -> tuple[Callable[[], None], Outputs]:
        """A function that does the work, and the tensors that it will write its results to."""
        graph, sibling = torch.cuda.CUDAGraph(), next(iter(self._graphs), None)  # which keeps the pool
        with WHOLE_DEVICE, self._streams.working():
            torch.cuda.empty_cache()  # a recording cannot use memory that the allocator has cached
            collecting = gc.isenabled()
            gc.disable()  # destroying an older graph would spoil this one
            graph.capture_begin(sibling.pool() if sibling else None, capture_error_mode="thread_local")
            try:
                outputs = work()
            finally:
                if collecting:
                    gc.enable()
                graph.capture_end()
        self._graphs.add(graph)
        return graph.replay, outputs


def recorder_for(streams: Streams) -> Recorder | None:
    return Recorder(streams) if streams.on_gpu else None
