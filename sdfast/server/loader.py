"""Loads models, each on a thread of its own, so that a download or a slow disk holds up nobody else."""

import threading
import time
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import partial
from typing import Any
from weakref import WeakSet

from PIL import Image

from sdfast.engine import Engine
from sdfast.errors import Cancelled, OutOfMemory, SdfastError, about
from sdfast.inputs.request import Request
from sdfast.models.sources.locations import DownloadError
from sdfast.models.sources.waits import watched_by
from sdfast.server import limits
from sdfast.server.failures import Failure, busy, failure_of, load_failure, stopped
from sdfast.server.jobs import Job
from sdfast.server.model_cache import BUILT_IN, Loaded, ModelCache, ModelChoice
from sdfast.server.worker import Worker

# For how long a load outlives its last visitor, who may be reloading the page or about to try again.
_GRACE_SECONDS = 120.0
_GIVEN_UP_SECONDS = 1.0  # and one who has cancelled, as the page does for an outdated frame
_QUICK_SECONDS = 1.0
_POLL_SECONDS = 0.1


class _Load(Job):
    """The load of a model or of its extras, shared by all who want it.

    While diffusers and transformers build a network they change PyTorch for the whole process: its default
    dtype, and where parameters go. So a load pauses the worker, except while it waits for the hub or a disk.
    """

    def __init__(self, choice: ModelChoice, name: object, worker: Worker) -> None:
        super().__init__()
        self.choice, self.name, self._doing, self._worker = choice, name, f"Loading {name}", worker
        self._turn = ExitStack()
        self.progress = {"doing": self._doing}
        self.visitors, self.last_left, self.given_up = 0, time.monotonic(), False

    def report(self, doing: str, done: int | None = None, total: int | None = None) -> None:
        grace = _GIVEN_UP_SECONDS if self.given_up else _GRACE_SECONDS
        if not self.visitors and time.monotonic() > self.last_left + grace:
            self.fail(Failure("cancelled", "cancelled"))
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
        self.opening = Job()  # of the first model, which no visitor's Cancel stops
        self.threads: WeakSet[threading.Thread] = WeakSet()
        self._loads: dict[Hashable, _Load] = {}
        self._closed = False
        self._lock = threading.Lock()

    def start(self) -> None:
        self.opening.held_up = lambda: self._loads.get(self.models.first, Job()).status
        self._start(self._open_first)

    async def open(self, choice: ModelChoice | None, job: Job) -> Loaded:
        """A model that is ready for pictures. None is the first choice, or what stands in for it."""
        if choice is None and not self.opening.ended:
            await _wait(job, self.opening)
        choice = choice or self.models.first
        if loaded := self.models.get(choice):
            return loaded
        with self._joined_model(choice) as load:
            return await _wait(job, load)

    async def load_extras(self, loaded: Loaded, request: Request, job: Job) -> None:
        """A request's IP-Adapter and ControlNets, which the engine would load with everyone waiting."""
        model, sources = loaded.engine.model, tuple(control.model for control in request.controls)

        def work(load: _Load) -> None:
            try:
                with load.building(), about(*sources):
                    self.models.within_memory(loaded.choice, partial(model.extras.load, model, request))
            except DownloadError:
                raise
            except SdfastError as error:  # they do not suit the model, which is the request's fault
                raise failure_of(error, ["controls" if sources else "reference"]) from None

        if model.extras.lack(request):
            key = id(model.extras), request.uses_reference, sources
            with self._joined(
                key, loaded.choice, "a ControlNet" if sources else "the IP-Adapter", work
            ) as load:
                await _wait(job, load)

    def give_up(self, choice: ModelChoice) -> None:
        """A visitor has cancelled, so what is loading for this choice stops once nobody else waits for it."""
        with self._lock:
            for load in self._loads.values():
                load.given_up |= load.choice == choice

    def close(self) -> None:
        with self._lock:
            self._closed = True
            for job in (self.opening, *self._loads.values()):
                job.fail(stopped())

    def _open_first(self) -> None:
        def load_first() -> Any:
            with self._joined_model(self.models.first) as load:
                return load.outcome.result()

        try:
            try:
                load_first()
            except Failure as failure:
                if self._closed or not self.models.fall_back:
                    raise
                self.models.stand_in(failure)
                load_first()
        except Failure as failure:
            self.opening.fail(failure)
        else:
            self.opening.finish(None)

    def _joined_model(self, choice: ModelChoice) -> AbstractContextManager[_Load]:
        return self._joined(choice, choice, choice, self._load)

    @contextmanager
    def _joined(
        self, key: Hashable, choice: ModelChoice, name: object, work: Callable[[_Load], Any]
    ) -> Iterator[_Load]:
        """A load, which goes on while anyone is within this block."""
        with self._lock:
            if self._closed:
                raise stopped()
            load = self._loads.get(key)
            if load is None or load.ended:
                self._make_room()
                load = self._loads[key] = _Load(choice, name, self._worker)
                self._start(partial(self._run, key, load, work))
            if load.visitors >= limits.WAITING_JOBS:
                raise busy(f"loading {name} for many others")
            load.visitors, load.given_up = load.visitors + 1, False
        try:
            yield load
        finally:
            with self._lock:
                load.last_left = time.monotonic()
                load.visitors -= 1

    def _make_room(self) -> None:
        if len(self._loads) >= limits.LOADING_MODELS:
            for load in self._loads.values():
                load.given_up |= not load.visitors
            raise busy("loading other models")

    def _run(self, key: Hashable, load: _Load, work: Callable[[_Load], Any]) -> None:
        try:
            load.finish(work(load))
        except Exception as error:
            load.fail(load_failure(load.name, error))
        with self._lock:
            if self._loads.get(key) is load:
                del self._loads[key]

    def _load(self, load: _Load) -> Loaded:
        """Other models go only once this one works, or when it is memory that it lacks."""
        choice = load.choice
        while (earlier := self._first_load_beside(choice)) and earlier is not load:  # it brings the networks
            load.report(**earlier.status)
            time.sleep(_POLL_SECONDS)
        while not (loaded := self.models.get(choice)):
            try:
                return self._build(load)
            except OutOfMemory:
                if not self.models.holds_others(choice):
                    raise
            with load.building():
                self.models.drop_oldest(sparing=choice)
        return loaded

    def _first_load_beside(self, choice: ModelChoice) -> _Load | None:
        key = self.models.key
        with self._lock:
            loads = [load for other, load in self._loads.items() if isinstance(other, ModelChoice)]
        return next((load for load in loads if key(load.choice) == key(choice)), None)

    def _build(self, load: _Load) -> Loaded:
        with load.building():
            engine = self.models.load(load.choice)

        def finish(job: Job) -> Loaded:
            def show(done: int, total: int) -> None:
                job.report("Warming up", done, total)  # not the load's: a model that is here is worth keeping
                load.progress = job.progress

            loaded = Loaded(load.choice, engine, live=_warm_up(engine, show) or load.choice.model == BUILT_IN)
            self.models.add(loaded)
            return loaded

        try:
            return self._worker.submit(Job(), finish, urgent=True).outcome.result()
        except Failure as failure:
            if failure.code in ("stopping", "cancelled"):
                raise
            raise (OutOfMemory if failure.code == "out_of_memory" else SdfastError)(str(failure)) from None

    def _start(self, work: Callable[[], None]) -> None:
        thread = threading.Thread(target=work, name="sdfast-loader", daemon=True)
        thread.start()
        self.threads.add(thread)


async def _wait(job: Job, load: Job) -> Any:
    job.held_up = lambda: load.status
    try:
        return await load.result()
    finally:
        job.held_up = None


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
