"""The one thread that has the device, and the threads that prepare jobs for it meanwhile.

CUDA graphs and fair timings both need the device to themselves. A preparation leaves the device alone, so it
may run beside pictures. It does not run beside other work, such as a comparison or a load.
"""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from sdfast.errors import Cancelled
from sdfast.server.failures import Failure, failure_of, stopped
from sdfast.server.generation import run_together
from sdfast.server.jobs import Job, Status, Visitor
from sdfast.server.queue import Entry, Queue, Work


class Worker:
    def __init__(
        self, room: int, preparers: int = 4, on_batch: Callable[[int], None] = lambda pictures: None
    ) -> None:
        """At most `room` jobs may wait."""
        self._queue, self._on_batch = Queue(room), on_batch
        self._running: list[Entry] = []
        self._preparing: set[Visitor] = set()  # one job of each at a time, so that none takes every thread
        self._closed = False
        self._lock = threading.RLock()
        self._may_run, self._may_prepare = threading.Condition(self._lock), threading.Condition(self._lock)
        # Clear from the start of a batch until the device has its first step.
        self.launched = threading.Event()
        self.launched.set()
        self.threads = [_repeat(self._run_next, "sdfast-worker")]
        self.threads += [_repeat(self._prepare_next, "sdfast-preparer") for _ in range(preparers)]

    @property
    def waiting(self) -> int:
        return len(self._queue)

    @property
    def running(self) -> int:
        return len(self._running)

    def submit(self, job: Job, work: Work, urgent: bool = False) -> Job:
        """A job that is refused ends at once. An urgent one goes first, and is never one too many."""
        with self._lock:
            if self._closed:
                job.fail(stopped())
                return job
            job.held_up = partial(self._place_of, job)
            self._queue.add(entry := Entry(job, work, urgent, ready=callable(work)))
            (self._may_run if entry.ready else self._may_prepare).notify()
        return job

    async def run(self, job: Job, work: Work) -> Any:
        """To stop waiting for the outcome is to cancel the job."""
        try:
            return await self.submit(job, work).result()
        finally:
            self.cancel(job)

    def cancel(self, job: Job, reason: Failure | None = None) -> None:
        """Drop a waiting job, or stop a running one at its next report."""
        with self._lock:
            job.fail(reason or Failure("cancelled", "cancelled"))
            job.held_up = None
            self._queue.remove(job)

    @contextmanager
    def paused(self, doing: str) -> Iterator[None]:
        """Wait for the current job, and start no other until the block ends."""
        granted, over = threading.Event(), threading.Event()

        def pause(job: Job) -> None:
            job.report(doing)
            granted.set()
            over.wait()

        job = self.submit(Job(), pause, urgent=True)
        job.outcome.add_done_callback(lambda _: granted.set())
        try:
            granted.wait()
            if job.ended:
                raise stopped()
            yield
        finally:
            over.set()

    def close(self) -> None:
        with self._lock:
            self._closed = True
            for entry in [*self._queue, *self._running]:
                self.cancel(entry.job, stopped())
            self._may_run.notify_all()
            self._may_prepare.notify_all()

    def _place_of(self, job: Job) -> Status:
        with self._lock:
            line = [entry.job for entry in self._queue]
            if job not in line or not self._running:
                return job.progress
            now = self._running[0].job.progress
        reason = f"(now {now['doing'][0].lower()}{now['doing'][1:]})"
        if (ahead := line.index(job)) == 0:
            return now | {"doing": f"Next in line {reason}"}
        return {"doing": f"Waiting for {ahead + 1} other jobs {reason}"}

    def _run_next(self) -> bool:
        with self._lock:
            while not (self._closed or (batch := self._queue.take())):
                self._may_run.wait()
            if self._closed:
                return False
            self._running = list(batch)
            if not batch[0].generation:
                self._may_run.wait_for(lambda: not self._preparing)
        if callable(work := batch[0].work):
            self._run_alone(batch[0].job, work)
        else:
            self._run_batch(batch, may_give_way=True)
        with self._lock:
            self._running = []
            self._queue.end_turn(batch)
            if callable(work):
                self._may_prepare.notify_all()
        return True

    def _run_alone(self, job: Job, work: Callable[[Job], object]) -> None:
        try:
            job.finish(work(job))
        except Exception as error:
            job.fail(failure_of(error))

    def _run_batch(self, batch: list[Entry], may_give_way: bool) -> None:
        """It stops early only if all of its jobs have ended. If it fails, each is tried alone."""
        batch = [entry for entry in batch if not entry.job.ended]
        generations = [generation for entry in batch if (generation := entry.generation)]
        if not batch:
            return
        began, given = time.perf_counter(), 0.0

        def report(doing: str, done: int | None = None, total: int | None = None) -> None:
            nonlocal given
            for entry in batch:
                entry.job.progress = {"doing": doing, "done": done, "total": total}
            if all(entry.job.ended for entry in batch):
                raise Cancelled("cancelled")
            if done:
                self.launched.set()
                # Short jobs get up to half of the time, so that neither they nor this one starve.
                if may_give_way and done != total and 2 * given <= time.perf_counter() - began:
                    given += self._give_way(batch)

        self.launched.clear()
        try:
            results = run_together(generations, report)
        except Exception as error:
            if len(batch) == 1:
                return batch[0].job.fail(failure_of(error))
        else:
            self._on_batch(sum(generation.count for generation in generations))
            for entry, pictures in zip(batch, results, strict=True):
                entry.job.finish(pictures)
            return
        finally:
            self.launched.set()
        for entry in batch:
            self._run_batch([entry], may_give_way)

    def _give_way(self, batch: list[Entry]) -> float:
        """Run a batch of short jobs between two steps of this one. Returns the seconds that it took."""

        def passes(entry: Entry) -> bool:
            short, longs = entry.generation, (each.generation for each in batch)
            return all(short and long and short.may_interrupt(long) for long in longs)

        began = time.perf_counter()
        with self._lock:
            short = self._queue.take(passes)
            if not short:
                return 0
            self._running += short
        self._run_batch(short, may_give_way=False)
        with self._lock:
            self._running = [entry for entry in self._running if entry not in short]
            self._queue.end_turn(short)
        return time.perf_counter() - began

    def _unprepared(self) -> Entry | None:
        if self._running and not self._running[0].generation:
            return None
        waiting = (entry for entry in self._queue if not entry.ready)
        return next((entry for entry in waiting if entry.job.visitor not in self._preparing), None)

    def _prepare_next(self) -> bool:
        with self._lock:
            while not (self._closed or (entry := self._unprepared())):
                self._may_prepare.wait()
            if self._closed:
                return False
            assert entry and entry.generation
            self._preparing.add(entry.job.visitor)
        try:
            entry.generation.prepare()
        except Exception as error:
            self.cancel(entry.job, failure_of(error))
        with self._lock:
            entry.ready = True
            self._preparing.remove(entry.job.visitor)
            self._may_run.notify()
        return True


def _repeat(step: Callable[[], bool], name: str) -> threading.Thread:
    def run() -> None:
        while step():
            pass

    # A daemon, so that Ctrl+C need not wait for a slow step.
    thread = threading.Thread(target=run, name=name, daemon=True)
    thread.start()
    return thread
