"""One standard job on several sides, with its FLOPs."""

from collections.abc import Iterator, Sequence
from functools import partial

from sdfast.bench.compare import Side, SideProgress, add_side
from sdfast.bench.report import Comparison, Measurement
from sdfast.bench.sides import open_side
from sdfast.bench.work import job_work
from sdfast.inputs.request import Request
from sdfast.models import Model


def measure_sides(
    comparison: Comparison,
    model: Model,
    sides: Sequence[str],
    requests: Sequence[Request],
    *,
    backend: str | None = None,
    force: bool = False,
    progress: SideProgress | None = None,
) -> Iterator[Measurement]:
    """Adds the sides to `comparison`, and yields after each so that the caller can save it."""

    def count_flops(side: Side, measurement: Measurement) -> None:
        """After the timed rounds, since counting warms the vendor's libraries up."""
        if comparison.flops is None:
            with open_side("stock", model, None, False) as stock:
                comparison.flops = job_work(stock.generate, requests[0]).flops
        if hasattr(side.backend, "observed"):
            work = job_work(side.generate, requests[0].replace(precision=side.precision), side.backend)
            measurement.share_on_our_kernels = work.our_flops / work.flops

    for name in sides:
        opener = partial(open_side, name, model, backend, force)
        yield add_side(comparison, name, opener, requests, progress, count_flops)
