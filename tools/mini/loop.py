"""The training loop that every network shares."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from tools.mini.optimizer import Optimizer

_BURST = 8  # steps queued between two looks at the clock
_REPORTS = 10


@dataclass(frozen=True)
class Budget:
    """So many steps if they are given, and otherwise so many seconds."""

    seconds: float
    steps: int | None = None

    def part(self, share: float) -> "Budget":
        return Budget(share * self.seconds, self.steps and math.ceil(share * self.steps))

    def spent(self, seconds: float, steps: int) -> float:
        return steps / self.steps if self.steps else seconds / self.seconds


def working_dtype(device: torch.device) -> torch.dtype:
    return torch.bfloat16 if device.type == "cuda" else torch.float32


def fit(
    name: str,
    optimizer: Optimizer,
    loss: Callable[[], Tensor],
    budget: Budget,
    *,
    graph: bool = False,
    peak: float = 1.0,
    floor: float = 0.0,
) -> None:
    """Minimises `loss`, which draws its own batch. The pace warms up, holds `peak`, and falls to `floor`.

    A pace that ends at 0 averages the last steps' noise away, as a moving average of the weights would.
    """

    def step() -> Tensor:
        value = loss()
        optimizer.step(value)
        return value.detach()

    optimizer.set_pace(0)
    run = _captured(step) if graph else step
    start, steps, spent, reported, losses = time.perf_counter(), 0, 0.0, 0, []
    while spent < 1:
        for _ in range(_BURST):
            steps += 1
            optimizer.set_pace(min(1, steps / 48) * (floor + (peak - floor) * min(1, (1 - spent) / 0.7)))
            value = run()
        losses.append(value.item())
        now = time.perf_counter()
        spent = budget.spent(now - start, steps)
        if int(spent * _REPORTS) > reported:
            mean = sum(losses) / len(losses)
            print(f"{name}: {now - start:5.1f} s, step {steps:5}, loss {mean:.5f}", flush=True)
            reported, losses = int(spent * _REPORTS), []


def _captured(step: Callable[[], Tensor]) -> Callable[[], Tensor]:
    """`step` as one CUDA graph: launching its thousands of small kernels takes longer than running them."""
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(3):  # libraries make their plans, and AdamW its state, outside the graph
            step()
    torch.cuda.current_stream().wait_stream(stream)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        value = step()

    def replay() -> Tensor:
        graph.replay()
        return value

    return replay
