"""What the routes call: orders in, frames out."""

import asyncio
import threading
from collections.abc import AsyncGenerator, Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import aclosing
from dataclasses import replace
from functools import partial
from typing import Any, Literal, Protocol, TypeVar

from sdfast.errors import SdfastError
from sdfast.server import limits
from sdfast.server.failures import Failure
from sdfast.server.generation import Generation
from sdfast.server.jobs import Job
from sdfast.server.loader import Loader
from sdfast.server.metrics import DeviceMetrics, Metrics
from sdfast.server.model_cache import ModelCache
from sdfast.server.orders import Format, Order
from sdfast.server.pictures import Frame, Pictures
from sdfast.server.worker import Worker

State = Literal["loading", "ready", "stopping"]
Outcome = TypeVar("Outcome")

# The GPU idles until Python has queued a batch's first step, so the last batch's encoding waits for that.
# Beside other threads the worker is several times slower, as each of its calls to PyTorch gives up the GIL.
# So this is well above a full batch's start, and only ends the wait for one that loads or records something.
HEAD_START_SECONDS = 0.02


class Service(Protocol):
    """This process's models, or those of a cluster's replicas."""

    metrics: Metrics

    async def state(self) -> State: ...

    async def offers(self) -> dict[str, Any]:
        """What an order may name: `models`, `presets`, `loras`, `controlnets`, `vaes` and the `first`."""

    def render(self, order: Order, job: Job) -> AsyncGenerator[Frame, None]:
        """A frame for each of the order's formats. To stop waiting for one is to cancel the job."""


async def require_ready(service: Service) -> None:
    if (state := await service.state()) != "ready":
        raise Failure(state, f"the server is {state}: try again in a moment")


async def first_frame(service: Service, order: Order, job: Job) -> Frame:
    async with aclosing(service.render(order, job)) as frames:
        return await anext(frames)


class LocalService:
    def __init__(self, models: ModelCache) -> None:
        self.models, self.metrics, self.device_metrics = models, Metrics(), DeviceMetrics()
        self.worker = Worker(limits.WAITING_JOBS, on_batch=self.device_metrics.batch_size.observe)
        self.loader = Loader(models, self.worker)
        self._encoders = ThreadPoolExecutor(thread_name_prefix="sdfast-encoder")
        self._closed = False
        self.device_metrics.watch(self.worker, models)
        self.metrics.registry.register(self.device_metrics)

    @property
    def threads(self) -> list[threading.Thread]:
        """Those that may be inside PyTorch."""
        return [*self.worker.threads, *self.loader.threads]

    def close(self) -> None:
        self._closed = True
        self.loader.close()
        self.worker.close()

    async def state(self) -> State:
        opening = self.loader.opening.outcome
        if self._closed or (opening.done() and opening.exception()):
            return "stopping"
        return "ready" if opening.done() else "loading"

    async def offers(self) -> dict[str, Any]:
        menu = self.models.menu
        await asyncio.to_thread(menu.refresh)
        names = {
            "presets": menu.presets,
            "loras": menu.loras,
            "controlnets": menu.controlnets,
            "vaes": menu.vaes,
        }
        return {"first": self.models.first.model, "models": menu.models} | {
            kind: list(offered) for kind, offered in names.items()
        }

    async def render(self, order: Order, job: Job) -> AsyncGenerator[Frame, None]:
        generation = await self._open(order, job)
        notices = [self.models.banner] if self.models.banner and not order.model else []
        frames: list[Frame] = []
        try:
            self.worker.submit(job, generation)
            for count, format in enumerate(order.formats, 1):
                with_map = order.wants_control_map and count == len(order.formats)
                encode = partial(self._encode, notices, format, order.output_compression, with_map)
                frames.append(await asyncio.wrap_future(_after(job.outcome, encode, self._encoders)))
                yield frames[-1]
        finally:
            self.worker.cancel(job)
            generation.uploads.close()
            if frames:  # only now, so that a live frame does not wait for it
                self.metrics.observe(frames[0])

    async def run_alone(self, order: Order, job: Job, work: Callable[[Generation, Job], Outcome]) -> Outcome:
        """Other work on an order, with nothing else running or being prepared."""
        generation = await self._open(order, job)
        try:
            alone = partial(work, generation)
            return await self.worker.run(job, lambda job: generation.within_memory(partial(alone, job)))
        finally:
            generation.uploads.close()

    async def _open(self, order: Order, job: Job) -> Generation:
        models = self.models
        try:
            choice, files = models.choose(order), models.menu.files(order)
        except SdfastError:  # the file may have come since the folder was last listed
            await asyncio.to_thread(models.menu.refresh)
            choice, files = models.choose(order), models.menu.files(order)
        loaded = await self.loader.open(choice, job)
        if order.reference or order.controls:
            await self.loader.load_extras(loaded, order.outline(files.controlnets), job)
        return Generation(loaded.engine, order, files, partial(models.within_memory, loaded.choice))

    def _encode(
        self, notices: list[str], format: Format, quality: int, with_control_map: bool, pictures: Pictures
    ) -> Frame:
        self.worker.launched.wait(HEAD_START_SECONDS)
        if notices:
            result = replace(pictures.result, notices=notices + pictures.result.notices)
            pictures = replace(pictures, result=result)
        return pictures.frame(format, quality, with_control_map)


def _after(first: Future[Any], work: Callable[[Any], Outcome], pool: ThreadPoolExecutor) -> Future[Outcome]:
    """The outcome of `work` on the result of `first`, or the failure of either.

    The thread that ends `first` hands it straight to the pool. To wake the event loop for that would delay
    the frame, and take the GIL from the worker just as it starts its next batch.
    """
    outcome: Future[Outcome] = Future()

    def run(result: Any) -> None:
        if outcome.set_running_or_notify_cancel():
            try:
                outcome.set_result(work(result))
            except Exception as error:
                outcome.set_exception(error)

    def hand_over(ended: Future[Any]) -> None:
        if (failure := ended.exception()) is None:
            pool.submit(run, ended.result())
        elif outcome.set_running_or_notify_cancel():
            outcome.set_exception(failure)

    first.add_done_callback(hand_over)
    return outcome
