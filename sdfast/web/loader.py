"""Loads models, each on a thread of its own, so that a download or a slow disk holds up nobody else."""

import threading
import time
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import wait
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import partial
from typing import Any, TypeVar
from weakref import WeakSet

import torch
from PIL import Image

from sdfast.engine import Engine
from sdfast.errors import Cancelled, SdfastError
from sdfast.inputs.request import Request
from sdfast.models.sources.waits import watched_by
from sdfast.web import limits
from sdfast.web.jobs import Job
from sdfast.web.messages import why_not_loaded
from sdfast.web.model_cache import BUILT_IN, Loaded, ModelCache, ModelChoice
from sdfast.web.worker import STOPPED, Preparation, Task, Worker

_GRACE_SECONDS = 1.0  # for which a load outlives its last visitor, whose next live frame may want it too
_QUICK_SECONDS = 1.0
_POLL_SECONDS = 0.1

Outcome = TypeVar("Outcome")


class _Load(Task):
    """The load of a model or of its IP-Adapter, shared by all who want it.

    While diffusers and transformers build a network they change PyTorch for the whole process: its default
    dtype, and where parameters go. So a load pauses the worker, except while it waits for the hub or a disk.
    """

    def __init__(self, name: object, work: Callable[["_Load"], Any], worker: Worker) -> None:
        super().__init__(lambda task: work(self))
        self._doing, self._worker = f"Loading {name}", worker
        self._turn = ExitStack()
        self.status = {"doing": self._doing}
        self.visitors, self.last_left = 0, time.monotonic()

    def report(self, doing: str, done: int | None = None, total: int | None = None) -> None:
        self.cancelled |= not self.visitors and time.monotonic() > self.last_left + _GRACE_SECONDS
        super().report(doing, done, total)

    @contextmanager
    def building(self) -> Iterator[None]:
        with self._turn, watched_by(self):
            self._take_turn()
            yield

    @contextmanager
    def waiting(self) -> Iterator[None]:
        self._turn.close()
        try:
            yield
        finally:
            self._take_turn()

    def _take_turn(self) -> None:
        self.report(self._doing)
        self._turn.enter_context(self._worker.paused(self._doing))


