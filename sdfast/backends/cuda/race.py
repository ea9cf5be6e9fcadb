"""Times several ways to serve one call, as a step would meet it: in a graph, with its weights cold."""

import statistics
from collections.abc import Callable, Sequence
from typing import TypeVar

import torch

from sdfast.backends.cuda.call import Call
from sdfast.backends.graphs import named_stream

SomeCall = TypeVar("SomeCall", bound=Call)

_CACHE_BYTES = 96 << 20  # more than any card's L2


def race(call: SomeCall, runners: Sequence[Callable[[SomeCall], object]], rounds: int = 5) -> list[float]:
    """Each runner's median time for one call, in microseconds."""
    device = call.x.device
    torch.cuda.synchronize(device)
    with torch.cuda.device(device), torch.cuda.stream(named_stream(device, "race")):
        times = _race(call, runners, rounds)
    torch.cuda.empty_cache()  # the graphs' memory is otherwise kept
    return times


def _race(call: SomeCall, runners: Sequence[Callable[[SomeCall], object]], rounds: int) -> list[float]:
    launches = 2 if call.flops > 1e11 or call.bytes_moved > 1e8 else 10
    copies = min(launches, 1 + _CACHE_BYTES // max(call.weight_bytes, 1))
    calls = [call, *(call.with_copied_weights() for _ in range(copies - 1))]
    graphs: list[torch.cuda.CUDAGraph] = []
    for index, runner in enumerate(runners):
        for each in calls if index == 0 else calls[:1]:  # loads kernels and derives weights
            runner(each)
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin(graphs[0].pool() if graphs else None, capture_error_mode="thread_local")
        try:
            for launch in range(launches):
                runner(calls[launch % copies])
        finally:
            graph.capture_end()
        graphs.append(graph)

    evictor = torch.empty(_CACHE_BYTES // 4, device=call.x.device)
    spans: list[list[tuple[torch.cuda.Event, torch.cuda.Event]]] = [[] for _ in graphs]
    for _ in range(rounds + 1):
        for graph, span in zip(graphs, spans, strict=True):
            evictor.expand(3, -1).sum()  # long enough for the host to queue the graph behind it
            start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            start.record()
            graph.replay()
            end.record()
            span.append((start, end))
    torch.cuda.synchronize()
    return [
        1e3 / launches * statistics.median(start.elapsed_time(end) for start, end in span[1:])
        for span in spans
    ]
