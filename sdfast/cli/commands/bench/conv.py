"""`sdfast bench conv`: direct convolution, im2col and the vendor's, on each backend."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from sdfast.cli.tables import figure, print_table
from sdfast.errors import SdfastError
from sdfast.inputs.files.writing import check_writable, write_atomically

if TYPE_CHECKING:
    from sdfast.bench.conv import Row, Table

_METHODS = ("direct", "im2col", "vendor")


def register(bench: typer.Typer) -> None:
    bench.command()(conv)


def conv(
    json: Annotated[
        Path | None, typer.Option("--json", metavar="FILE", help="Save the figures, after every shape.")
    ] = None,
    backend: Annotated[
        str | None, typer.Option(metavar="NAME", help="Only this one. Default: each that is present.")
    ] = None,
    dtype: Annotated[
        Literal["fp32", "fp16", "bf16", "mixed"] | None,
        typer.Option(help="mixed is fp16 weights with fp32 input. Default: fp16 for CUDA, otherwise fp32."),
    ] = None,
    match: Annotated[
        str, typer.Option(metavar="TEXT", help="Only the shapes whose group or name has this text.")
    ] = "",
    rounds: Annotated[int, typer.Option(min=1, metavar="N", help="Timed runs of each method.")] = 15,
) -> None:
    """Time direct convolution against im2col + GEMM and the vendor's convolution."""
    if json:
        check_writable(json)

    from sdfast.bench.conv import SHAPES, ConvReport, measure, open_table, vendor_device
    from sdfast.bench.report import Environment

    shapes = [(group, s) for group in SHAPES for s in SHAPES[group] if match.lower() in f"{group} {s.name}"]
    if not shapes:
        raise SdfastError(f"no shape's group or name has {match!r}")
    report = ConvReport(environment=Environment.of(vendor_device()))
    for name in [backend] if backend else ["cuda", "opencl", "torch"]:
        try:
            ops, table = open_table(name, dtype)
        except SdfastError as obstacle:
            if backend:
                raise
            report.absent[name] = str(obstacle)
            print(f"{name} is left out: {obstacle}\n")
            continue
        report.tables.append(table)
        print(f"{table.backend} in {table.precision} on {table.device}")
        print(f"The vendor's convolution is PyTorch's, on {table.vendor_device}.\n", flush=True)
        for group, shape in shapes:
            table.rows.append(measure(ops, table.precision, group, shape, rounds))
            if json:
                write_atomically(json, report.model_dump_json(indent=1).encode())
        _print_table(table)
    if not report.tables:
        raise SdfastError(f"no backend here runs in {dtype}")
    for table in report.tables:
        for row in table.rows:
            if not row.error <= row.error_limit:
                raise SdfastError(
                    f"{table.backend} is off the vendor's result by {row.error:.1e} on {row.shape}"
                )


def _print_table(table: "Table") -> None:
    headings = [f"{method}\n{unit}" for unit in ("GFLOP/s", "scratch MB") for method in _METHODS]
    print_table(["group", "W,H,C,N * KW,KH,C,OC", *headings, "direct /\nim2col"], map(_cells, table.rows), 2)
    for group, ratio in table.direct_over_im2col.items():
        print(f"{group}: direct is {ratio:.2f} times as fast as im2col (geometric mean)")
    print(flush=True)


def _cells(row: "Row") -> list[str]:
    direct, im2col, _ = timings = [row.methods.get(method) for method in _METHODS]
    rates = [figure(row.flops / timing.us if timing else None, ",.1f", 1e3) for timing in timings]
    scratch = [figure(timing.scratch_bytes if timing else None, ".1f", 1e6) for timing in timings]
    return [
        row.group,
        row.shape,
        *rates,
        *scratch,
        figure(im2col.us / direct.us if direct and im2col else None, ".2f"),
    ]
