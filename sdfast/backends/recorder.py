"""Records work on a GPU as CUDA graphs."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar
from weakref import WeakSet

import torch

from sdfast.backends.streams import WHOLE_DEVICE, Streams

Outputs = TypeVar("Outputs")

_OUT_OF_MEMORY = 2  # cudaErrorMemoryAllocation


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
        with self._undisturbed():
            graph = self._begin_capture()
            try:
                outputs = work()
            finally:
                replay = self._end_capture(graph)
        return replay, outputs

    @contextmanager
    def _undisturbed(self) -> Iterator[None]:
        with WHOLE_DEVICE, self._streams.working():
            torch.cuda.empty_cache()  # a recording cannot use memory that the allocator has cached
            collecting = gc.isenabled()
            gc.disable()  # destroying an older graph would spoil this one
            try:
                yield
            finally:
                if collecting:
                    gc.enable()

    def _begin_capture(self) -> torch.cuda.CUDAGraph:
        graph, sibling = torch.cuda.CUDAGraph(), next(iter(self._graphs), None)  # which keeps the pool
        graph.capture_begin(sibling.pool() if sibling else None, capture_error_mode="thread_local")
        self._join_streams()  # the side stream is then part of the recording, whatever it does first
        return graph

    def _end_capture(self, graph: torch.cuda.CUDAGraph) -> Callable[[], None]:
        try:
            self._join_streams()  # cudaMallocAsync frees a tensor on its own stream, even after a join
        finally:
            graph.capture_end()
        self._graphs.add(graph)
        return partial(_replay, graph)

    def _join_streams(self) -> None:
        self._streams.side_by_side(lambda: None, lambda: None)


def _replay(graph: torch.cuda.CUDAGraph) -> None:
    """With cudaMallocAsync a graph takes its memory only now, and a lack of it is the driver's error."""
    try:
        graph.replay()
    except torch.AcceleratorError as error:
        if getattr(error, "error_code", None) == _OUT_OF_MEMORY:
            raise torch.OutOfMemoryError(str(error)) from None
        raise


def recorder_for(streams: Streams) -> Recorder | None:
    return Recorder(streams) if streams.on_gpu else None
