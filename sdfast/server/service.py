"""What the routes call: orders in, frames out."""

import asyncio
import threading
from collections.abc import AsyncGenerator, Callable
from concurrent.futures import ThreadPoolExecutor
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
HEAD_START_SECONDS = 0.005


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
        try:
            pictures = await self.worker.run(job, generation)
            if notices:
                pictures = replace(
                    pictures, result=replace(pictures.result, notices=notices + pictures.result.notices)
                )
            for count, format in enumerate(order.formats, 1):
                with_map = order.wants_control_map and count == len(order.formats)
                encoding = self._encoders.submit(
                    self._encode, pictures, format, order.output_compression, with_map
                )
                frame = await asyncio.wrap_future(encoding)
                if count == 1:
                    self.metrics.observe(frame)
                yield frame
        finally:
            generation.uploads.close()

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

    def _encode(self, pictures: Pictures, format: Format, quality: int, with_control_map: bool) -> Frame:
        self.worker.launched.wait(HEAD_START_SECONDS)
        return pictures.frame(format, quality, with_control_map)
