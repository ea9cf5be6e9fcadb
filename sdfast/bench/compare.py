"""Runs sides in turn on the same requests and noise. The web page and `sdfast bench` both measure here."""

import math
import statistics
import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from PIL import Image, ImageChops

from sdfast.backends.protocol import Backend
from sdfast.bench.memory import MemoryMeter
from sdfast.bench.report import FAST, KERNELS, STOCK, Comparison, Environment, Measurement, Report
from sdfast.engine import Engine, Result
from sdfast.errors import Cancelled
from sdfast.inputs.request import FILE_FIELDS, Request
from sdfast.inputs.sketches.scribble import picture_size, scribble_notices
from sdfast.models import Model
from sdfast.precision import Precision
from sdfast.sampling.spec import Progress

# The side that is running, its pictures so far, and its pictures in all. It may raise `Cancelled`.
SideProgress = Callable[[str, int, int], None]


@dataclass(frozen=True)
class Side:
    """One way to get from a request to pictures."""

    name: str
    model: Model
    generate: Callable[..., Result]  # takes a request, and `progress` by keyword
    backend: Backend | None = None
    inherits_memory: bool = False  # what is on the GPU already is this side's own
    precision: Precision = "exact"


OpenSide = Callable[[], AbstractContextManager[Side]]


def compare_engine(
    engine: Engine, request: Request, rounds: int = 5, progress: SideProgress | None = None
) -> Report:
    """Stock against `kernels`, and `fast` if the request asks for it, on an engine that is in service.

    Nothing else should use the engine meanwhile.
    """
    generate = partial(engine.generate, kernels=False)
    theirs = Side(STOCK, engine.model, generate)
    ours = Side(KERNELS, engine.model, engine.generate, engine.backend, inherits_memory=True)
    request = request.with_defaults(engine.model.defaults)
    fast = [replace(ours, name=FAST, precision="fast")] * (request.precision == "fast")
    requests = [request.replace(precision="exact")] * (rounds + 1)
    comparison = describe("custom", engine.model, requests[0])
    for side in (theirs, ours, *fast):
        add_side(comparison, side.name, partial(_already_open, side), requests, progress)
    return Report(environment=Environment.of(engine.model.device), comparisons=[comparison])


def describe(job: str, model: Model, request: Request) -> Comparison:
    """A comparison with no sides yet."""
    settings = request.model_dump(mode="json", exclude=set(FILE_FIELDS)) | {
        "size": list(picture_size(request))
    }
    dtype = str(model.dtype).removeprefix("torch.")
    return Comparison(job=job, model=model.name, dtype=dtype, notices=model.notices, settings=settings)


def add_side(
    comparison: Comparison,
    name: str,
    open_side: OpenSide,
    requests: Sequence[Request],
    progress: SideProgress | None = None,
    examine: Callable[[Side, Measurement], None] | None = None,
) -> Measurement:
    """Measures one more side: the first request warms it up, and each of the others is a timed round.

    `examine` may add to the measurement while the side is still open. A failure is recorded, not raised.
    """
    measurement = Measurement(side=name)
    try:
        with open_side() as side:
            measurement = _measure(side, requests, progress)
            if examine is not None:
                examine(side, measurement)
    except Cancelled:
        raise
    except Exception as error:
        measurement.error = one_line(error)
    if measurement.images and (theirs := comparison.get(STOCK)):
        measurement.largest_difference, measurement.psnr_db = distance(measurement.images, theirs.images)
    comparison.measurements.append(measurement)
    return measurement


def distance(images: Sequence[Image.Image], references: Sequence[Image.Image]) -> tuple[int, float | None]:
    """The largest difference of any value, and the PSNR in decibels, which identical pictures lack."""
    errors = np.stack(
        [np.asarray(ImageChops.difference(*pair)) for pair in zip(images, references, strict=True)]
    )
    mean_square = np.square(errors, dtype=np.float64).mean()
    return int(errors.max()), 10 * math.log10(255**2 / mean_square) if mean_square else None


def fallbacks(result: Result, model: Model) -> list[str]:
    """The notices that are about neither the model nor the scribble."""
    expected = model.notices + scribble_notices(result.request, result.control)
    return [notice for notice in result.notices if notice not in expected]


def one_line(error: Exception) -> str:
    return ": ".join([type(error).__name__, *str(error).strip().splitlines()[:1]])


def _already_open(side: Side) -> AbstractContextManager[Side]:
    return nullcontext(side)


def _measure(side: Side, requests: Sequence[Request], progress: SideProgress | None) -> Measurement:
    meter = MemoryMeter(side.model, side.inherits_memory)
    schedule = [request.replace(precision=side.precision) for request in requests]
    times, stages = [], []
    for done, request in enumerate(schedule):
        if done == 1:  # the first picture has warmed it up
            if side.backend:
                side.backend.settle()
            meter.reset_peak()
        report = progress and partial(progress, side.name, done, len(schedule))
        milliseconds, result = _time(side, request, report)
        times.append(milliseconds)
        stages.append(result.timings)
    peak = meter.peak()

    routes = side.backend.routes() if side.backend else {}
    return Measurement(
        side=side.name,
        rounds_ms=times[1:],
        stages_ms={name: statistics.median(s[name] for s in stages[1:]) for name in stages[-1]},
        first_image_ms=times[0],
        peak_memory_bytes=peak,
        backend=side.backend.name if side.backend else None,
        fallbacks=fallbacks(result, side.model),
        shapes_by_kernel=Counter(routes.values()),
        vendor_shapes={shape: route for shape, route in routes.items() if route.startswith("vendor")},
        images=result.images,
    )


def _time(side: Side, request: Request, report: Callable[[], None] | None) -> tuple[float, Result]:
    """Wall time from the request to PIL images, whose arrival on the host means that the GPU is done."""
    device = side.model.device
    each_step: Progress | None = None
    if report is not None:
        report()
        if device.type != "cuda":  # a chance to cancel a slow picture; a GPU would have to wait for it
            each_step = lambda done, total: report()  # noqa: E731
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    start = time.perf_counter()
    result = side.generate(request, progress=each_step)
    return 1e3 * (time.perf_counter() - start), result
