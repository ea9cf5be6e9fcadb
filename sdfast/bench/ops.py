"""Each distinct shape of a step and of the decoder, on our kernel and on the vendor's best."""

import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import Any, Literal

import torch
import torch.nn.functional as F
from pydantic import BaseModel, computed_field
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from sdfast.backends import create_backend
from sdfast.backends.cuda.autotune import time_call
from sdfast.backends.cuda.call import Call
from sdfast.backends.cuda.driver import current
from sdfast.bench.compare import one_line
from sdfast.bench.report import Comparison, Environment
from sdfast.engine import Engine
from sdfast.inputs.request import Request

GROUPS = {
    "conv2d": "convolutions",
    "linear": "linears",
    "attention": "attention",
    "group_norm": "norms",
    "layer_norm": "norms",
}
SDPA_BACKENDS = {
    "cuDNN": SDPBackend.CUDNN_ATTENTION,
    "flash": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
    "math": SDPBackend.MATH,
}


class Shape(BaseModel):
    """Times are microseconds for one call."""

    part: str  # "step" or "decoder"
    key: str
    calls: int
    flops: int
    bytes_moved: int
    served_by: str  # in a real job
    ours_us: float | None = None  # None if no kernel of ours covers it
    vendor_us: float | None = None  # for the whole operation, epilogue included
    bare_us: float | None = None  # for the product alone
    sdpa_us: dict[str, float] = {}  # by backend, of those that take the shape
    error: str | None = None


class Sum(BaseModel):
    """Microseconds summed by calls. Where we have no kernel, the vendor's time counts as ours."""

    part: str
    group: str
    calls: int = 0
    flops: int = 0
    ours_us: float = 0
    vendor_us: float = 0
    bare_us: float = 0


class OpsReport(BaseModel):
    format: Literal["sdfast-bench-ops"] = "sdfast-bench-ops"
    version: Literal[1] = 1
    environment: Environment
    job: Comparison
    backend: str
    shapes: list[Shape] = []

    @computed_field  # type: ignore[prop-decorator]
    @property
    def sums(self) -> list[Sum]:
        sums: dict[tuple[str, str], Sum] = {}
        for shape in self.shapes:
            if shape.vendor_us is not None:
                group = _group(shape.key)
                total = sums.setdefault((shape.part, group), Sum(part=shape.part, group=group))
                total.calls += shape.calls
                total.flops += shape.calls * shape.flops
                total.ours_us += shape.calls * (shape.ours_us or shape.vendor_us)
                total.vendor_us += shape.calls * shape.vendor_us
                total.bare_us += shape.calls * (shape.bare_us or 0)
        return list(sums.values())


def measure_shapes(engine: Engine, request: Request, match: str = "") -> Iterator[Shape]:
    """Yields the shapes whose key contains `match`, as they are measured."""
    calls, counts = _record(engine, request)
    model, routes = engine.model, engine.backend.routes()
    forced = create_backend(engine.backend.name, model.device, model.dtype, force=True)
    # PyTorch keeps cuDNN's first choice for each shape and thread: only a new thread searches again.
    with _cudnn_benchmark(), ThreadPoolExecutor(1) as thread:
        for (part, key), count in counts.items():
            if match in key:
                call = calls.pop((part, key))
                shape = Shape(
                    part=part,
                    key=key,
                    calls=count,
                    served_by=routes[call.key],
                    flops=call.flops,
                    bytes_moved=call.bytes_moved,
                )
                try:
                    thread.submit(_time, shape, call, forced).result()
                except Exception as error:
                    shape.error = one_line(error)
                yield shape


def _record(engine: Engine, request: Request) -> tuple[dict[tuple[str, str], Call], Counter[tuple[str, str]]]:
    """One call of each shape, with its real tensors. The second step has none of the once-only work."""
    calls: dict[tuple[str, str], Call] = {}
    counts: Counter[tuple[str, str]] = Counter()
    part = ""

    def keep(call: Call) -> None:
        if part:
            calls.setdefault((part, call.shape), call)
            counts[part, call.shape] += 1

    def next_part(done: int, total: int) -> None:
        nonlocal part
        part = "step" if done < total else "decoder"

    backend: Any = engine.backend
    with backend.observed(keep):
        engine.generate(request.replace(steps=2, denoise=1), progress=next_part)  # a painting skips none
    return calls, counts


@torch.no_grad()
def _time(shape: Shape, call: Call, forced: Any) -> None:
    group, call.paired = _group(shape.key), False
    measure = partial(time_call, forced.device.torch, call)
    with current(forced.device.torch):
        if (plan := forced.planner.plan(call)) is not None:
            (shape.ours_us,) = measure([lambda each: each.run(forced.device, plan)])
        if group == "attention":
            runners = _sdpa_runners(call)
            shape.sdpa_us = dict(zip(runners, measure(list(runners.values())), strict=True))
            shape.vendor_us = min(shape.sdpa_us.values())
            return
        (shape.vendor_us,) = measure([type(call).run_vendor])
        if group in ("convolutions", "linears"):
            # A library may have a better kernel with the bias than without it.
            shape.bare_us = min(shape.vendor_us, *measure([_bare_runner()]))


def _sdpa_runners(call: Call) -> dict[str, Callable[[Call], Tensor]]:
    def run(backend: SDPBackend, each: Call) -> Tensor:
        with sdpa_kernel(backend):
            return each.run_vendor()

    runners: dict[str, Callable[[Call], Tensor]] = {}
    for name, backend in SDPA_BACKENDS.items():
        try:
            with warnings.catch_warnings(action="ignore"):
                run(backend, call)
        except RuntimeError:  # it does not take this shape, or runs out of memory
            continue
        runners[name] = partial(run, backend)
    return runners


def _bare_runner() -> Callable[[Call], None]:
    """Repeats only the products of a call's vendor path. The first meeting with a call finds them."""
    products: dict[int, Sequence[Callable[[], Tensor]]] = {}

    def run(call: Call) -> None:
        if id(call) not in products:
            with _Products() as seen:
                call.run_vendor()
            products[id(call)] = seen.products
        for product in products[id(call)]:
            product()

    return run


class _Products(TorchFunctionMode):
    """Collects the cuDNN and cuBLAS products that run, less their bias."""

    def __init__(self) -> None:
        super().__init__()
        self.products: list[Callable[[], Tensor]] = []

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in (F.conv2d, F.linear):
            self.products.append(partial(function, *args[:2], None, *args[3:], **kwargs or {}))
        elif function is Tensor.addmm_:
            self.products.append(partial(torch.mm, *args[1:]))
        return function(*args, **kwargs or {})


@contextmanager
def _cudnn_benchmark() -> Iterator[None]:
    before, torch.backends.cudnn.benchmark = torch.backends.cudnn.benchmark, True
    try:
        yield
    finally:
        torch.backends.cudnn.benchmark = before


def _group(key: str) -> str:
    return "prompt attention" if " attend " in key else GROUPS.get(key.split()[0], "other")
