"""Times the stages of a generation without making the GPU wait."""

import time
from itertools import pairwise
from typing import Any

import torch


class Stopwatch:
    """On a GPU, stage boundaries are events in its queue, so a stage includes any wait for the host."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._marks: list[tuple[str, Any]] = []
        self.finish("")

    def finish(self, stage: str) -> None:
        if self._device.type == "cuda":
            mark: Any = torch.cuda.current_stream(self._device).record_event(
                torch.cuda.Event(enable_timing=True)
            )
        else:
            if self._device.type == "mps":
                torch.mps.synchronize()
            mark = time.perf_counter()
        self._marks.append((stage, mark))

    def read(self) -> dict[str, float]:
        """Milliseconds by stage."""
        on_gpu = self._device.type == "cuda"
        if on_gpu:
            self._marks[-1][1].synchronize()
        timings: dict[str, float] = {}
        for (_, start), (stage, end) in pairwise(self._marks):
            timings[stage] = timings.get(stage, 0) + (
                start.elapsed_time(end) if on_gpu else 1e3 * (end - start)
            )
        return timings
