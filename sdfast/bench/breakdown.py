"""Whether to believe a speed-up, and where it comes from: for Compare, and `bench breakdown`."""

import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from pydantic import BaseModel, Field

from sdfast.bench.compare import compare_engine, distance, one_line
from sdfast.bench.intervals import SpeedUp
from sdfast.bench.kinds import KINDS, time_kinds
from sdfast.bench.report import FAST, KERNELS, STOCK, Comparison, Report
from sdfast.bench.techniques import WithGraphs, WithKernels
from sdfast.engine import Engine, Result
from sdfast.errors import Cancelled, SdfastError
from sdfast.inputs.request import Request
from sdfast.models.residence import weight_bytes

Status = Callable[[str, int, int], None]  # what is going on, and how far that is. It may raise `Cancelled`

_GRAPHS, _NETWORKS = "graphs", "networks"
_TECHNIQUES = {  # each has the ones before it
    STOCK: ("Stock", "Python asks PyTorch for every operation, one after another, at every step."),
    _GRAPHS: (
        "With CUDA graphs",
        "The same operations are recorded once and replayed, so the GPU no longer waits for Python.",
    ),
    _NETWORKS: (
        "With our kernels",
        "A kernel is one program on the GPU. Ours each do several operations while the numbers are still on "
        "the chip, which saves trips to memory.",
    ),
    KERNELS: (
        "With our loop",
        "What is the same at every step, such as reading the scribble, is computed once. On a GPU the "
        "ControlNet also runs beside the UNet.",
    ),
}
_WITHOUT_KERNELS = (
    "With our layers",
    "No custom kernel runs here: these are PyTorch's operations, with some layers joined and less Python.",
)
_KINDS = {
    "attention": "Every place in the picture looks at every other, and at the prompt's words.",
    "convolution": "A small filter slides over the picture, and mixes each place with its neighbours.",
    "linear": "A matrix multiplication, which mixes the channels of each place.",
    "norm": "Rescales the numbers: little arithmetic, but a whole pass over memory. Ours count a layer norm "
    "with the linear layer after it.",
    "other": "Additions, activations and copies. Stock makes a pass over memory for each, and ours count "
    "most with the operation before.",
}


class TechniqueTime(BaseModel):
    """The denoising stage of the job. One that was not measured says why in place of its figures."""

    name: str
    sentence: str
    milliseconds: float | None = None  # the rounds' median
    speed_up: SpeedUp | None = None  # over stock
    psnr_db: float | None = None  # against stock's picture, and None if identical
    why_not: str | None = None


class KindTime(BaseModel):
    """Of one step of one image."""

    name: str
    sentence: str
    stock_ms: float
    ours_ms: float


class Breakdown(Report):
    """A report of one comparison, whose rounds the sides took in turn."""

    speed_ups: dict[str, SpeedUp] = Field(default={})  # by side, for the whole picture
    techniques: list[TechniqueTime] = Field(default=[])
    kinds: list[KindTime] = Field(default=[])
    remarks: list[str] = Field(default=[])


class _Round(NamedTuple):
    milliseconds: float
    result: Result


def break_down(engine: Engine, request: Request, rounds: int = 5, status: Status | None = None) -> Breakdown:
    """On an engine that is in service, and that nothing else uses meanwhile."""
    report = status or (lambda doing, done, total: None)
    request = request.with_defaults(engine.model.defaults)
    # For each side's warm-up, memory and picture. Its times are replaced by those of the turns.
    first = compare_engine(engine, request, 1, lambda side, *extent: report(f"Warming up {side}", *extent))
    comparison, breakdown = first.comparisons[0], Breakdown(**dict(first))
    for side in comparison.measurements:
        if side.error:
            raise SdfastError(f"the {side.side} side failed: {side.error}")

    turns = _Turns(engine, request, report)
    if _has_room(engine):
        turns.add_techniques()
    else:
        breakdown.remarks.append("The GPU has no room for both pipelines at once, which a breakdown needs.")
    turns.take(rounds)
    breakdown.speed_ups = _fill_in(comparison, turns.rounds)
    if breakdown.remarks or not turns.has_steps:
        return breakdown

    breakdown.techniques = [turns.technique(name) for name in _TECHNIQUES]
    job, times = engine.prepare(request.replace(precision="exact")), list[dict[str, float]]()
    try:
        for kernels in (False, True):
            report("Timing each kind of block", len(times), 2)
            times.append(time_kinds(engine, job, kernels))
    except RuntimeError as error:  # such as an operation that a graph cannot hold
        breakdown.remarks.append(f"The kinds of block could not be timed: {one_line(error)}")
        return breakdown
    breakdown.kinds = [
        KindTime(name=kind, sentence=_KINDS[kind], stock_ms=times[0][kind], ours_ms=times[1][kind])
        for kind in KINDS
    ]
    return breakdown


