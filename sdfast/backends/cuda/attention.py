"""Flash attention."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from sdfast.backends.cuda.call import HOPPER_SHARED_BYTES, VENDOR, Call, ceil_div, strided
from sdfast.backends.cuda.card import Card
from sdfast.backends.cuda.compiler import Variant

AMPERE_SHARED_BYTES = 99 << 10
LARGEST_WHOLE_HEAD = 160


class AttentionPlan(NamedTuple):
    queries: int  # in a block
    keys: int  # in a tile
    stages: int
    blocks: int = 1  # on a multiprocessor


@dataclass(eq=False)
class Attention(Call):
    x: Tensor  # the queries
    keys: Tensor
    values: Tensor
    heads: int

    @property
    def head(self) -> int:
        return self.x.shape[2] // self.heads

    @property
    def value_slice(self) -> int:
        """The part of a head that one block computes."""
        return min(self.head, 256)

    @property
    def key(self) -> str:
        return f"attention {len(self.keys)}x{self.heads} {self.x.shape[1]}x{self.keys.shape[1]} d{self.head}"

    @property
    def flops(self) -> int:
        return 4 * self.keys.numel() * self.x.shape[1]

    @property
    def bytes_moved(self) -> int:
        return self.x.nbytes + self.x[0].nbytes * len(self.keys) + 2 * self.keys.nbytes

    def run_vendor(self) -> Tensor:
        return VENDOR.attention(self.x, self.keys, self.values, self.heads)

    def plans(self, card: Card) -> list[AttentionPlan]:
        limit = HOPPER_SHARED_BYTES if card.hopper else AMPERE_SHARED_BYTES + 1024
        plans = [AttentionPlan(*tile) for tile in self._tiles(card.hopper)]
        plans = [plan for plan in plans if plan.blocks * (self._shared_bytes(plan) + 1024) <= limit]
        # Large blocks read the keys fewer times, but only enough of them keep the card busy.
        enough = 0.9 * card.multiprocessors / (1 + self.paired)
        return sorted(plans, key=lambda plan: max(enough - math.prod(self._grid(plan)), 0))

    def _tiles(self, hopper: bool) -> Sequence[tuple[int, ...]]:
        if hopper and self.head == 512:
            return [(64, 48, 2)]
        if self.head % 8 or self.head > LARGEST_WHOLE_HEAD:
            return []
        narrow, prompt = self.head <= 48, 64 < self.keys.shape[1] <= 80  # a prompt's 77 keys fit one tile
        if not hopper:
            keys = 32 if self.head > 128 else 80 if prompt else 64
            return [(queries, keys, 2) for queries in ((128, 64) if narrow else (64,))]
        if prompt:
            return [(128, 80, 2, 2 if self.head <= 80 else 1), (64, 80, 2)]
        if narrow:
            return [(256, 64, 4), (128, 64, 4, 2), (64, 64, 3, 2)]
        return [(128, 128, 3), (128, 64, 3), (64, 128, 2), (64, 64, 4)]

    def variant(self, card: Card, plan: AttentionPlan) -> Variant:
        tile: dict[str, Any] = {"HEAD": self.head, "VALUES": self.value_slice, "STAGES": plan.stages}
        tile |= {"QUERY_TILE": plan.queries, "KEY_TILE": plan.keys}
        sum_column = int(card.hopper and self.head <= 48 and plan.keys != 80)
        tile |= {"SUM_COLUMN": sum_column}
        if not card.hopper:
            return self._variant("attention_sm80", **tile)
        sums = self.value_slice + 8 * sum_column
        return self._variant("attention_sm90", (plan.keys, sums), BLOCKS_PER_SM=plan.blocks, **tile)

    def run(self, card: Card, plan: AttentionPlan) -> Tensor:
        inputs = [strided(x) for x in (self.x, self.keys, self.values)]
        output = self.x.new_empty(len(self.keys), *self.x.shape[1:])
        arguments = {
            "inputs": inputs,
            "output": output,
            "batch_strides": [x.stride(0) for x in inputs],
            "token_strides": [x.stride(1) for x in inputs],
            "query_batch": len(self.x),
            "queries": self.x.shape[1],
            "keys": self.keys.shape[1],
            "heads": self.heads,
            "scale": math.log2(math.e) / math.sqrt(self.head),
        }
        threads = 2 * plan.queries + 128 if card.hopper else 128
        variant, grid = self.variant(card, plan), self._grid(plan)
        card.launch(variant, arguments, grid, threads, shared_bytes=self._shared_bytes(plan))
        return output

    def _grid(self, plan: AttentionPlan) -> tuple[int, int, int]:
        return ceil_div(self.x.shape[1], plan.queries), self.x.shape[2] // self.value_slice, len(self.keys)

    def _shared_bytes(self, plan: AttentionPlan) -> int:
        key_row, value_row = (128 * ceil_div(columns, 64) for columns in (self.head, self.value_slice))
        return plan.queries * key_row + plan.stages * (plan.keys * (key_row + value_row) + 16)
