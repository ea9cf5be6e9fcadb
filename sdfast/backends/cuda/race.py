"""Times several ways to serve one call, as a step would meet it: in a graph, with its weights cold."""

import statistics
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

import torch
from torch.cuda import CUDAGraph, Event

from sdfast.backends.cuda.call import Call
from sdfast.backends.graphs import named_stream, side_by_side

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
    copies = min(launches, 2 + _CACHE_BYTES // max(call.weight_bytes, 1) // 2 * 2)
    torch.cuda.synchronize(device)
    with torch.cuda.device(device), torch.cuda.stream(named_stream(device, "race")):
        with turn:
            calls = [call, *(call.with_copied_weights() for _ in range(copies - 1))]
            for index, runner in enumerate(runners):  # loads kernels and derives weights
                _launch(runner, calls if index == 0 else calls[:2])
            torch.cuda.synchronize()
        graphs = _record(runners, [calls[launch % copies] for launch in range(launches)])
        with turn:
            times = [1e3 / launches * milliseconds for milliseconds in _time(graphs)]
    del graphs, calls
    torch.cuda.empty_cache()  # the graphs' memory is otherwise kept
    return times


def _launch(runner: Callable[[SomeCall], object], calls: list[SomeCall]) -> None:
    def run(share: list[SomeCall]) -> None:
        for call in share:
            runner(call)

    if calls[0].paired:
        side_by_side(calls[0].x.device, lambda: run(calls[::2]), lambda: run(calls[1::2]))
    else:
        run(calls)


def _record(runners: Sequence[Callable[[SomeCall], object]], calls: list[SomeCall]) -> list[CUDAGraph]:
    graphs: list[CUDAGraph] = []
    for runner in runners:
        graph = CUDAGraph()
        graph.capture_begin(graphs[0].pool() if graphs else None, capture_error_mode="thread_local")
        try:
            _launch(runner, calls)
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