class Loader:
    def __init__(self, models: ModelCache, worker: Worker) -> None:
        self.models, self._worker = models, worker
        self.opening = Task(self._open_first)  # which no visitor's Cancel stops
        self._loads: dict[Hashable, _Load] = {}
        self.threads: WeakSet[threading.Thread] = WeakSet()
        self._closed = False
        self._lock = threading.Lock()

    def start(self) -> None:
        self._start(self.opening)

    async def open(self, choice: ModelChoice | None, job: Job) -> Loaded:
        """A model that is ready for pictures. None is the first choice, or what stands in for it."""
        try:
            if choice is None and not self.opening.outcome.done():
                await job.follow(
                    self.opening, lambda: self._loads.get(self.models.first, self.opening).status
                )
            choice = choice or self.models.first
            if loaded := self.models.get(choice):
                return loaded
            with self._joined_model(choice) as load:
                return await job.follow(load, lambda: load.status)
        except SdfastError as error:
            reason = STOPPED if self._closed else why_not_loaded(choice or self.models.first, str(error))
            raise SdfastError(reason) from None

    async def open_for(self, request: Request, choice: ModelChoice | None, job: Job) -> Loaded:
        """With its IP-Adapter if need be, which the engine would load on the worker, with all waiting."""
        loaded = await self.open(choice, job)
        model = loaded.engine.model

        def work(load: _Load) -> None:
            with load.building():
                only_a_reference = Request(scribble="unused", reference="unused")
                self.models.within_memory(loaded.choice, model.extras.load, model, only_a_reference)

        if request.uses_reference and not model.extras.adapter:
            with self._joined((id(model.extras), "reference"), "the IP-Adapter", work) as load:
                await job.follow(load, lambda: load.status)
        return loaded

    async def run(
        self, loaded: Loaded, job: Job, work: Callable[[Task], Outcome], prepare: Preparation | None = None
    ) -> Outcome:
        """Work on a model, for which the others make room if they must."""
        return await job.run(self._worker, partial(self.models.within_memory, loaded.choice, work), prepare)

    def close(self) -> None:
        with self._lock:
            self._closed = True
            for task in (self.opening, *self._loads.values()):
                task.stop(SdfastError(STOPPED))

    def _open_first(self, task: Task) -> None:
        try:
            with self._joined_model(self.models.first) as load:
                load.outcome.result()
        except SdfastError as error:
            if self._closed or not self.models.fall_back:
                raise
            self.models.stand_in(error)
            with self._joined_model(self.models.first) as load:
                load.outcome.result()

    def _joined_model(self, choice: ModelChoice) -> AbstractContextManager[_Load]:
        return self._joined(choice, choice, partial(self._load, choice))

    @contextmanager
    def _joined(self, key: Hashable, name: object, work: Callable[[_Load], Any]) -> Iterator[_Load]:
        """A load, which goes on while anyone is within this block."""

        def run(load: _Load) -> Any:
            try:
                return work(load)
            finally:
                with self._lock:
                    if self._loads.get(key) is load:
                        del self._loads[key]

        with self._lock:
            if self._closed:
                raise SdfastError(STOPPED)
            load = self._loads.get(key)
            if load is None or load.cancelled:
                if len(self._loads) >= limits.LOADING_MODELS:
                    raise SdfastError("the server is busy loading other models: try again in a moment")
                load = self._loads[key] = _Load(name, run, self._worker)
                self._start(load)
            if load.visitors >= limits.WAITING_JOBS:
                raise SdfastError("the server is busy, with many jobs waiting for it: try again in a moment")
            load.visitors += 1
        try:
            yield load
        finally:
            with self._lock:
                load.last_left = time.monotonic()
                load.visitors -= 1

    def _load(self, choice: ModelChoice, load: _Load) -> Loaded:
        """Other models go only once this one works, or when it is memory that it lacks."""
        while (earlier := self._first_load_beside(choice)) and earlier is not load:  # it brings the networks
            load.report(**earlier.status)
            wait([earlier.outcome], _POLL_SECONDS)
        while not (loaded := self.models.get(choice)):
            try:
                return self._build(choice, load)
            except (SdfastError, torch.OutOfMemoryError) as error:
                if not self.models.could_help(choice, error):
                    raise
            with load.building():
                self.models.drop_oldest(sparing=choice)
        return loaded

    def _first_load_beside(self, choice: ModelChoice) -> _Load | None:
        key = self.models.key
        with self._lock:
            loads = [(other, load) for other, load in self._loads.items() if isinstance(other, ModelChoice)]
        return next((load for other, load in loads if key(other) == key(choice)), None)

    def _build(self, choice: ModelChoice, load: _Load) -> Loaded:
        with load.building():
            engine = self.models.load(choice)

        def finish(task: Task) -> Loaded:
            def show(done: int, total: int) -> None:
                task.report(
                    "Warming up", done, total
                )  # not the load's: a model that is here is worth keeping
                load.status = task.status

            loaded = Loaded(choice, engine, live=_warm_up(engine, show) or choice.model == BUILT_IN)
            self.models.add(loaded)
            return loaded

        return self._worker.submit(finish, urgent=True).outcome.result()

    def _start(self, task: Task) -> None:
        thread = threading.Thread(target=task.run, name="sdfast-loader", daemon=True)
        thread.start()
        self.threads.add(thread)


def _warm_up(engine: Engine, show: Callable[[int, int], Any]) -> bool:
    """Pay for the first picture now, and find out whether the next takes under a second."""
    request = Request(scribble=Image.new("L", (512, 512), "white"), count=1)
    deadline = float("inf")

    def progress(done: int, total: int) -> None:
        show(done, total)
        if time.perf_counter() > deadline:
            raise Cancelled

    progress(0, 1)
    if engine.model.device.type != "cpu":  # a CPU compiles nothing, and may need minutes for a picture
        engine.generate(request, progress=progress)
    deadline = time.perf_counter() + _QUICK_SECONDS
    with suppress(Cancelled):
        engine.generate(request, progress=progress)
    return time.perf_counter() < deadline
