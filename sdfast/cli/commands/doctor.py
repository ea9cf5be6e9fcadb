"""`sdfast doctor`: whether this machine and this model give the right picture, and on which kernels."""

from collections import Counter, defaultdict
from typing import TYPE_CHECKING

import typer

from sdfast.bench.jobs import fresh_requests
from sdfast.cli.options import ModelFlags, RequestFlags, shared_flags
from sdfast.errors import SdfastError
from sdfast.inputs.request import Request
from sdfast.resources import cache_folder

if TYPE_CHECKING:
    from sdfast.engine import Engine


def register(app: typer.Typer) -> None:
    app.command()(doctor)


@shared_flags
def doctor(*, settings: RequestFlags, model: ModelFlags) -> None:
    """Show the device and the kernels in use, and check one step against stock diffusers.

    With --precision fast it also shows how far that strays on this model's weights.
    """
    fresh_requests(1, settings, {})  # refuses bad flags before the slow imports

    from sdfast.bench.check import step_errors
    from sdfast.bench.compare import fallbacks, one_line
    from sdfast.bench.report import Environment
    from sdfast.models.devices.choice import choose_device

    environment = Environment.of(choose_device(model.device))
    _show("Device", environment.device)
    _show("Versions", ", ".join(f"{name} {version}" for name, version in environment.versions.items()))
    _show("Cache", typer.format_filename(cache_folder()))
    engine = model.load()
    dtype = str(engine.model.dtype).removeprefix("torch.")
    _show("Model", f"{engine.model.name} in {dtype}", *engine.model.notices)

    (request,) = fresh_requests(1, settings, engine.model.defaults)
    exact = request.replace(precision="exact")
    try:
        result = engine.generate(exact.replace(steps=1))
        errors = step_errors(engine, exact)
        fast = _fast_findings(engine, request) if request.precision == "fast" else []
    except Exception as error:  # a driver's or a compiler's fault is a finding here
        _show("Verdict", "FAILED: one step could not run.")
        raise SdfastError(one_line(error)) from None
    _show_kernels(engine)
    _show("Fallbacks", *(fallbacks(result, engine.model) or ["none"]))
    _show(
        "One step",
        f"relative error against float32: sdfast {errors.ours:.1e}, stock {errors.stock:.1e}, "
        f"limit {errors.limit:.1e}",
    )
    if fast:
        _show("Fast", *fast)
    if not errors.passed:
        _show("Verdict", "FAILED: sdfast strays from stock here. `--kernels off` runs stock diffusers.")
        raise typer.Exit(1)
    _show("Verdict", "OK: sdfast agrees with stock diffusers.")


def _fast_findings(engine: "Engine", request: Request) -> list[str]:
    from sdfast.backends.precision import granted
    from sdfast.bench.check import step_errors

    precision, remarks = granted("fast", engine.backend)
    if precision == "exact":
        return remarks
    return [f"one step's relative error against float32: {step_errors(engine, request).ours:.1e}", *remarks]


def _show_kernels(engine: "Engine") -> None:
    from sdfast.backends import why_no_kernels

    model, backend = engine.model, engine.backend
    if backend.name == "torch":
        reason = why_no_kernels(model.device, model.dtype) or "as asked"
        _show("Backend", f"torch: PyTorch serves every operation ({reason})")
    else:
        _show("Backend", backend.name)
    shapes: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for key, kernel in backend.routes().items():
        shapes[key.split()[0]][kernel] += 1
    lines = [
        f"{operation:13} " + ", ".join(f"{kernel}: {count}" for kernel, count in kernels.most_common())
        for operation, kernels in sorted(shapes.items())
    ]
    if lines:
        _show("Kernels", "the number of shapes that each one serves", *lines)


def _show(topic: str, *lines: str) -> None:
    print(f"{topic:10} " + ("\n" + " " * 11).join(lines), flush=True)
