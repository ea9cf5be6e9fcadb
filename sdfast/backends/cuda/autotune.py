"""Times several ways to serve one call, as a step would meet it: in a graph, with its weights cold."""

import statistics
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, TypeVar

import torch
from torch.cuda import CUDAGraph, Event

from sdfast.backends.cuda.call import Call, Plan
from sdfast.backends.cuda.device import Device
from sdfast.backends.cuda.driver import current
from sdfast.backends.streams import Streams

SomeCall = TypeVar("SomeCall", bound=Call)

_CACHE_BYTES = 96 << 20  # more than any card's L2
_ROUNDS = 3


def time_plans(
    device: Device, call: Call, plans: Sequence[Plan], turn: AbstractContextManager[Any] | None = None
) -> list[float]:
    """Microseconds for each plan, and then for the vendor."""
    device.order(call.launch(device.arch, plan).kernel for plan in plans)
    runners: list[Callable[[Call], object]] = [
        partial(type(call).run, device=device, plan=plan) for plan in plans
    ]
    with current(device.torch):
        return [
            round(time, 2) for time in time_call(device.torch, call, [*runners, type(call).run_vendor], turn)
        ]


def time_call(
    device: torch.device,
    call: SomeCall,
    runners: Sequence[Callable[[SomeCall], object]],
    turn: AbstractContextManager[Any] | None = None,
) -> list[float]:
    """Each runner's median time for one call, in microseconds. `turn` is held while the GPU is in use."""
    streams, turn = Streams(device), turn or nullcontext()
    launches = 2 if call.flops > 1e11 or call.bytes_moved > 1e8 else 10
    copies = min(launches, 2 + _CACHE_BYTES // max(call.weight_bytes, 1) // 2 * 2)
    with torch.cuda.device(device), streams.working():
        with turn:
            calls = [call, *(call.with_copied_weights() for _ in range(copies - 1))]
            torch.cuda.synchronize()
            for runner in runners:  # loads the kernels, and shows each runner every call
                _launch(streams, runner, calls)
            torch.cuda.synchronize()
        graphs = _record(streams, runners, [calls[launch % copies] for launch in range(launches)])
        with turn:
            times = [1e3 / launches * milliseconds for milliseconds in _time(graphs)]
    del graphs, calls
    torch.cuda.empty_cache()  # the graphs' memory is otherwise kept
    return times


def _launch(streams: Streams, runner: Callable[[SomeCall], object], calls: list[SomeCall]) -> None:
    def run(share: list[SomeCall]) -> None:
        for call in share:
            runner(call)

    if calls[0].paired:
        streams.side_by_side(lambda: run(calls[::2]), lambda: run(calls[1::2]))
    else:
        run(calls)


def _record(
    streams: Streams, runners: Sequence[Callable[[SomeCall], object]], calls: list[SomeCall]
) -> list[CUDAGraph]:
    graphs: list[CUDAGraph] = []
    for runner in runners:
        graph = CUDAGraph()
        graph.capture_begin(graphs[0].pool() if graphs else None, capture_error_mode="thread_local")
        try:
            _launch(streams, runner, calls)
        finally:
            graph.capture_end()
        graphs.append(graph)
    return graphs


def _time(graphs: list[CUDAGraph]) -> list[float]:
    evictor = torch.empty(_CACHE_BYTES // 4, device="cuda")
    spans: list[list[tuple[Event, Event]]] = [[] for _ in graphs]
    for _ in range(_ROUNDS + 1):
        for graph, span in zip(graphs, spans, strict=True):
            evictor.expand(2, -1).sum()  # long enough for the host to queue the graph behind it
            start, end = Event(enable_timing=True), Event(enable_timing=True)
            start.record()
            graph.replay()
            end.record()
            span.append((start, end))
    torch.cuda.synchronize()
    return [statistics.median(start.elapsed_time(end) for start, end in span[1:]) for span in spans]
