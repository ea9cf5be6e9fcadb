"""The waiting jobs, and the rules of fairness: who gets a place, who goes next, and who shares a batch."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from sdfast.server import limits
from sdfast.server.failures import busy
from sdfast.server.generation import Generation
from sdfast.server.jobs import Job

Work = Generation | Callable[[Job], Any]  # a function has the device to itself


@dataclass(eq=False)
class Entry:
    job: Job
    work: Work
    urgent: bool = False  # the server's own: it goes first, and needs no place
    ready: bool = False  # a generation is not, until it has been prepared

    @property
    def generation(self) -> Generation | None:
        return self.work if isinstance(self.work, Generation) else None


class Queue:
    """Not safe across threads: the worker holds a lock around it."""

    def __init__(self, room: int) -> None:
        self._room = room
        self._entries: list[Entry] = []

    def __len__(self) -> int:
        return len(self._entries)

    def __iter__(self) -> Iterator[Entry]:
        return iter(self._entries)

    def add(self, entry: Entry) -> None:
        """With no room, whoever holds the most places loses their newest job, which may be this one."""
        place = sum(other.urgent for other in self._entries) if entry.urgent else len(self._entries)
        self._entries.insert(place, entry)
        ordinary = [other for other in self._entries if not other.urgent]
        if len(ordinary) > self._room:
            visitors = Counter(other.job.visitor for other in ordinary)
            addresses = Counter(other.job.visitor.address for other in ordinary)
            loser = max(
                reversed(ordinary),
                key=lambda other: (addresses[other.job.visitor.address], visitors[other.job.visitor]),
            )
            self._entries.remove(loser)
            loser.job.fail(busy(f"with {self._room} waiting jobs"))

    def remove(self, job: Job) -> None:
        self._entries = [entry for entry in self._entries if entry.job is not job]

    def take(self, suits: Callable[[Entry], bool] = lambda entry: True) -> list[Entry]:
        """The first job that is ready and suits, with those that can share its batch right now."""
        ready = [entry for entry in self._entries if entry.ready and suits(entry)]
        batch = ready[:1]
        if batch and (first := batch[0].generation):
            room = limits.SHARED_BATCH - first.count
            for entry in ready[1:]:
                if (other := entry.generation) and other.count <= room and other.shape == first.shape:
                    batch.append(entry)
                    room -= other.count
        self._entries = [entry for entry in self._entries if entry not in batch]
        return batch

    def end_turn(self, batch: Sequence[Entry]) -> None:
        """The other jobs of those who were just served go to the back."""
        visitors = {entry.job.visitor for entry in batch}
        addresses = {visitor.address for visitor in visitors}
        self._entries.sort(
            key=lambda entry: (
                (0, False, False)
                if entry.urgent
                else (1, entry.job.visitor.address in addresses, entry.job.visitor in visitors)
            )
        )
