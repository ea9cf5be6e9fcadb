"""The time of a piece of device work, and the two ceilings that bound it."""

import time
from collections.abc import Callable
from typing import NamedTuple

import torch

from sdfast.backends.streams import Streams

_CACHE_BYTES = 128 << 20  # more than any card's L2


class Ceilings(NamedTuple):
    flops_per_second: float
    bytes_per_second: float

    def floor_us(self, flops: int, bytes_moved: int) -> float:
        return 1e6 * max(flops / self.flops_per_second, bytes_moved / self.bytes_per_second)


def measure_ceilings(device: torch.device, dtype: torch.dtype) -> Ceilings:
    """The best runs of a large product and a large copy, on random values, since zeros run faster."""
    side = 8192 if device.type == "cuda" else 1024
    a, b, product = torch.randn(3, side, side, device=device, dtype=dtype)
    product_us = min(microseconds(lambda: torch.mm(a, b.T, out=product), device, rounds=10))
    source, target = torch.rand(2, _CACHE_BYTES // 2, device=device)
    copy_us = min(microseconds(lambda: target.copy_(source), device))
    return Ceilings(2 * side**3 / product_us * 1e6, 2 * source.nbytes / copy_us * 1e6)


def microseconds(function: Callable[[], object], device: torch.device, rounds: int = 5) -> list[float]:
    """Each round after a warm-up: on a CUDA device as a graph with the cache cold, elsewhere by the clock."""
    if device.type == "cuda":
        with torch.cuda.device(device):
            return _replay_times(function, device, rounds + 1)[1:]
    times = []
    for _ in range(rounds + 1):
        start = time.perf_counter()
        function()
        if device.type == "mps":
            torch.mps.synchronize()
        times.append(1e6 * (time.perf_counter() - start))
    return times[1:]


def _replay_times(function: Callable[[], object], device: torch.device, rounds: int) -> list[float]:
    graph, spans = torch.cuda.CUDAGraph(), []
    torch.cuda.synchronize()
    with Streams(device).working():
        function()
        graph.capture_begin(capture_error_mode="thread_local")
        try:
            function()
        finally:
            graph.capture_end()
        evictor = torch.empty(_CACHE_BYTES // 4, device=device)
        for _ in range(rounds):
            evictor.expand(4, -1).sum()  # also gives the host time to queue the graph
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            start.record()
            graph.replay()
            end.record()
            spans.append((start, end))
    torch.cuda.synchronize()
    del graph
    torch.cuda.empty_cache()  # the graph's memory is otherwise kept
    return [1e3 * start.elapsed_time(end) for start, end in spans]
