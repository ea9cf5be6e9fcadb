"""`sdfast tune`: replaces the planner's guesses for this card with measurements."""

import dataclasses
import sys
from typing import Annotated

import typer

from sdfast.bench.jobs import fresh_requests
from sdfast.cli.options import ModelFlags, RequestFlags, shared_flags
from sdfast.errors import SdfastError


def register(app: typer.Typer) -> None:
    app.command()(tune)


@shared_flags
def tune(
    *,
    plans: Annotated[int, typer.Option(min=1, metavar="N", help="The most to time for a shape.")] = 8,
    settings: RequestFlags,
    model: ModelFlags,
) -> None:
    """Time the kernels' tiles on this card, for the size and count that the flags give, and keep the best."""
    fresh_requests(1, settings, {})  # refuses bad flags before the slow imports

    from sdfast.backends import why_no_kernels
    from sdfast.models.devices.choice import choose_device, choose_dtype

    device = choose_device(model.device)
    obstacle = why_no_kernels(device, choose_dtype(model.dtype, device))
    if obstacle or model.backend in ("torch", "opencl"):
        raise SdfastError(f"only the CUDA kernels can be tuned: {obstacle or 'leave out --backend'}")

    from sdfast.backends.cuda import CudaBackend, tables
    from sdfast.bench import tune as tuning

    engine = dataclasses.replace(model, force_kernels=True).load()
    (request,), ops = fresh_requests(1, settings, engine.model.defaults), engine.backend
    assert isinstance(ops, CudaBackend)
    result = tuning.tune(engine, ops, request, plans, _show_progress)
    print(
        f"{result.shapes} shapes on {ops.device.name}: the kernels of one step and one decoding take "
        f"{result.after / 1e3:.2f} ms, and took {result.before / 1e3:.2f} ms."
    )
    print("Kept in", typer.format_filename(tables.tuned_table(ops.device.arch, ops.device.name)))


def _show_progress(shapes: int) -> None:
    if sys.stderr.isatty():
        print(f"shape {shapes}", end="\r", file=sys.stderr)
