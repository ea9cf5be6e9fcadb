"""The latency panel: `sdfast bench`'s measurement, on the visitor's drawing."""

from collections.abc import Iterator
from typing import Any

from PIL import ImageChops

from sdfast.bench.compare import compare_engine
from sdfast.bench.report import FAST, KERNELS, STOCK, Report
from sdfast.engine import Engine
from sdfast.errors import SdfastError
from sdfast.inputs.request import Request
from sdfast.server.jobs import Job
from sdfast.server.pictures import png_url

_GAIN = 16  # rounding differences would look like none at all
_SIDES = {STOCK: "stock", KERNELS: "accelerated", FAST: "fast precision"}


def measure(engine: Engine, request: Request, runs: int, job: Job) -> Report:
    sides = 2 + (request.precision == "fast")

    def progress(side: str, done: int, total: int) -> None:
        job.report(f"Timing {_SIDES[side]}", list(_SIDES).index(side) * total + done, sides * total)

    report = compare_engine(engine, request, runs, progress)
    for measurement in report.comparisons[0].measurements:
        if measurement.error:
            raise SdfastError(f"the {measurement.side} side failed: {measurement.error}")
    return report


def comparison_events(report: Report) -> Iterator[dict[str, Any]]:
    comparison = report.comparisons[0]
    stock, *others = (measurement.images[0] for measurement in comparison.measurements)
    pictures = [stock]
    for picture in others:
        pictures += [picture, ImageChops.difference(stock, picture).point(lambda value: _GAIN * value)]
    yield {
        "report": report.to_json(),
        "pictures": [png_url(image) for image in pictures],
        "gain": _GAIN,
        "speed_up": comparison.speed_up(KERNELS),
    }
