"""A load's waits for the network and the disk, which a front end can show, cancel and put to use."""

import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, wait
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from pathlib import Path
from typing import Protocol, TypeVar

Outcome = TypeVar("Outcome")

_POLL_SECONDS = 0.1
_CHUNK = 2**24


class Watcher(Protocol):
    def report(self, doing: str, done: int | None = None, total: int | None = None) -> None:
        """Called all through a wait. It may raise `Cancelled` to end the load."""

    def waiting(self) -> AbstractContextManager[None]:
        """Entered around a wait, during which the load leaves PyTorch alone."""


_watcher: ContextVar[Watcher | None] = ContextVar("watcher", default=None)


@contextmanager
def watched_by(watcher: Watcher) -> Iterator[None]:
    """For the loads that this thread makes within the block."""
    token = _watcher.set(watcher)
    try:
        yield
    finally:
        _watcher.reset(token)


def report(doing: str, done_bytes: int = 0, total_bytes: int = 0) -> None:
    if watcher := _watcher.get():
        total = total_bytes // 10**6
        if total:
            watcher.report(f"{doing} (MB)", min(done_bytes // 10**6, total), total)
        else:
            watcher.report(doing)


def waiting() -> AbstractContextManager[None]:
    watcher = _watcher.get()
    return watcher.waiting() if watcher else nullcontext()


def in_background(work: Callable[[], Outcome], meanwhile: Callable[[], None]) -> Outcome:
    """Wait for `work`, unless Ctrl+C or `meanwhile` raises.

    Its thread is a daemon, unlike a pool's, so that the process can end while a connection hangs.
    """
    outcome: Future[Outcome] = Future()

    def run() -> None:
        try:
            outcome.set_result(work())
        except BaseException as error:
            outcome.set_exception(error)

    meanwhile()
    threading.Thread(target=run, name="hub-request", daemon=True).start()
    return result_of(outcome, meanwhile)


def result_of(outcome: Future[Outcome], meanwhile: Callable[[], None] = lambda: None) -> Outcome:
    """`outcome.result()` in short waits, since on Windows Ctrl+C does not interrupt a wait for a lock."""
    while not wait([outcome], _POLL_SECONDS).done:
        meanwhile()
    return outcome.result()


def read_ahead(name: str, files: Iterable[Path]) -> None:
    """Bring weights into the system's file cache, so that a watcher sees a slow disk as a wait."""
    weights = [file for file in files if file.suffix.lower() == ".safetensors"]
    if not (weights and _watcher.get()):
        return
    with waiting():
        done, total, buffer = 0, sum(file.stat().st_size for file in weights), bytearray(_CHUNK)
        for file in weights:
            with file.open("rb", buffering=0) as stream:
                while count := stream.readinto(buffer):
                    done += count
                    report(f"Reading {name}", done, total)
