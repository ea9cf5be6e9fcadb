"""Chooses, for each shape, a plan for our kernel and whether that beats the vendor's; and remembers."""

import json
import re
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from sdfast.backends.cuda.call import Call, Plan
from sdfast.backends.cuda.card import Card
from sdfast.backends.cuda.race import race
from sdfast.backends.graphs import rehearsing
from sdfast.resources import cache_folder, resource

RACED_PLANS = 3  # of the rule's ranking, for a shape that no table has
SHORTEST_PASS = 2.0  # microseconds: no norm's kernel takes less


class Choice(NamedTuple):
    """A line of a table."""

    key: str
    plan: list[int]
    ours: float  # microseconds
    vendor: float


def shipped_table(card: Card) -> Path:
    return resource("configs", "tiles", f"{card.architecture}-{card.multiprocessors}.jsonl")


def time_plans(
    card: Card, call: Call, plans: list[Plan], turn: AbstractContextManager[Any] | None = None
) -> list[float]:
    """Microseconds for each plan, and then for the vendor."""
    card.load(call.variant(card, plan) for plan in plans)
    runners: list[Callable[[Call], object]] = [
        partial(type(call).run, card=card, plan=plan) for plan in plans
    ]
    with card.current():
        return [round(time, 2) for time in race(call, [*runners, type(call).run_vendor], turn)]


def measure(card: Card, call: Call, plans: list[Plan]) -> Choice:
    *ours, vendor = time_plans(card, call, plans)
    best, plan = min(zip(ours, plans, strict=True))
    return Choice(call.table_key, list(plan), best, vendor)


def read_table(path: Path) -> dict[str, Choice]:
    """A cache: a line that a crash cut short, or that is unreadable otherwise, is measured again."""
    table = {}
    for line in path.read_bytes().splitlines() if path.exists() else ():
        with suppress(ValueError, TypeError):
            choice = Choice(*json.loads(line))
            table[choice.key] = choice
    return table


class Choices:
    def __init__(self, card: Card, force: bool) -> None:
        self.card, self.force = card, force
        name = re.sub(r"\W+", "-", card.name)
        self._path = cache_folder() / "choices" / f"{name}-{card.architecture}.jsonl"
        self._table = read_table(self._path) | read_table(shipped_table(card))

    def plan_for(self, call: Call) -> Plan | None:
        """None for the vendor."""
        plans = call.plans(self.card)
        if not plans:
            return None
        choice = self._table.get(call.table_key)
        if choice is None or tuple(choice.plan) not in plans:
            if self.force:
                return plans[0]
            if rehearsing.get():  # a race needs real inputs, so it waits for the real run
                self.card.order(call.variant(self.card, plan) for plan in plans[:RACED_PLANS])
                return plans[0]
            choice = self._table[call.table_key] = measure(self.card, call, plans[:RACED_PLANS])
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with self._path.open("a") as file:
                file.write(json.dumps(choice) + "\n")
        wins = choice.ours <= choice.vendor + SHORTEST_PASS * call.spares_a_pass
        return plans[plans.index(tuple(choice.plan))] if self.force or wins else None
