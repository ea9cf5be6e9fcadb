"""The models and presets that the page may choose from, loaded when first wanted."""

import gc
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from PIL import Image

from sdfast.engine import Engine
from sdfast.errors import Cancelled, SdfastError
from sdfast.inputs.request import Request
from sdfast.web.worker import Task

_BUILT_IN = "mini"
_QUICK_SECONDS = 1.0


class ModelChoice(NamedTuple):
    model: str
    preset: str | None = None

    def __str__(self) -> str:
        return f"{self.model} ({self.preset})" if self.preset else self.model


class Loaded(NamedTuple):
    engine: Engine
    live: bool  # whether the picture should follow the pen unless the user says otherwise


@dataclass
class ModelCache:
    """Only the worker's thread opens models."""

    load: Callable[[ModelChoice], Engine]
    models: list[str]
    presets: list[str]
    first: ModelChoice  # what a page opens on
    fall_back: bool = False  # to the built-in model, if the first cannot be had
    room: int = 2  # models in memory at once
    banner: str | None = field(default=None, init=False)  # why the built-in model stands in
    _wanted: ModelChoice | None = field(default=None, init=False)  # what it stands in for
    _loaded: dict[ModelChoice, Loaded] = field(
        default_factory=dict, init=False
    )  # the least recently used first

    def choose(self, model: str | None, preset: str | None) -> ModelChoice | None:
        """Check a visitor's names, which are never taken for paths or hub ids. None is the first choice."""
        for kind, name, offered in (("model", model, self.models), ("preset", preset, self.presets)):
            if name and name not in offered:
                raise SdfastError(f"this server has no such {kind}: choose from {', '.join(offered)}")
        return ModelChoice(model or self.first.model, preset or None) if model or preset else None

    def open_first(self, task: Task) -> None:
        try:
            self.open(self.first, task)
        except SdfastError as error:
            if isinstance(error, Cancelled) or not self.fall_back:
                raise
            self._wanted, self.first = self.first, ModelChoice(_BUILT_IN)
            cause = str(error).partition(f"--model {_BUILT_IN}")[0].rstrip(". ")  # that advice is being taken
            self.banner = (
                f"{self._wanted} could not be loaded: {cause}. To get Stable Diffusion 1.5, put that right "
                f"and choose {self._wanted.model} under Model (3 GB from huggingface.co), "
                "or start sdfast with --model and your own copy."
            )
            self.open(self.first, task)

    def open(self, choice: ModelChoice | None, task: Task) -> Loaded:
        choice = choice or self.first
        self._loaded[choice] = (
            self._loaded.pop(choice) if choice in self._loaded else self._fetch(choice, task)
        )
        if self._wanted and choice.model == self._wanted.model:
            self.first, self._wanted, self.banner = choice, None, None
        return self._loaded[choice]

    def keep(self, count: int) -> None:
        """Unload all but the `count` models that were used last."""
        while len(self._loaded) > count:
            del self._loaded[next(iter(self._loaded))]
            gc.collect()
            torch.cuda.empty_cache()

    def _fetch(self, choice: ModelChoice, task: Task) -> Loaded:
        task.report(f"Loading {choice}")
        self.keep(self.room - 1)
        engine = self.load(choice)
        quick = _warm_up(engine, task)
        return Loaded(engine, live=quick or choice.model == _BUILT_IN)


def _warm_up(engine: Engine, task: Task) -> bool:
    """Pay for the first picture now, and find out whether the next takes under a second."""
    request = Request(scribble=Image.new("L", (512, 512), "white"), count=1)
    deadline = float("inf")

    def progress(done: int, total: int) -> None:
        # Not `report`, which can cancel: a loaded model is worth finishing.
        task.status = {"doing": "Warming up", "done": done, "total": total}
        if time.perf_counter() > deadline:
            raise Cancelled

    progress(0, 1)
    if engine.pipe.device.type != "cpu":  # a CPU compiles nothing, and may need minutes for a picture
        engine.generate(request, progress=progress)
    deadline = time.perf_counter() + _QUICK_SECONDS
    with suppress(Cancelled):
        engine.generate(request, progress=progress)
    return time.perf_counter() < deadline
