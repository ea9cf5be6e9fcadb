"""One thread that does jobs in turn. CUDA graphs and fair timings both need the device to themselves.

A job may come with a preparation, which a second thread does while the job before it has the device. Nothing
is prepared beside a job that has none, such as a comparison or a load. A preparation must leave the device
alone: the job beside it may be recording a graph.
"""

import threading
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, InvalidStateError
from contextlib import contextmanager, suppress
from typing import Any

from sdfast.errors import Cancelled, SdfastError
from sdfast.web.messages import in_plain_words

STOPPED = "the server stopped before this was done"

Preparation = Callable[[], None]


class Task:
    """A job's outcome, and what it is doing meanwhile."""

    def __init__(
        self, work: Callable[["Task"], Any], urgent: bool = False, prepare: Preparation | None = None
    ) -> None:
        self.work, self.urgent, self.prepare = work, urgent, prepare
        self.ready = prepare is None
        self.outcome: Future[Any] = Future()  # fails with SdfastError alone
        self.outcome.set_running_or_notify_cancel()  # so that one who stops waiting for it cannot cancel it
        self.status: dict[str, Any] = {"doing": "Starting"}
        self.cancelled = False

    def report(self, doing: str, done: int | None = None, total: int | None = None) -> None:
        """Say how far the job is. This is also where a cancelled job stops."""
        if self.cancelled:
            raise Cancelled("cancelled")
        self.status = {"doing": doing, "done": done, "total": total}

    def run(self) -> None:
        with suppress(InvalidStateError):  # it was stopped, and has its outcome
            try:
                result = self.work(self)
            except Exception as error:
                self.outcome.set_exception(in_plain_words(error))
            else:
                self.outcome.set_result(result)

    def stop(self, reason: SdfastError) -> None:
        """Fail at once, while the work goes on to its next report."""
        with suppress(InvalidStateError):
            self.outcome.set_exception(reason)
        self.cancelled = True


class Worker:
    def __init__(self, room: int) -> None:
        """At most `room` jobs may wait."""
        self._room = room
        self._waiting: deque[Task] = deque()
        self._current: Task | None = None
        self._preparing = False
        self._closed = False
        self._changed = threading.Condition()
        self.threads = [
            _repeat(self._do_next, "sdfast-worker"),
            _repeat(self._prepare_next, "sdfast-preparer"),
        ]

    def submit(
        self, work: Callable[[Task], Any], urgent: bool = False, prepare: Preparation | None = None
    ) -> Task:
        """An urgent task goes before the ordinary ones, and is never refused as one too many."""
        with self._changed:
            if self._closed:
                raise SdfastError(STOPPED)
            urgent_ones = sum(task.urgent for task in self._waiting)
            if not urgent and len(self._waiting) - urgent_ones >= self._room:
                raise SdfastError(
                    f"the server is busy, with {self._room} jobs waiting: try again in a moment"
                )
            task = Task(work, urgent, prepare)
            self._waiting.insert(urgent_ones if urgent else len(self._waiting), task)
            self._changed.notify_all()
        return task

    @contextmanager
    def paused(self, doing: str) -> Iterator[None]:
        """Wait for the current job, and start no other until the block ends."""
        granted, over = threading.Event(), threading.Event()

        def pause(task: Task) -> None:
            task.report(doing)
            granted.set()
            over.wait()

        outcome = self.submit(pause, urgent=True).outcome
        outcome.add_done_callback(lambda _: granted.set())
        try:
            granted.wait()
            if outcome.done():
                raise SdfastError(STOPPED)
            yield
        finally:
            over.set()

    def status(self, task: Task) -> dict[str, Any]:
        """The task's own status, or its place in line and what it is waiting for."""
        with self._changed:
            if task not in self._waiting or not self._current:
                return task.status
            now = self._current.status
            reason = f"(now {now['doing'][0].lower()}{now['doing'][1:]})"
            if (ahead := self._waiting.index(task)) == 0:
                return now | {"doing": f"Next in line {reason}"}
            return {"doing": f"Waiting for {ahead + 1} other jobs {reason}"}

    def cancel(self, task: Task, reason: SdfastError | None = None) -> None:
        """Drop a waiting task, or stop a running one at its next report."""
        with self._changed:
            task.stop(reason or Cancelled("cancelled"))
            if task in self._waiting:
                self._waiting.remove(task)
                self._changed.notify_all()

    def close(self) -> None:
        with self._changed:
            self._closed = True
            for task in filter(None, [*self._waiting, self._current]):
                self.cancel(task, SdfastError(STOPPED))
            self._changed.notify_all()

    def _can_start(self) -> bool:
        return bool(self._waiting) and self._waiting[0].ready and not self._preparing

    def _can_prepare(self) -> bool:
        """Only the next in line, so that the others hold no decoded pictures while they wait."""
        alone = self._current and not self._current.prepare
        return bool(self._waiting) and not self._waiting[0].ready and not alone

    def _do_next(self) -> bool:
        with self._changed:
            self._current = None
            self._changed.notify_all()
            self._changed.wait_for(lambda: self._closed or self._can_start())
            if self._closed:
                return False
            task = self._current = self._waiting.popleft()
            self._changed.notify_all()
        task.run()
        return True

    def _prepare_next(self) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: self._closed or self._can_prepare())
            if self._closed:
                return False
            task, self._preparing = self._waiting[0], True
        assert task.prepare
        try:
            task.prepare()
        except Exception as error:
            self.cancel(task, in_plain_words(error))
        with self._changed:
            task.ready, self._preparing = True, False
            self._changed.notify_all()
        return True


def _repeat(step: Callable[[], bool], name: str) -> threading.Thread:
    def run() -> None:
        while step():
            pass

    # A daemon, so that Ctrl+C need not wait for a slow step.
    thread = threading.Thread(target=run, name=name, daemon=True)
    thread.start()
    return thread
