"""Where a job's time goes: by block, by kernel and along a timeline."""

import json
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from statistics import median
from typing import Any, Literal

import torch
from pydantic import BaseModel
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile, record_function

from sdfast.bench.blocks import Run, around_blocks, capture_blocks
from sdfast.bench.report import Comparison, Environment
from sdfast.bench.timing import Ceilings, microseconds
from sdfast.bench.work import counting
from sdfast.engine import Engine
from sdfast.errors import SdfastError
from sdfast.inputs.request import Request

WHOLE_MODEL = "model"


class BlockTime(BaseModel):
    name: str
    microseconds: float
    flops: int
    bytes_moved: int

    @property
    def kind(self) -> str:
        return self.name.rpartition(".")[2]


class KernelTime(BaseModel):
    name: str
    calls: int
    microseconds: float  # of all calls


class Profile(BaseModel):
    format: Literal["sdfast-profile"] = "sdfast-profile"
    version: Literal[1] = 1
    environment: Environment
    job: Comparison
    backend: str
    flops_per_second: float
    bytes_per_second: float
    blocks: list[BlockTime] = []
    kernels: list[KernelTime] = []

    @property
    def ceilings(self) -> Ceilings:
        return Ceilings(self.flops_per_second, self.bytes_per_second)


@torch.no_grad()
def time_blocks(engine: Engine, request: Request) -> list[BlockTime]:
    """Each block alone, on the inputs that the job gives it. The engine must have run this job before."""
    times = []
    for name, run in capture_blocks(engine, request).items():
        with counting(engine.backend) as counter:
            run()
        elapsed, work = median(microseconds(run, engine.model.device)), counter.total
        times.append(
            BlockTime(name=name, microseconds=elapsed, flops=work.flops, bytes_moved=work.bytes_moved)
        )
    return times


def time_kernels(engine: Engine, request: Request, trace: Path) -> list[KernelTime]:
    """The kernels of a whole job as it really runs, in graphs; on a CPU, PyTorch's operators."""
    with _tracing(engine, trace) as profiler:
        engine.generate(request)
    on_gpu = engine.model.device.type == "cuda"
    spans: defaultdict[str, list[float]] = defaultdict(list)
    for event in profiler.events():
        if not on_gpu:
            spans[event.name].append(event.self_cpu_time_total)
        elif event.device_type == DeviceType.CUDA:
            spans[event.name].append(event.time_range.elapsed_us())
    times = [KernelTime(name=name, calls=len(each), microseconds=sum(each)) for name, each in spans.items()]
    return sorted(times, key=lambda kernel: -kernel.microseconds)


def trace_blocks(engine: Engine, request: Request, trace: Path) -> None:
    """One step and the decoder outside graphs, whose replays would have no ranges."""
    with around_blocks(engine, _in_range), _tracing(engine, trace):
        engine.generate(request.replace(steps=1))


@torch.no_grad()
def run_for_nsight(engine: Engine, request: Request, name: str) -> None:
    """Runs one block, or one step with the decoder, between the CUDA profiler's start and stop."""
    request = request.replace(steps=1)
    engine.generate(request)
    if name == WHOLE_MODEL:
        with around_blocks(engine, _in_range), _profiled(engine):
            engine.generate(request)
        return
    blocks = capture_blocks(engine, request)
    if name not in blocks:
        raise SdfastError(f"there is no block {name!r}: choose {WHOLE_MODEL} or one of {', '.join(blocks)}")
    with _profiled(engine):
        _in_range(name, blocks[name])


def _in_range(name: str, run: Run) -> Any:
    with record_function(name), torch.cuda.nvtx.range(name) if torch.cuda.is_available() else nullcontext():
        return run()


@contextmanager
def _tracing(engine: Engine, trace: Path) -> Iterator[profile]:
    on_gpu = engine.model.device.type == "cuda"
    with profile(activities=[ProfilerActivity.CPU, *[ProfilerActivity.CUDA] * on_gpu]) as profiler:
        profiler.add_metadata_json("model", json.dumps([engine.model.name, *engine.model.notices]))
        yield profiler
    profiler.export_chrome_trace(str(trace))


@contextmanager
def _profiled(engine: Engine) -> Iterator[None]:
    if (device := engine.model.device).type != "cuda":
        yield
        return
    torch.cuda.synchronize(device)
    with torch.cuda.device(device), torch.cuda.profiler.profile():
        yield
        torch.cuda.synchronize(device)
