"""A job's life, whichever route it came by: it waits for a model, then for its turn, runs, and ends once."""

import asyncio
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from typing import Any, NamedTuple

from sdfast.errors import Cancelled

Status = dict[str, Any]  # `doing`, and perhaps `done` and `total`
STATUS_SECONDS = 0.1  # how often a visitor who waits is told of it


class Visitor(NamedTuple):
    """Whose job it is. Addresses take turns, and so do the names behind one address."""

    address: str = ""
    name: str = ""


class Job:
    def __init__(self, visitor: Visitor | None = None) -> None:
        self.visitor = visitor or Visitor()
        self.outcome: Future[Any] = Future()  # fails with `Failure` alone
        self.outcome.set_running_or_notify_cancel()  # so that one who stops waiting for it cannot cancel it
        self.progress: Status = {"doing": "Starting"}
        self.held_up: Callable[[], Status] | None = None  # says what it waits for, while it does

    @property
    def status(self) -> Status:
        held_up = self.held_up
        return held_up() if held_up else self.progress

    @property
    def ended(self) -> bool:
        return self.outcome.done()

    def report(self, doing: str, done: int | None = None, total: int | None = None) -> None:
        """Say how far the work is. This is also where the work of an ended job stops."""
        if self.ended:
            raise Cancelled("cancelled")
        self.progress = {"doing": doing, "done": done, "total": total}

    def finish(self, result: Any) -> None:
        with suppress(InvalidStateError):  # it has ended already
            self.outcome.set_result(result)

    def fail(self, failure: Exception) -> None:
        """End at once, while any work goes on to its next report."""
        with suppress(InvalidStateError):
            self.outcome.set_exception(failure)

    async def result(self) -> Any:
        return await asyncio.wrap_future(self.outcome)
