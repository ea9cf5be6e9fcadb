"""`sdfast bench ops`: our kernels against the vendor's, shape by shape."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from sdfast.bench.jobs import fresh_requests
from sdfast.cli.options import ModelFlags, RequestFlags, shared_flags
from sdfast.cli.tables import figure, print_heading, print_table
from sdfast.errors import SdfastError
from sdfast.inputs.files.writing import check_writable, write_atomically

if TYPE_CHECKING:
    from sdfast.bench.ops import OpsReport, Shape, Sum

_TIMES = ["calls", "ours\nµs", "vendor\nµs", "times\nvendor", "bare\nµs", "times\nbare"]


def register(bench: typer.Typer) -> None:
    bench.command()(ops)


@shared_flags
def ops(
    *,
    json: Annotated[
        Path | None, typer.Option("--json", metavar="FILE", help="Save the figures, after every shape.")
    ] = None,
    match: Annotated[
        str, typer.Option(metavar="TEXT", help="Only the shapes whose name has this text.")
    ] = "",
    settings: RequestFlags,
    model: ModelFlags,
) -> None:
    """Time each distinct shape of a step and of the decoder, on our kernel and on the vendor's best."""
    fresh_requests(1, settings, {})  # refuses bad flags before the slow imports
    if json:
        check_writable(json)

    from sdfast.backends import why_no_kernels
    from sdfast.bench.compare import describe
    from sdfast.bench.report import Environment

    engine = model.load()
    device, backend = engine.model.device, engine.backend
    if not hasattr(backend, "observed"):
        reason = why_no_kernels(device, engine.model.dtype) or f"the backend is {backend.name}"
        raise SdfastError(f"bench ops times the CUDA kernels, but {reason}")

    from sdfast.bench.ops import OpsReport, measure_shapes  # its libraries are absent on a Mac

    (request,) = fresh_requests(1, settings, engine.model.defaults)
    job = describe("ops", engine.model, request)
    report = OpsReport(environment=Environment.of(device), job=job, backend=backend.name)
    print_heading(job, report.environment.device)
    for shape in measure_shapes(engine, request, match.lower()):
        report.shapes.append(shape)
        if json:
            write_atomically(json, report.model_dump_json(indent=1).encode())
    if not report.shapes:
        raise SdfastError(f"no shape's name has {match!r}")
    _print_report(report)
    if failed := [f"{shape.key} ({shape.error})" for shape in report.shapes if shape.error]:
        raise SdfastError(f"{len(failed)} shapes failed and are not in the sums, first {failed[0]}")


def _print_report(report: "OpsReport") -> None:
    for part in dict.fromkeys(shape.part for shape in report.shapes):
        shapes = [shape for shape in report.shapes if shape.part == part]
        shapes.sort(key=lambda s: (s.key.split()[0], -s.calls * (s.ours_us or s.vendor_us or 0)))
        rows = [[s.key, "FAILED" if s.error else s.served_by, *_times(s), *_rates(s)] for s in shapes]
        print_table(
            [f"{part}: shape", "served by", *_TIMES, "our\nTFLOP/s", "our\nGB/s", "best\nSDPA"], rows, 2
        )
    sums = sorted(report.sums, key=lambda total: (total.part != "step", total.group))
    rows = [
        [f"{s.part}: {s.group}", *_times(s), figure(s.flops / s.ours_us or None, ".0f", 1e6)] for s in sums
    ]
    print_table(["summed by calls", *_TIMES, "our\nTFLOP/s"], rows)


def _times(row: "Shape | Sum") -> list[str]:
    cells = [str(row.calls), figure(row.ours_us)]
    for theirs in (row.vendor_us, row.bare_us or None):
        cells += [figure(theirs), figure(theirs, ".2f", row.ours_us) if row.ours_us else ""]
    return cells


def _rates(shape: "Shape") -> list[str]:
    best = min(shape.sdpa_us, key=shape.sdpa_us.__getitem__, default="")
    if not shape.ours_us:
        return ["", "", best]
    flops, moved = shape.flops / shape.ours_us, shape.bytes_moved / shape.ours_us
    return [figure(flops or None, ".0f", 1e6), figure(moved, ".0f", 1e3), best]
