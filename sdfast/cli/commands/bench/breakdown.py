"""`sdfast bench breakdown`: what the page's Compare shows."""

from pathlib import Path
from typing import Annotated

import typer

from sdfast.bench.jobs import MAX_ROUNDS, fresh_requests
from sdfast.cli.options import ModelFlags, RequestFlags, shared_flags
from sdfast.cli.tables import figure, print_heading, print_table
from sdfast.inputs.files.writing import check_writable, write_atomically


def register(bench: typer.Typer) -> None:
    bench.command()(breakdown)


@shared_flags
def breakdown(
    *,
    json: Annotated[Path | None, typer.Option("--json", metavar="FILE", help="Save the figures.")] = None,
    rounds: Annotated[
        int, typer.Option(min=1, max=MAX_ROUNDS, metavar="N", help="Timed runs of a side.")
    ] = 5,
    settings: RequestFlags,
    model: ModelFlags,
) -> None:
    """One job's speed-up with its interval, and then its time by technique and by kind of block."""
    fresh_requests(1, settings, {})  # refuses bad flags before the slow imports
    if json:
        check_writable(json)

    from sdfast.bench.breakdown import break_down

    engine = model.load()
    found = break_down(engine, fresh_requests(1, settings, engine.model.defaults)[0], rounds)
    if json:
        write_atomically(json, found.to_json().encode())
    (comparison,) = found.comparisons
    print_heading(comparison, found.environment.device)
    sides = [
        [
            side.side,
            side.backend or "diffusers",
            str(found.speed_ups.get(side.side, "")),
            figure(side.median_ms),
        ]
        for side in comparison.measurements
    ]
    print_table(["whole picture", "backend", "times stock's speed", "ms"], sides, words=3)
    if techniques := [
        [each.name, each.why_not or str(each.speed_up or ""), figure(each.milliseconds), figure(each.psnr_db)]
        for each in found.techniques
    ]:
        print_table(["denoising", "times stock's speed", "ms", "PSNR"], techniques, words=2)
    if kinds := [
        [each.name, figure(each.stock_ms, ".2f"), figure(each.ours_ms, ".2f")] for each in found.kinds
    ]:
        print_table(["one step", "stock ms", "our ms"], kinds)
    for remark in found.remarks + comparison.measurements[-1].fallbacks:
        print(remark)
