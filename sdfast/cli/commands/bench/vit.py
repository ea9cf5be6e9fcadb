"""`sdfast bench vit`: which parts of a Vision Transformer pay to move to an OpenCL device."""

import math
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from sdfast.bench.placements import MODELS, Sizes
from sdfast.cli.tables import figure, print_table
from sdfast.errors import SdfastError
from sdfast.inputs.files.writing import check_writable, write_atomically

if TYPE_CHECKING:
    from sdfast.bench.vit import Placement

_ERROR_LIMIT = 1e-3  # float32 sums in another order stay far below it


def register(bench: typer.Typer) -> None:
    bench.command()(vit)


def _rate(unit: str, what: str) -> Any:
    def positive(value: float | None) -> float | None:
        if value is not None and not 0 < value < math.inf:
            raise typer.BadParameter(f"{value:g} is not a positive number")
        return value

    return typer.Option(metavar=unit, help=f"{what}. Default: measured.", callback=positive)


def vit(
    json: Annotated[Path | None, typer.Option("--json", metavar="FILE", help="Save the figures.")] = None,
    size: Annotated[Literal["base", "small"] | None, typer.Option(help="Only this model.")] = None,
    rounds: Annotated[int, typer.Option(min=0, metavar="N", help="Timed runs; 0 only predicts.")] = 5,
    host_compute: Annotated[float | None, _rate("GFLOP/S", "The CPU's float32 products")] = None,
    host_memory: Annotated[float | None, _rate("GB/S", "The CPU's memory")] = None,
    device_compute: Annotated[float | None, _rate("GFLOP/S", "The device's float32 products")] = None,
    device_memory: Annotated[float | None, _rate("GB/S", "The device's own memory")] = None,
    link_read: Annotated[float | None, _rate("GB/S", "From the device to the host")] = None,
    link_write: Annotated[float | None, _rate("GB/S", "From the host to the device")] = None,
) -> None:
    """Time a ViT on the CPU, on an OpenCL device and split between them, beside the roofline's prediction."""
    flags = {
        "host_compute": host_compute,
        "host_memory": host_memory,
        "device_compute": device_compute,
        "device_memory": device_memory,
        "link_read": link_read,
        "link_write": link_write,
    }
    given = {name: rate for name, rate in flags.items() if rate is not None}
    if json:
        check_writable(json)

    import torch

    from sdfast.backends.opencl import opencl_backend
    from sdfast.bench.report import Environment
    from sdfast.bench.vit import ViTReport, complete_rates, placements

    needs_device = rounds or any(not name.startswith("host") for name in flags.keys() - given.keys())
    report = ViTReport(
        environment=Environment.of(torch.device("cpu")),
        opencl_device=opencl_backend().device.name if needs_device else None,
        rates=complete_rates(given),
        given_rates=list(given),
    )
    print(f"Host: {report.environment.device}. OpenCL device: {report.opencl_device or 'none used'}.\n")
    rates = [
        [name.replace("_", " "), "given" if name in given else "measured", f"{rate:,.1f} {_unit(name)}"]
        for name, rate in report.rates
    ]
    print_table(["rate", "source", "value"], rates, 2)
    for name in [size] if size else MODELS:
        rows = list(placements(name, report.rates, rounds))
        report.placements += rows
        _print_model(name, MODELS[name], rows)
    if json:
        write_atomically(json, report.model_dump_json(indent=1).encode())
    for row in report.placements:
        if row.error is not None and not row.error <= _ERROR_LIMIT:
            raise SdfastError(
                f"{row.model}, placed as {row.placement}, is off stock's output by {row.error:.1e}"
            )


def _unit(rate: str) -> str:
    return "GFLOP/s" if rate.endswith("compute") else "GB/s"


def _print_model(name: str, sizes: Sizes, placements: "list[Placement]") -> None:
    print(
        f"{name}: one {sizes.image}x{sizes.image} image, {sizes.patch}x{sizes.patch} patches, "
        f"{sizes.blocks} blocks, width {sizes.width}, {sizes.heads} heads\n"
        "Random float32 weights; milliseconds\n"
    )
    rows = [
        [row.placement, kind, *(figure(ms, ".3f") for ms in (*stages.values(), sum(stages.values()))), error]
        for row in placements
        for kind, stages, error in (
            ("measured", row.measured_ms, figure(row.error, ".0e")),
            ("predicted", row.predicted_ms, ""),
        )
        if stages
    ]
    print_table(["placement", "", *placements[0].predicted_ms, "total", "error"], rows, 2)
