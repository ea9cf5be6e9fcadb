"""The latency panel: `sdfast bench`'s measurement, on the visitor's drawing."""

from collections.abc import Iterator
from typing import Any

from PIL import ImageChops

from sdfast.bench.compare import compare_engine
from sdfast.bench.report import STOCK, Report
from sdfast.engine import Engine
from sdfast.errors import SdfastError
from sdfast.inputs.request import Request
from sdfast.web.pictures import png_url, within_limits
from sdfast.web.worker import Task

_GAIN = 16  # rounding differences would look like none at all


def measure(engine: Engine, request: Request, runs: int, task: Task) -> Report:
    def progress(side: str, done: int, total: int) -> None:
        first = side == STOCK
        task.report(
            f"Timing {'stock' if first else 'accelerated'}", done if first else total + done, 2 * total
        )

    report = compare_engine(engine, within_limits(request, engine), runs, progress)
    for measurement in report.comparisons[0].measurements:
        if measurement.error:
            raise SdfastError(f"the {measurement.side} side failed: {measurement.error}")
    return report


def comparison_events(report: Report) -> Iterator[dict[str, Any]]:
    comparison = report.comparisons[0]
    stock, ours = comparison.measurements
    difference = ImageChops.difference(stock.images[0], ours.images[0]).point(lambda value: _GAIN * value)
    yield {
        "report": report.to_json(),
        "pictures": [png_url(image) for image in (stock.images[0], ours.images[0], difference)],
        "gain": _GAIN,
        "speed_up": comparison.speed_up(ours.side),
    }
