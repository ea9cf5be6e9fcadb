"""The files behind the planner: each path's standard kernels, and tables of measured plans."""

import json
import re
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

from pydantic import TypeAdapter

from sdfast.backends.cuda.arch import Arch
from sdfast.backends.cuda.sources import Kernel, sources_digest
from sdfast.resources import cache_folder, resource


class Timing(NamedTuple):
    """A line of a table: a shape's fastest plan."""

    key: str
    plan: list[int]
    ours: float  # microseconds
    vendor: float


_LINE = TypeAdapter(Timing)


def kernel_list(arch: Arch) -> Path:
    return resource("configs", "kernels", f"{arch.path}.jsonl")


def shipped_table(arch: Arch) -> Path:
    return resource("configs", "tiles", f"{arch.target}-{arch.multiprocessors}.jsonl")


def tuned_table(arch: Arch, card: str) -> Path:
    """Where `sdfast tune` keeps a card's own measurements. Other kernels' lie under another name."""
    name = re.sub(r"\W+", "-", card)
    return cache_folder() / "tuned" / f"{name}-{arch.target}-{sources_digest()}.jsonl"


@cache
def standard_kernels(arch: Arch) -> dict[Kernel, None]:
    """In the order in which a first picture is likely to need them."""
    lines = map(json.loads, kernel_list(arch).read_text("utf-8").splitlines())
    return dict.fromkeys(Kernel.of(name, **constants) for name, constants in lines)


def format_kernels(kernels: Iterable[Kernel]) -> str:
    return "".join(json.dumps([kernel.name, dict(kernel.constants)]) + "\n" for kernel in kernels)


def read_table(path: Path) -> dict[str, Timing]:
    """A table only refines the planner's rule, so a missing one or a damaged line is done without."""
    table = {}
    with suppress(OSError):
        for line in path.read_bytes().splitlines():
            with suppress(ValueError):
                timing = _LINE.validate_json(line)
                table[timing.key] = timing
    return table


def format_table(table: dict[str, Timing]) -> str:
    return "".join(json.dumps(table[key]) + "\n" for key in sorted(table))
