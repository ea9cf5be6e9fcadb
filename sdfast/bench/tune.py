"""Times the standard kernels' plans on the shapes of a request, and keeps the fastest for this card."""

from collections.abc import Callable
from typing import NamedTuple

from sdfast.backends.cuda import CudaBackend, tables
from sdfast.backends.cuda.autotune import time_plans
from sdfast.backends.cuda.call import Call
from sdfast.backends.cuda.planner import candidates
from sdfast.engine import Engine
from sdfast.inputs.files.writing import write_atomically
from sdfast.inputs.request import Request


class Tuning(NamedTuple):
    shapes: int
    before: float  # microseconds of kernels in a picture of one step
    after: float


def tune(
    engine: Engine, ops: CudaBackend, request: Request, most_plans: int, progress: Callable[[int], None]
) -> Tuning:
    """Engines that are made afterwards use the result."""
    arch, path = ops.device.arch, tables.tuned_table(ops.device.arch, ops.device.name)
    path.parent.mkdir(parents=True, exist_ok=True)
    table, times, totals = tables.read_table(path), {}, [0.0, 0.0]

    def measure(call: Call) -> None:
        """At once, since keeping every call's tensors for later would fill a small card."""
        if call.key not in times and (chosen := ops.planner.plan(call)) is not None:
            plans = list(dict.fromkeys([chosen, *candidates(call, arch, ops.planner.kernels)[:most_plans]]))
            *ours, vendor = time_plans(ops.device, call, plans)
            table[call.key] = tables.Timing(call.key, list(plans[ours.index(min(ours))]), min(ours), vendor)
            times[call.key] = ours[0], min(*ours, vendor)
            progress(len(times))
        totals[:] = map(sum, zip(totals, times.get(call.key, (0, 0)), strict=True))

    ops.settle()
    with ops.observed(measure):
        engine.generate(request.replace(steps=1))
    write_atomically(path, tables.format_table(table).encode())
    return Tuning(len(times), *totals)
