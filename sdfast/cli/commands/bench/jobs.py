"""`sdfast bench` by itself: whole jobs, on stock code and on ours."""

import dataclasses
import sys
from collections.abc import Collection
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from sdfast.bench.jobs import JOBS, MAX_ROUNDS, SIDES, USUAL_JOBS, fresh_requests
from sdfast.cli.options import ModelFlags, RequestFlags, shared_flags
from sdfast.cli.tables import figure, print_heading, print_table
from sdfast.errors import SdfastError
from sdfast.inputs.files.writing import check_writable, write_atomically
from sdfast.precision import checked_precision

if TYPE_CHECKING:
    from sdfast.bench.report import Comparison, Measurement


def register(bench: typer.Typer) -> None:
    bench.callback(invoke_without_command=True)(compare_jobs)


@shared_flags
def compare_jobs(
    *,
    context: typer.Context,
    json: Annotated[
        Path | None, typer.Option("--json", metavar="FILE", help="Save the figures, after every side.")
    ] = None,
    jobs: Annotated[
        str, typer.Option(metavar="A,B", help=f"Some of {', '.join(JOBS)}; all is the first five.")
    ] = "headline",
    sides: Annotated[
        str | None,
        typer.Option(
            metavar="A,B",
            help=f"Some of {', '.join(SIDES)}. Default: those that apply, but fast and compile.",
        ),
    ] = None,
    compile: Annotated[
        bool, typer.Option("--compile", help="Add torch.compile, which takes minutes for each job.")
    ] = False,
    compile_jobs: Annotated[
        str | None, typer.Option(metavar="A,B", help="Add torch.compile to these jobs only.")
    ] = None,
    rounds: Annotated[
        int, typer.Option(min=1, max=MAX_ROUNDS, metavar="N", help="Timed runs of a side.")
    ] = 5,
    settings: RequestFlags,
    model: ModelFlags,
) -> None:
    """Time whole jobs on stock diffusers, torch.compile and sdfast.

    A request's flags change every job, but --precision fast only adds the side `fast`.
    """
    if context.invoked_subcommand:
        if any(
            getattr(context.get_parameter_source(name), "name", "") == "COMMANDLINE"
            for name in context.params
        ):
            raise SdfastError(f"put the flags after `{context.invoked_subcommand}`")
        return
    names = _choose("job", jobs, JOBS, USUAL_JOBS)
    compiled = _choose("job", compile_jobs, names) if compile_jobs is not None else names if compile else []
    chosen = None if sides is None else _choose("side", sides, SIDES)
    fast = ["fast"] * (checked_precision(settings.pop("precision", "exact")) == "fast")
    for name in names:  # loading takes long, so whatever can be refused is refused first
        fresh_requests(1, JOBS[name].settings | settings, {})
    if json:
        check_writable(json)

    from sdfast.bench.compare import describe
    from sdfast.bench.report import Environment, Report
    from sdfast.bench.sides import default_sides, release_memory
    from sdfast.bench.suite import measure_sides

    report = None
    for preset, group in groupby(names, lambda name: JOBS[name].preset or model.preset):
        engine = dataclasses.replace(model, preset=preset).load()
        report = report or Report(environment=Environment.of(engine.model.device))
        for name in group:
            fields = JOBS[name].settings | settings | {"precision": "exact"}
            requests = fresh_requests(rounds + 1, fields, engine.model.defaults)
            comparison = describe(f"{name} (changed)" if settings else name, engine.model, requests[0])
            report.comparisons.append(comparison)
            wanted = {
                *(chosen or default_sides(engine, requests[0])),
                *fast,
                *["compile"] * (name in compiled),
            }
            for measurement in measure_sides(
                comparison,
                engine.model,
                [side for side in SIDES if side in wanted],
                requests,
                backend=model.backend,
                force=model.force_kernels,
                progress=_show_progress if sys.stderr.isatty() else None,
            ):
                if json:
                    write_atomically(json, report.to_json().encode())
                outcome = measurement.error or f"{measurement.median_ms:.1f} ms"
                print(f"{name}, {measurement.side}: {outcome:16}", file=sys.stderr)
            _print_comparison(comparison, report.environment.device)
        del engine
        release_memory()

    assert report is not None
    if failed := [f"{m.side} in {c.job}" for c in report.comparisons for m in c.measurements if m.error]:
        raise SdfastError(f"failed: {'; '.join(failed)}")


def _choose(kind: str, text: str, known: Collection[str], everything: Collection[str] = ()) -> list[str]:
    """The names in a list such as `a,b`, in the order of `known`."""
    names = text.lower().replace(",", " ").split()
    if names == ["all"]:
        return list(everything or known)
    for name in names or [text]:
        if name not in known:
            raise SdfastError(f"there is no {kind} {name!r} to run: choose from {', '.join(known)}")
    return [name for name in known if name in names]


def _show_progress(side: str, done: int, total: int) -> None:
    print(f"{side}: picture {done + 1} of {total}", end="\r", file=sys.stderr)


def _print_comparison(comparison: "Comparison", device: str) -> None:
    print_heading(comparison, device)
    measured = [m for m in comparison.measurements if m.rounds_ms]
    if measured:
        headings = ["", "median\nms", "spread\nms", "times\nstock", "times\ncompile", "ms per\nTFLOP"]
        headings += ["first\ns", "peak\nGiB", "PSNR\ndB", "largest\ndiff."]
        print_table(headings, [_totals(comparison, m) for m in measured])
        stages = list(measured[0].stages_ms)
        rows = [
            [
                SIDES[m.side],
                m.backend or "",
                figure(m.share_on_our_kernels, ".2%"),
                *(figure(m.stages_ms.get(stage)) for stage in stages),
            ]
            for m in measured
        ]
        print_table(["", "backend", "FLOPs on\nour kernels", *(f"{stage}\nms" for stage in stages)], rows, 2)
    for m in comparison.measurements:
        left = [f"shapes on the vendor's kernels: {len(m.vendor_shapes)}"] if m.vendor_shapes else []
        for remark in (*left, *m.fallbacks, *([f"FAILED: {m.error}"] if m.error else [])):
            print(f"{SIDES[m.side]}: {remark}", flush=True)


def _totals(comparison: "Comparison", m: "Measurement") -> list[str]:
    return [
        SIDES[m.side],
        figure(m.median_ms),
        figure(m.spread_ms),
        figure(comparison.speed_up(m.side), ".2f"),
        figure(comparison.speed_up(m.side, "compile"), ".2f"),
        figure(m.median_ms, ".2f", comparison.flops / 1e12) if comparison.flops else "",
        figure(m.first_image_ms, unit=1e3),
        figure(m.peak_memory_bytes, ".2f", 2**30),
        "same" if m.largest_difference == 0 else figure(m.psnr_db),
        figure(m.largest_difference, ".0f"),
    ]
