"""Times the kernels' plans on the standard jobs' shapes, and writes this card's tables in configs/.

`python -m tools.tune`. Each job has a process, as recording graphs takes longer than timing them.
"""

import copy
import json
import multiprocessing
from contextlib import AbstractContextManager
from pathlib import Path
from threading import Barrier
from typing import Annotated, Any, NamedTuple

import torch
import typer

from sdfast.backends.cuda import CudaBackend
from sdfast.backends.cuda.call import Call
from sdfast.backends.cuda.choices import Choice, read_table, shipped_table, time_plans
from sdfast.bench.jobs import JOBS, fresh_requests
from sdfast.bench.work import counting
from sdfast.engine import Engine

TASKS = [f"cuda:{job}" for job in JOBS] + ["cuda-sm80:headline"]


class Sweep(NamedTuple):
    """All times of one shape, in microseconds."""

    table: str
    task: str
    key: str
    calls: int  # in a picture of one step
    ours: list[tuple[float, list[int]]]  # the fastest plan first
    vendor: float


def sweep(task: str, most_plans: int, compiled: Barrier, turn: AbstractContextManager[Any]) -> list[Sweep]:
    try:
        name, job = task.split(":")
        engine = Engine.load("sd15-random", backend=name, force=True, preset=JOBS[job].preset)
        assert isinstance(engine.backend, CudaBackend)
        card, shapes = engine.backend.card, _shapes(engine, job)
        card.load(call.variant(card, plan) for call, _ in shapes for plan in call.plans(card)[:most_plans])
    finally:
        compiled.wait()  # loading kernels would disturb the others' times
    sweeps = []
    for call, count in shapes:
        if plans := call.plans(card)[:most_plans]:
            *ours, vendor = time_plans(card, call, plans, turn)
            ranked = sorted(zip(ours, map(list, plans), strict=True))
            sweeps.append(Sweep(str(shipped_table(card)), task, call.table_key, count, ranked, vendor))
    return sweeps


def _shapes(engine: Engine, job: str) -> list[tuple[Call, int]]:
    shapes: dict[str, tuple[Call, int]] = {}

    def keep(call: Call) -> None:
        first, count = shapes.get(call.table_key, (call, 0))
        shapes[call.table_key] = first, count + 1
        if call.paired:  # an accelerated pipeline runs the two networks in turn
            alone = copy.copy(call)
            alone.paired = False
            shapes.setdefault(alone.table_key, (alone, 0))

    (request,) = fresh_requests(1, JOBS[job].settings | {"steps": 1}, engine.model.defaults)
    with counting(engine.backend, keep):
        engine.generate(request)
    return list(shapes.values())


def save(sweeps: list[Sweep]) -> None:
    for path in {each.table for each in sweeps}:
        table = read_table(Path(path))
        for each in sweeps:
            if each.table == path:
                table[each.key] = Choice(each.key, each.ours[0][1], each.ours[0][0], each.vendor)
        Path(path).parent.mkdir(exist_ok=True)
        Path(path).write_text("".join(json.dumps(table[key]) + "\n" for key in sorted(table)))


def tune(
    tasks: Annotated[list[str], typer.Argument(help="Each is BACKEND:JOB and takes up to 12 GB.")] = TASKS,
    plans: Annotated[int, typer.Option(help="How many to time for a shape, in the rule's order.")] = 12,
    log: Annotated[Path | None, typer.Option(help="Save every plan's time here, as JSON.")] = None,
) -> None:
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, context.Pool(len(tasks)) as pool:
        shared = manager.Barrier(len(tasks)), manager.Lock()
        parts = pool.starmap(sweep, [(task, plans, *shared) for task in tasks], chunksize=1)
    sweeps = [each for part in parts for each in part]
    save(sweeps)
    if log:
        log.write_text(json.dumps([each._asdict() for each in sweeps]))
    print(f"{len(sweeps)} shapes on {torch.cuda.get_device_name()}")


if __name__ == "__main__":
    typer.run(tune)
