"""Times several ways to serve one call, as a step would meet it: in a graph, with its weights cold."""

import statistics
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

import torch
from torch.cuda import CUDAGraph, Event

from sdfast.backends.cuda.call import Call
from sdfast.backends.graphs import named_stream

SomeCall = TypeVar("SomeCall", bound=Call)

_CACHE_BYTES = 96 << 20  # more than any card's L2
_ROUNDS = 5


def race(
    call: SomeCall,
    runners: Sequence[Callable[[SomeCall], object]],
    turn: AbstractContextManager[Any] | None = None,
) -> list[float]:
    """Each runner's median time for one call, in microseconds. `turn` is held while the GPU is in use."""
    device, turn = call.x.device, turn or nullcontext()
    launches = 2 if call.flops > 1e11 or call.bytes_moved > 1e8 else 10
    copies = min(launches, 1 + _CACHE_BYTES // max(call.weight_bytes, 1))
    torch.cuda.synchronize(device)
    with torch.cuda.device(device), torch.cuda.stream(named_stream(device, "race")):
        with turn:
            calls = [call, *(call.with_copied_weights() for _ in range(copies - 1))]
            for index, runner in enumerate(runners):
                for each in calls if index == 0 else calls[:1]:  # loads kernels and derives weights
                    runner(each)
            torch.cuda.synchronize()
        graphs = _record(runners, [calls[launch % copies] for launch in range(launches)])
        with turn:
            times = [1e3 / launches * milliseconds for milliseconds in _time(graphs)]
    del graphs, calls
    torch.cuda.empty_cache()  # the graphs' memory is otherwise kept
    return times


def _record(runners: Sequence[Callable[[SomeCall], object]], calls: list[SomeCall]) -> list[CUDAGraph]:
    graphs: list[CUDAGraph] = []
    for runner in runners:
        graph = CUDAGraph()
        graph.capture_begin(graphs[0].pool() if graphs else None, capture_error_mode="thread_local")
        try:
            for call in calls:
                runner(call)
        finally:
            graph.capture_end()
        graphs.append(graph)
    return graphs


def _time(graphs: list[CUDAGraph]) -> list[float]:
    evictor = torch.empty(_CACHE_BYTES // 4, device="cuda")
    spans: list[list[tuple[Event, Event]]] = [[] for _ in graphs]
    for _ in range(_ROUNDS + 1):
        for graph, span in zip(graphs, spans, strict=True):
            evictor.expand(3, -1).sum()  # long enough for the host to queue the graph behind it
            start, end = Event(enable_timing=True), Event(enable_timing=True)
            start.record()
            graph.replay()
            end.record()
            span.append((start, end))
    torch.cuda.synchronize()
    return [statistics.median(start.elapsed_time(end) for start, end in span[1:]) for span in spans]