def _has_room(engine: Engine) -> bool:
    """After both sides have run: whether stock's weights are still there, with room for more graphs."""
    device, unet = engine.model.device, engine.model.pipe.unet
    if device.type != "cuda":
        return True
    torch.cuda.empty_cache()
    return unet in engine.card.residence.present and torch.cuda.mem_get_info(device)[0] > weight_bytes(unet)


def _fill_in(comparison: Comparison, rounds: dict[str, list[_Round]]) -> dict[str, SpeedUp]:
    for side in comparison.measurements:
        own = rounds[side.side]
        side.rounds_ms = [each.milliseconds for each in own]
        side.stages_ms = {stage: statistics.median(_stage(own, stage)) for stage in side.stages_ms}
    stock, *others = comparison.measurements
    return {side.side: SpeedUp.of(stock.rounds_ms, side.rounds_ms) for side in others}


def _stage(rounds: list[_Round], stage: str = "denoise") -> list[float]:
    return [each.result.timings[stage] for each in rounds]


class _Turns:
    """Every side makes one picture in each round, so that a machine's busy moments fall on all alike."""

    def __init__(self, engine: Engine, request: Request, report: Status) -> None:
        self._engine, self._request, self._report = engine, request, report
        self._sides: dict[str, Callable[..., Result]] = {STOCK: partial(engine.generate, kernels=False)}
        self._sides |= dict.fromkeys([KERNELS, *[FAST] * (request.precision == "fast")], engine.generate)
        self._caches = [engine.card.graphs]
        self._why_not: dict[str, str] = {}
        self.rounds: dict[str, list[_Round]] = defaultdict(list)

    @property
    def has_steps(self) -> bool:
        return all(_stage(self.rounds[STOCK]))

    def add_techniques(self) -> None:
        for done, (name, kind) in enumerate({_GRAPHS: WithGraphs, _NETWORKS: WithKernels}.items()):
            try:
                technique = kind(self._engine)
                self._sides[name] = technique.generate
                self._time(name, partial(self._report, "Warming up the techniques", done, 2))
                self._caches.append(technique.graphs)
            except Cancelled:
                raise
            except (SdfastError, RuntimeError) as error:
                self._sides.pop(name, None)
                self._why_not[name] = str(error) if isinstance(error, SdfastError) else one_line(error)

    def take(self, rounds: int) -> None:
        for done in range(rounds):
            for name in list(self._sides)[:: -1 if done % 2 else 1]:  # so that none is always the first
                self.rounds[name].append(self._time(name, partial(self._report, "Timing", done, rounds)))

    def technique(self, name: str) -> TechniqueTime:
        lacks_kernels = name == _NETWORKS and self._engine.backend.name == "torch"
        label, sentence = _WITHOUT_KERNELS if lacks_kernels else _TECHNIQUES[name]
        if name in self._why_not:
            return TechniqueTime(name=label, sentence=sentence, why_not=self._why_not[name])
        own, stock = self.rounds[name], self.rounds[STOCK]
        return TechniqueTime(
            name=label,
            sentence=sentence,
            milliseconds=statistics.median(_stage(own)),
            speed_up=None if name == STOCK else SpeedUp.of(_stage(stock), _stage(own)),
            psnr_db=distance(own[-1].result.images, stock[-1].result.images)[1],
        )

    def _time(self, name: str, report: Callable[[], None]) -> _Round:
        """A side may have made room for another, so packing and recording again are kept out of its time."""
        engine, device = self._engine, self._engine.model.device
        request = self._request.replace(precision="fast" if name == FAST else "exact")
        # A chance to cancel a slow picture. A GPU would have to wait for it.
        each_step = None if device.type == "cuda" else lambda done, total: report()
        for _ in range(2):
            report()
            with engine.stages(engine.prepare(request), kernels=name not in (STOCK, _GRAPHS)):
                recordings = [cache.recordings for cache in self._caches]
            if device.type == "cuda":
                torch.cuda.synchronize(device)
            start = time.perf_counter()
            result = self._sides[name](request, progress=each_step)
            milliseconds = 1e3 * (time.perf_counter() - start)
            if recordings == [cache.recordings for cache in self._caches]:
                break
        return _Round(milliseconds, result)
