"""A visitor's request, followed through whatever it has to wait for."""

import asyncio
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from sdfast.web.worker import Preparation, Task, Worker

Outcome = TypeVar("Outcome")


class Job:
    def __init__(self) -> None:
        self.status: Callable[[], dict[str, Any]] = lambda: {"doing": "Starting"}

    async def follow(self, task: Task, status: Callable[[], dict[str, Any]]) -> Any:
        self.status = status
        return await asyncio.wrap_future(task.outcome)

    async def run(
        self, worker: Worker, work: Callable[[Task], Outcome], prepare: Preparation | None = None
    ) -> Outcome:
        """Cancelling this coroutine cancels the work."""
        task = worker.submit(work, prepare=prepare)
        try:
            return await self.follow(task, partial(worker.status, task))
        finally:
            worker.cancel(task)
