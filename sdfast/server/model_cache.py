"""The models that are in memory."""

import gc
import threading
from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, TypeVar

import psutil
import torch

from sdfast.backends.streams import WHOLE_DEVICE
from sdfast.engine import Engine
from sdfast.errors import OutOfMemory, SdfastError
from sdfast.server.menu import Menu
from sdfast.server.orders import Order

BUILT_IN = "mini"
_ALWAYS_KEPT = 2  # more stay only while memory is plentiful

Outcome = TypeVar("Outcome")


class ModelChoice(NamedTuple):
    model: str
    preset: str | None = None
    controlnet: str | None = None  # these two by their names in the model folder, in place of the model's own
    vae: str | None = None

    def __str__(self) -> str:
        rest = ", ".join(filter(None, self[1:]))
        return f"{self.model} ({rest})" if rest else self.model


class Loaded(NamedTuple):
    choice: ModelChoice
    engine: Engine
    live: bool  # whether the picture should follow the pen unless the user says otherwise


@dataclass
class ModelCache:
    """Adding and dropping models touch the device: they need the worker's thread, or the worker paused."""

    load: Callable[[ModelChoice], Engine]
    menu: Menu
    first: ModelChoice  # for an order that names none, and what a page opens on
    fall_back: bool = False  # to the built-in model, if the first cannot be had
    room: int = 4  # the most models in memory
    shares: bool = True  # whether a model's presets share its networks, and so count as one model
    banner: str | None = field(default=None, init=False)  # why the built-in model stands in
    _wanted: ModelChoice | None = field(default=None, init=False)  # what it stands in for
    # The models in order of last use, each with its presets.
    _loaded: dict[Hashable, dict[ModelChoice, Loaded]] = field(default_factory=dict, init=False)
    _lock: threading.Lock = field(default_factory=threading.Lock, init=False)

    @property
    def count(self) -> int:
        return len(self._loaded)

    def choose(self, order: Order) -> ModelChoice | None:
        """A visitor's choice, if the menu has it. None is the first choice, or what will stand in for it."""
        self.menu.check(order)
        if not (order.model or order.controlnet or order.vae) and order.preset is None:
            return None
        model = order.model or self.first.model
        preset = self.first.preset if order.preset is None and model == self.first.model else order.preset
        return ModelChoice(model, preset or None, order.controlnet or None, order.vae or None)

    def stand_in(self, error: SdfastError) -> None:
        """Open on the built-in model, since the first choice failed."""
        cause = str(error).partition(f"--model {BUILT_IN}")[0].rstrip(". ")  # that advice is being taken
        self.banner = (
            f"{cause}. To get Stable Diffusion 1.5, put that right "
            f"and choose {self.first.model} under Model (3 GB from huggingface.co), "
            "or start sdfast with --model and your own copy."
        )
        self._wanted, self.first = self.first, ModelChoice(BUILT_IN)

    def get(self, choice: ModelChoice) -> Loaded | None:
        with self._lock:
            return self._use(choice).get(choice) if self.key(choice) in self._loaded else None

    def key(self, choice: ModelChoice) -> Hashable:
        """Choices with the same key share their networks."""
        return choice._replace(preset=None) if self.shares else choice

    def lender(self, choice: ModelChoice) -> Engine | None:
        """An engine that has the networks of this choice."""
        with self._lock:
            return next((loaded.engine for loaded in self._loaded.get(self.key(choice), {}).values()), None)

    def add(self, loaded: Loaded) -> None:
        with self._lock:
            self._use(loaded.choice)[loaded.choice] = loaded
        if self._wanted and loaded.choice.model == self._wanted.model:
            self.first, self._wanted, self.banner = loaded.choice, None, None
        while self.count > self.room or (self.count > _ALWAYS_KEPT and self._short_of_memory(loaded)):
            self.drop_oldest(sparing=loaded.choice)

    def keep_only(self, choice: ModelChoice) -> None:
        while self._others(choice):
            self.drop_oldest(sparing=choice)

    def holds_others(self, choice: ModelChoice) -> bool:
        return bool(self._others(choice))

    def within_memory(self, choice: ModelChoice, work: Callable[[], Outcome]) -> Outcome:
        """If memory runs out, the other models give theirs up, and the work is tried once more."""
        try:
            return work()
        except OutOfMemory:  # which holds tensors until this block ends
            if not self.holds_others(choice):
                raise
        self.keep_only(choice)
        return work()

    def drop_oldest(self, sparing: ModelChoice | None = None) -> None:
        with WHOLE_DEVICE:
            for oldest in self._others(sparing)[:1]:
                with self._lock:
                    del self._loaded[oldest]
            gc.collect()
            torch.cuda.empty_cache()

    def _use(self, choice: ModelChoice) -> dict[ModelChoice, Loaded]:
        key = self.key(choice)
        return self._loaded.setdefault(key, self._loaded.pop(key, {}))

    def _others(self, choice: ModelChoice | None) -> list[Hashable]:
        with self._lock:
            return [key for key in self._loaded if not choice or key != self.key(choice)]

    def _short_of_memory(self, newest: Loaded) -> bool:
        """Whether the largest model could not be loaded twice more: once for the next load, once for work."""
        with self._lock:
            engines = [loaded.engine for presets in self._loaded.values() for loaded in presets.values()]
        largest = max(engine.model.weight_bytes for engine in engines)
        return _free_bytes(newest.engine.model.device) < 2 * largest


def _free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        with WHOLE_DEVICE:
            torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(device)[0]
    free = psutil.virtual_memory().available
    with suppress(OSError, ValueError):  # a container's limit, which psutil does not see
        limit = int(Path("/sys/fs/cgroup/memory.max").read_text())
        free = min(free, limit - psutil.Process().memory_info().rss)
    return free
