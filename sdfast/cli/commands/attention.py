"""`sdfast attention`: one multi-head attention block, from files to a file."""

from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from sdfast.cli.tables import figure, print_table
from sdfast.errors import SdfastError
from sdfast.inputs.files.writing import check_writable

if TYPE_CHECKING:
    import torch


def register(app: typer.Typer) -> None:
    app.command()(attention)


def _argument(name: str, help: str, **limits: Any) -> Any:
    return typer.Argument(metavar=name, help=help, show_default=False, **limits)


def attention(
    input: Annotated[Path, _argument("INPUT", "SEQ_LEN x DIM.")],
    query: Annotated[Path, _argument("QUERY", "(HEADS * DIM_HEAD) x DIM, as nn.Linear stores it.")],
    key: Annotated[Path, _argument("KEY", "Like QUERY; with --context, as wide as the context.")],
    value: Annotated[Path, _argument("VALUE", "Like KEY.")],
    out_weight: Annotated[Path, _argument("OUT_W", "DIM x (HEADS * DIM_HEAD).")],
    out_bias: Annotated[Path, _argument("OUT_B", "DIM.")],
    output: Annotated[Path, _argument("OUTPUT", "Written as SEQ_LEN x DIM: .npy, or else raw float32.")],
    dim: Annotated[int, _argument("DIM", "The width of a token.", min=1)],
    heads: Annotated[int, _argument("HEADS", "The number of heads.", min=1)],
    dim_head: Annotated[int, _argument("DIM_HEAD", "The width of a head.", min=1)],
    tokens: Annotated[int, _argument("SEQ_LEN", "The number of tokens.", min=1)],
    kernel: Annotated[
        str | None,
        _argument("[KERNEL]", "A backend; 0 for torch; 1 for sdfast's kernels, CUDA or else OpenCL."),
    ] = None,
    context: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Cross-attention: keys and values come from these tokens."),
    ] = None,
    dtype: Annotated[
        Literal["fp32", "fp16", "bf16"] | None, typer.Option(help="Default: fp16 on CUDA, otherwise fp32.")
    ] = None,
    rounds: Annotated[int, typer.Option(min=1, metavar="N", help="Timed runs of each side.")] = 20,
) -> None:
    """Run one attention block on .npy or raw float32 files, and compare it with PyTorch's."""
    from sdfast.inputs.files.arrays import read_array, write_array

    check_writable(output)
    inner = heads * dim_head
    arrays = {"x": read_array(input, "INPUT", tokens, dim), "query": read_array(query, "QUERY", inner, dim)}
    arrays["key"] = read_array(key, "KEY", inner, -1 if context else dim)
    arrays["value"] = read_array(value, "VALUE", *arrays["key"].shape)
    arrays["out_weight"] = read_array(out_weight, "OUT_W", dim, inner)
    arrays["out_bias"] = read_array(out_bias, "OUT_B", dim)
    if context:
        arrays["context"] = read_array(context, "--context", -1, arrays["key"].shape[1])

    import torch

    from sdfast.backends import create_backend
    from sdfast.bench.attention import Block, compare
    from sdfast.bench.report import Environment

    name, device, precision = _place(kernel, dtype)
    backend = create_backend(name, device, precision, force=name is not None)
    tensors: dict[str, Any] = {"context": None} | {role: torch.from_numpy(x) for role, x in arrays.items()}
    outcomes = compare(Block(**tensors), heads, backend, device, precision, rounds)
    ours, eager = outcomes[:2]
    shown = str(precision).removeprefix("torch.")
    if not ours.output.isfinite().all():
        raise SdfastError(
            f"the result overflows {shown}" + ": try --dtype fp32" * (precision == torch.float16)
        )
    write_array(output, ours.output.numpy())

    print(f"Wrote {typer.format_filename(output)}: {tokens} x {dim}, computed in {shown}.")
    print(f"PyTorch runs on {Environment.of(device).device}.")
    for served_by, count in Counter(backend.routes().values()).items():
        print(f"Shapes served by {served_by}: {count}")
    print()
    rows = [
        [
            side.side,
            figure(side.median_us),
            figure(eager.median_us, ".2f", side.median_us),
            figure(side.relative_error, ".1e"),
            figure(side.largest_error, ".1e"),
        ]
        for side in outcomes
    ]
    print_table(["side", "µs", "times\neager", "relative\nerror", "largest\nerror"], rows)


def _place(kernel: str | None, dtype: str | None) -> "tuple[str | None, torch.device, torch.dtype]":
    """The backend's name, and where and how PyTorch holds the tensors."""
    import torch

    from sdfast.backends import why_no_kernels

    asked = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16, None: None}[dtype]
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    ours = "opencl" if why_no_kernels(device, asked or torch.float16) else "cuda"
    name = kernel and {"0": "torch", "1": ours}.get(kernel, kernel.lower())
    if name == "opencl":
        device = torch.device("cpu")
    return name, device, asked or (torch.float16 if device.type == "cuda" else torch.float32)
