"""Tables of measurements."""

import sys
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from rich import box
from rich.console import Console
from rich.table import Table

if TYPE_CHECKING:
    from sdfast.bench.report import Comparison


def print_heading(job: "Comparison", device: str) -> None:
    print(f"\n{job.job}: {job.summary}")
    print(f"{job.model} in {job.dtype} on {device}", *job.notices, "", sep="\n", flush=True)


def print_table(headings: Sequence[str], rows: Iterable[Sequence[str]], words: int = 1) -> None:
    """The first `words` columns are text and the others figures. A column with no entry is left out."""
    columns = list(zip(headings, *rows, strict=True))
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    shown = [(index, column) for index, column in enumerate(columns) if any(column[1:])]
    for index, column in shown:
        table.add_column(column[0], justify="left" if index < words else "right", overflow="fold")
    for row in zip(*(column[1:] for _, column in shown), strict=True):
        table.add_row(*row)
    Console(markup=False, highlight=False, width=None if sys.stdout.isatty() else 200).print(table)
    print(flush=True)


def figure(value: float | None, pattern: str = ".1f", unit: float = 1) -> str:
    return "" if value is None else format(value / unit, pattern)
