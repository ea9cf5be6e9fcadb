"""`sdfast profile`: where one job's time goes."""

from collections import defaultdict
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from sdfast.bench.jobs import fresh_requests
from sdfast.cli.options import ModelFlags, RequestFlags, shared_flags
from sdfast.cli.tables import figure, print_heading, print_table
from sdfast.inputs.files.writing import check_writable, write_atomically

if TYPE_CHECKING:
    from sdfast.bench.profile import BlockTime, Profile

SHOWN_KERNELS = 25


def register(app: typer.Typer) -> None:
    app.command()(profile)


@shared_flags
def profile(
    *,
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="DIR", help="For the figures, the plot and the traces.")
    ] = Path("sdfast-profile"),
    only: Annotated[
        str | None,
        typer.Option(metavar="BLOCK", help="Measure nothing: run this block, or `model`, once for Nsight."),
    ] = None,
    settings: RequestFlags,
    model: ModelFlags,
) -> None:
    """Time each block and kernel, plot them against the device's ceilings, and write traces."""
    fresh_requests(1, settings, {})  # refuses bad flags before the slow imports
    if only is None:
        check_writable(output / "profile.json")

    from sdfast.bench import profile as profiling
    from sdfast.bench.compare import describe
    from sdfast.bench.report import Environment
    from sdfast.bench.timing import measure_ceilings

    engine = model.load()
    warm_up, request = fresh_requests(2, settings, engine.model.defaults)
    device, job = engine.model.device, describe("profile", engine.model, request)
    environment = Environment.of(device)
    print_heading(job, environment.device)
    if only is not None:
        profiling.run_for_nsight(engine, request, only)
        print(f"Ran {only} once on the backend {engine.backend.name}.")
        return

    ceilings = measure_ceilings(device, engine.model.dtype)._asdict()
    result = profiling.Profile(environment=environment, job=job, backend=engine.backend.name, **ceilings)
    for notice in engine.generate(warm_up).notices:
        if notice not in job.notices:
            print(notice)
    result.blocks = profiling.time_blocks(engine, request)
    _print_blocks(result)
    _save(result, output)  # before the tracer, which some drivers and containers do not allow
    result.kernels = profiling.time_kernels(engine, request, output / "job.trace.json.gz")
    _print_kernels(result)
    _save(result, output)
    profiling.trace_blocks(engine, request, output / "blocks.trace.json.gz")
    if find_spec("matplotlib"):
        from sdfast.bench.roofline import draw_roofline

        write_atomically(output / "roofline.png", draw_roofline(result))
    else:
        print("The roofline plot needs matplotlib: pip install 'sdfast[plots]'")
    print(f"Saved in {typer.format_filename(output)}")


def _save(result: "Profile", folder: Path) -> None:
    write_atomically(folder / "profile.json", result.model_dump_json(indent=1).encode())


def _print_blocks(result: "Profile") -> None:
    def row(name: str, blocks: "list[BlockTime]") -> list[str]:
        time, flops = sum(block.microseconds for block in blocks), sum(block.flops for block in blocks)
        moved = sum(block.bytes_moved for block in blocks)
        floor = sum(result.ceilings.floor_us(block.flops, block.bytes_moved) for block in blocks)
        rates = figure(flops / time, ".3g", 1e6), figure(moved / time, ".1f", 1e3)
        return [name, figure(time), *rates, figure(floor), figure(floor / time, ".0%")]

    print(
        f"Backend {result.backend}. Measured ceilings: {result.flops_per_second / 1e12:.3g} TFLOP/s "
        f"and {result.bytes_per_second / 1e9:.0f} GB/s.\n"
    )
    groups = defaultdict(list)
    for block in result.blocks:
        groups[f"{'decoder' if block.name.startswith('vae') else 'step'}: {block.kind}"].append(block)
    figures = ["µs", "TFLOP/s", "GB/s", "floor µs", "of ceiling"]
    if result.blocks:
        print_table(["block", *figures], [row(block.name, [block]) for block in result.blocks])
        print_table(["blocks by kind", *figures], [row(*group) for group in groups.items()])


def _print_kernels(result: "Profile") -> None:
    total = sum(kernel.microseconds for kernel in result.kernels)
    if not total:
        print("The tracer saw no kernels: this driver or container does not allow CUPTI.")
        return
    rows = [
        [k.name[:70], str(k.calls), figure(k.microseconds, ".2f", 1e3), figure(k.microseconds, ".1%", total)]
        for k in result.kernels[:SHOWN_KERNELS]
    ]
    print_table(["kernel, over the whole job", "calls", "ms", "share"], rows)
