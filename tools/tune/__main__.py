"""`python -m tools.tune sweep LOG` on a GPU, and then `python -m tools.tune select LOG` anywhere."""

from pathlib import Path
from types import SimpleNamespace
from typing import Annotated

import torch
import typer

from sdfast.backends.cuda import tables
from sdfast.backends.cuda.arch import Arch
from tools.tune import selection
from tools.tune import sweep as sweeping
from tools.tune.census import census
from tools.tune.pictures import FAST, MEASURED, OTHERS

OTHERS_WEIGHT = 3 / len(OTHERS)
# The share of all the pictures' time that a kernel must save to be worth compiling. Desktops have few cores.
SMALLEST_GAINS = {"wgmma": 1e-4, "mma.sync": 3e-4, "turing": 1e-3}
HOPPER = SimpleNamespace(
    name="H100",
    major=9,
    minor=0,
    multi_processor_count=132,
    shared_memory_per_multiprocessor=228 << 10,
    max_threads_per_multi_processor=2048,
)
SWEPT = {name: picture for name, (picture, _) in MEASURED.items()} | FAST

app = typer.Typer(add_completion=False)
Backend = Annotated[str, typer.Option(help="Or cuda-sm80 or cuda-sm75, held to an RTX card's limits.")]


@app.command()
def sweep(
    log: Path,
    pictures: Annotated[list[str], typer.Argument()] = list(SWEPT),  # noqa: B006
    plans: Annotated[int, typer.Option(help="How many to time for a shape, in the rule's order.")] = 12,
    backend: Backend = "cuda",
) -> None:
    """Adds the times of many plans for each shape to LOG."""
    arch = Arch.of(torch.cuda.get_device_properties(0), backend)
    calls = {key: call for name in pictures for key, (call, _) in census(SWEPT[name]).items()}
    sweeping.sweep([(call, sweeping.likeliest(call, arch, plans)) for call in calls.values()], backend, log)


@app.command()
def select(log: Path, backend: Backend = "cuda") -> None:
    """Writes a path's standard kernels, and Hopper's table, from a LOG made on an H100 or H200."""
    arch, sweeps = Arch.of(HOPPER, backend), sweeping.read_log(log)
    shapes = selection.shapes([*MEASURED.values(), *((each, OTHERS_WEIGHT) for each in OTHERS)], arch, sweeps)
    kernels = selection.choose_kernels(shapes, SMALLEST_GAINS[arch.path])
    if arch.path == "mma.sync":
        kernels += selection.winograd_kernels(shapes, arch)
    tables.kernel_list(arch).write_text(tables.format_kernels(kernels))
    if arch.wgmma:
        calls = [call for picture in SWEPT.values() for call, _ in census(picture).values()]
        table = selection.make_table(calls, arch, sweeps, kernels)
        tables.shipped_table(arch).write_text(tables.format_table(table))
    print(f"{len(kernels)} kernels for {len(shapes)} shapes")


if __name__ == "__main__":
    app()
