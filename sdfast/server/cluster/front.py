"""The routes' side of a cluster. Ray's router chooses the replicas."""

import asyncio
import time
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing, contextmanager, suppress
from typing import Any

from prometheus_client import Metric
from prometheus_client.registry import Collector
from ray import serve
from ray.exceptions import RayActorError
from ray.serve.exceptions import BackPressureError, RayServeException
from ray.serve.handle import DeploymentHandle

from sdfast.server.failures import Failure, busy
from sdfast.server.jobs import Job
from sdfast.server.metrics import Metrics
from sdfast.server.orders import Order
from sdfast.server.pictures import Frame
from sdfast.server.service import State, require_ready
from sdfast.terminal import printable

_FRESH_SECONDS = 0.5  # for how long the count of replicas is believed
_SCRAPE_SECONDS = 5


class ClusterService:
    def __init__(self, replicas: DeploymentHandle, first: str) -> None:
        """Every replica starts with the `first` model."""
        self._replicas, self._first, self.metrics = replicas, first, Metrics()
        self._streaming = replicas.options(stream=True)
        self._running, self._counted = 0, -_FRESH_SECONDS
        self.stopping = False
        self.metrics.registry.register(_Replicas(self))

    def running(self) -> int:
        """The number of replicas that take requests."""
        application = serve.status().applications.get(self._replicas.app_name)
        deployment = application and application.deployments.get(self._replicas.deployment_name)
        return deployment.replica_states.get("RUNNING", 0) if deployment else 0

    async def state(self) -> State:
        if self.stopping:
            return "stopping"
        if not self._running or time.monotonic() > self._counted + _FRESH_SECONDS:
            self._counted = time.monotonic()
            self._running = await asyncio.to_thread(self.running)
        return "ready" if self._running else "loading"

    async def offers(self) -> dict[str, Any]:
        await require_ready(self)
        with _explained():
            return await self._replicas.offers.remote()

    async def render(self, order: Order, job: Job) -> AsyncGenerator[Frame, None]:
        """By a replica that has the model. If that one is busy, by any other, which then has it too."""
        name = ", ".join(filter(None, [order.model or self._first, order.controlnet, order.vae]))
        name = "" if name == self._first else printable(name[:500])  # Ray's log may quote it
        for model in dict.fromkeys([name, ""]):
            try:
                async with aclosing(self._render(order, job, name, model)) as frames:
                    async for frame in frames:
                        yield frame
                return
            except Failure as failure:
                if not (model and failure.code == "busy"):
                    raise

    async def _render(self, order: Order, job: Job, name: str, model: str) -> AsyncGenerator[Frame, None]:
        """By a replica that has `model`, or any if that is empty. It is then known to have `name`."""
        handle = self._streaming.options(multiplexed_model_id=model) if model else self._streaming
        events: Any = handle.render.remote(order, job.visitor, name)
        left = len(order.formats)
        try:
            with _explained():
                async for event in events:
                    if isinstance(event, Failure):
                        raise event
                    if not isinstance(event, Frame):
                        job.progress = event
                        continue
                    if left == len(order.formats):
                        self.metrics.observe(event)
                    left -= 1
                    yield event
                    if not left:
                        return
        finally:
            if left:
                events.cancel()

    def device_metrics(self) -> list[tuple[str, list[Metric]]]:
        """Those of each replica that answers, with its name."""
        with suppress(TimeoutError, RayServeException):
            answers = self._replicas.broadcast("metrics")
            every = answers.results(timeout_s=_SCRAPE_SECONDS, return_exceptions=True)
            return [answer for answer in every if not isinstance(answer, Exception)]
        return []


class _Replicas(Collector):
    def __init__(self, service: ClusterService) -> None:
        self._service = service

    def collect(self) -> Iterator[Metric]:
        answers = self._service.device_metrics() if self._service.running() else []
        count = Metric("sdfast_replicas", "Replicas that answer.", "gauge")
        count.add_sample(count.name, {}, len(answers))
        merged = {count.name: count}
        for replica, families in answers:
            for family in families:
                into = merged.setdefault(family.name, Metric(family.name, family.documentation, family.type))
                for sample in family.samples:
                    into.add_sample(sample.name, sample.labels | {"replica": replica}, sample.value)
        yield from merged.values()


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except BackPressureError:
        raise busy("on every replica") from None
    except (RayActorError, RayServeException):
        raise Failure("replica_lost", "the replica that had this request has stopped: try again") from None
