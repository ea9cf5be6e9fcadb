"""One GPU's part of a cluster: the same queue and models as in a server of one process."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import aclosing
from typing import Any

from prometheus_client import Metric
from ray import serve

from sdfast.server.cluster.loopback import stay_on_loopback
from sdfast.server.failures import Failure, failure_of
from sdfast.server.jobs import STATUS_SECONDS, Job, Status, Visitor
from sdfast.server.model_cache import ModelCache
from sdfast.server.offer import offer_models
from sdfast.server.orders import Order
from sdfast.server.pictures import Frame
from sdfast.server.service import LocalService


class Replica:
    async def __init__(self, model: str | None, options: dict[str, Any]) -> None:  # type: ignore[misc]
        """Ray sends no request until this has returned, so the first model is loaded here."""
        stay_on_loopback()
        self._service = LocalService(offer_models(model, **options))
        self._service.loader.start()
        await self._service.loader.opening.result()

    async def render(
        self, order: Order, visitor: Visitor, model: str
    ) -> AsyncIterator[Status | Frame | Failure]:
        """Statuses, and then the frames or a failure. Ray would log one that was raised, with a traceback."""
        job, events = Job(visitor), asyncio.Queue[Frame | Failure | None]()

        async def work() -> None:
            try:
                async with aclosing(self._service.render(order, job)) as frames:
                    async for frame in frames:
                        events.put_nowait(frame)
                if model:
                    await self._announce(model)
            except Exception as error:
                events.put_nowait(failure_of(error))
            events.put_nowait(None)

        working = asyncio.create_task(work())
        try:
            while True:
                try:
                    event = await asyncio.wait_for(events.get(), STATUS_SECONDS)
                except TimeoutError:
                    yield job.status
                    continue
                if event is None:
                    return
                yield event
        finally:
            working.cancel()

    async def offers(self) -> dict[str, Any]:
        return await self._service.offers()

    async def metrics(self) -> tuple[str, list[Metric]]:
        return serve.get_replica_context().replica_id.unique_id, list(self._service.device_metrics.collect())

    @serve.multiplexed(max_num_models_per_replica=ModelCache.room)
    async def _announce(self, model: str) -> str:
        """Tells Ray's router that this replica has the model."""
        return model
