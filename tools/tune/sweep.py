"""Times many plans of each shape. Recording graphs takes longer than timing them, so processes share that."""

import dataclasses
import json
import multiprocessing
from collections import Counter
from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, NamedTuple

import torch

from sdfast.backends.cuda.arch import Arch
from sdfast.backends.cuda.autotune import time_plans
from sdfast.backends.cuda.call import Call, Plan
from sdfast.backends.cuda.device import Device
from sdfast.backends.cuda.filters import pack_layer
from sdfast.backends.cuda.sources import Kernel
from sdfast.backends.operands import Activation, Attending, Conv, Linear, Norm, Quantised

GPU = torch.device("cuda", 0)
SPLITS_OF_A_KERNEL = 2  # plans that differ only at run time


class Sweep(NamedTuple):
    """A line of the log: all times of one shape, in microseconds."""

    key: str
    ours: list[tuple[list[int], float]]
    vendor: float


def likeliest(call: Call, arch: Arch, count: int) -> list[Plan]:
    plans, uses = [], Counter[Kernel]()
    for plan in call.plans(arch):
        uses[kernel := call.launch(arch, plan).kernel] += 1
        if uses[kernel] <= SPLITS_OF_A_KERNEL or not hasattr(plan, "split"):
            plans.append(plan)
    return plans[:count]


def sweep(work: Sequence[tuple[Call, list[Plan]]], backend: str, log: Path, processes: int = 6) -> None:
    """Adds to `log`. The calls are on the meta device."""
    device, context = Device(GPU, torch.float16, backend), multiprocessing.get_context("spawn")
    builds = device.order({call.launch(device.arch, plan).kernel for call, plans in work for plan in plans})
    turn, compiled = context.Lock(), context.Event()
    shares = [(work[index::processes], backend, log, turn, compiled) for index in range(processes)]
    workers = [context.Process(target=_time_share, args=share) for share in shares]
    for worker in workers:
        worker.start()
    for build in builds:
        build.exception()  # the workers find them in the cache
    compiled.set()
    for worker in workers:
        worker.join()


def read_log(path: Path) -> dict[str, Sweep]:
    """A shape's later lines replace its earlier ones."""
    return {line[0]: Sweep(*line) for line in map(json.loads, path.read_text().splitlines())}


def _time_share(
    work: Sequence[tuple[Call, list[Plan]]],
    backend: str,
    log: Path,
    turn: AbstractContextManager[Any],
    compiled: Any,
) -> None:
    device = Device(GPU, torch.float16, backend)
    compiled.wait()
    for call, plans in work:
        with turn:
            real = _filled(call)
            torch.cuda.synchronize()
        *ours, vendor = time_plans(device, real, plans, turn)
        with turn, log.open("a") as lines:
            print(json.dumps(Sweep(call.key, list(zip(plans, ours, strict=True)), vendor)), file=lines)


def _filled(value: Any) -> Any:
    """With random values on the GPU in place of each tensor: zeros would run faster."""
    if isinstance(value, torch.Tensor):
        empty = torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device=GPU)
        if value.dtype == torch.int8:
            return empty.copy_((32 * torch.randn(value.shape, device=GPU)).clamp(-127, 127))
        draw = torch.rand if value.dtype == torch.float32 else torch.randn
        return empty.copy_(draw(value.shape, device=GPU) / 2)
    if isinstance(value, Activation | Attending | Quantised):
        return type(value)(*map(_filled, value))
    if isinstance(value, list | tuple):
        return type(value)(map(_filled, value))
    if not dataclasses.is_dataclass(value) or isinstance(value, type):
        return value
    names = [field.name for field in dataclasses.fields(value) if field.name != "packed"]
    filled = dataclasses.replace(value, **{name: _filled(getattr(value, name)) for name in names})
    return pack_layer(filled) if isinstance(filled, Conv | Linear | Norm) else filled
