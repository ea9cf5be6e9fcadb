"""What the user sees of a run: a bar on a terminal, and a line now and then in a log."""

import time
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from sdfast.batch.manifest import Record
from sdfast.batch.plan import Picture
from sdfast.batch.rows import Row
from sdfast.batch.shard import Shard
from sdfast.terminal import printable

_LOG_INTERVAL = 10  # seconds
_RATE_WINDOW = 60


class Tally:
    def __init__(self, shard: Shard) -> None:
        self.made = self.failed = self._left_to_first = 0
        self._prefix = f"[{shard.rank + 1}/{shard.count}] " if shard.count > 1 else ""
        self._leads = shard.rank == 0
        self._console = Console(stderr=True)
        live = self._console.is_interactive and shard.count == 1  # several bars would overwrite each other
        columns = BarColumn(), TextColumn("{task.description}")
        self._bar = Progress(*columns, console=self._console, refresh_per_second=2, disable=not live)
        self._task = self._bar.add_task("")
        self._notices: Counter[str] = Counter()
        self._first_places: dict[str, str] = {}

    def say(self, text: str) -> None:
        self._console.out(self._prefix + printable(text), highlight=False)

    def review(self, rows: Iterable[Row]) -> None:
        """Reports bad rows and skipped columns, while the user can still stop at no cost."""
        skipped: set[str] = set()
        for row in rows:
            skipped.update(row.skipped)
            if row.error:
                self.reject(row)
        if skipped and self._leads:
            self.say(f"note: these columns are not settings, and are skipped: {', '.join(sorted(skipped))}")

    def reject(self, row: Row) -> None:
        """Every process finds the same bad rows, so only the first reports them."""
        self.failed += 1
        if self._leads:
            self.say(f"error: {row.place}: {row.error}")
        else:
            self._left_to_first += 1

    @contextmanager
    def following(self, total: int, present: int) -> Iterator[None]:
        """Shows the progress of `total` pictures, and then how the run went, however it ends."""
        self._total, self._done = total, 0
        start = self._logged = time.monotonic()
        self._marks = [(start, 0)] * 2
        self.say(f"{total} to make, {present} already there.")
        self._bar.update(self._task, total=total, description=f"0/{total}", visible=total > 0)
        try:
            with self._bar:
                yield
        finally:
            for notice, count in self._notices.items():
                others = f" and {count - 1} more" if count > 1 else ""
                where = f"{self._first_places[notice]}{others}: " if count < self.made else ""
                self.say(f"note: {where}{notice}")
            seconds = time.monotonic() - start
            speed = f" in {_duration(seconds)} ({_rate(self.made / seconds)})" if self.made else ""
            failed = self.failed - self._left_to_first
            self.say(f"{self.made} made{speed}, {present} already there, {failed} failed.")

    def count(self, picture: Picture, record: Record) -> None:
        if "error" in record:
            self.failed += 1
            self.say(f"error: {picture.row.place}: {record['error']}")
        else:
            self.made += 1
            for notice in record["notices"]:
                self._notices[notice] += 1
                self._first_places.setdefault(notice, picture.row.place)
        self._done += 1
        self._show(time.monotonic())

    def _show(self, now: float) -> None:
        since, done_then = self._marks[0]  # one to two windows ago, so that the slow first batch is forgotten
        rate = (self._done - done_then) / max(now - since, 1e-3)
        if now - self._marks[1][0] > _RATE_WINDOW:
            self._marks = [self._marks[1], (now, self._done)]
        left = _duration((self._total - self._done) / rate)
        status = f"{self._done}/{self._total}, {_rate(rate)}, {left} left"
        self._bar.update(self._task, completed=self._done, description=status)
        if self._bar.disable and (now - self._logged > _LOG_INTERVAL or self._done == self._total):
            self._logged = now
            self.say(status)


def _duration(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))


def _rate(per_second: float) -> str:
    return f"{per_second:.1f} pictures/s" if per_second >= 1 else f"{1 / per_second:.1f} s a picture"
