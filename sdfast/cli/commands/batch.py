"""`sdfast batch`: many scribbles to a folder of pictures."""

import dataclasses
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from sdfast.cli.options import KernelsFlag, MetadataFlag, ModelFlags, RequestFlags, shared_flags
from sdfast.inputs.parameters.saving import Format
from sdfast.terminal import printable

if TYPE_CHECKING:
    from sdfast.engine import Engine


def register(app: typer.Typer) -> None:
    app.command()(batch)


@shared_flags
def batch(
    *,
    jobs: Annotated[
        Path, typer.Argument(metavar="JOBS", help="A folder of sketches, a CSV file or a JSON Lines file.")
    ],
    output: Annotated[
        Path,
        typer.Option(
            "--output", "-o", metavar="DIR", help="For the pictures, manifest.jsonl and index.html."
        ),
    ],
    batch_size: Annotated[
        int | None,
        typer.Option(min=1, max=64, metavar="N", help="Pictures made at once. Default: up to 8, by memory."),
    ] = None,
    format: Annotated[Format, typer.Option(case_sensitive=False, help="Of the pictures' files.")] = "png",
    metadata: MetadataFlag = True,
    settings: RequestFlags,
    kernels: KernelsFlag = "on",
    model: ModelFlags,
) -> None:
    """Turn a folder or a table of scribbles into pictures.

    A table's columns are scribble and the settings below, whose flags fill in what a row leaves out. Run
    again, it makes only the pictures that are missing or changed.
    """
    from sdfast.batch.interrupts import second_interrupt_kills
    from sdfast.batch.run import run_batch
    from sdfast.batch.shard import Shard

    shard = Shard.from_environment()

    def load() -> "Engine":
        return dataclasses.replace(model, device=shard.claim_device(model.device)).load()

    with second_interrupt_kills():
        tally = run_batch(jobs, output, settings, load, shard, kernels == "on", batch_size, format, metadata)
    if shard.rank == 0:
        print(printable(typer.format_filename(output / "index.html")), flush=True)
    shard.wait_for_all()
    if tally.failed:
        raise typer.Exit(1)
