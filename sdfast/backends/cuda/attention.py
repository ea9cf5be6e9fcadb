"""Flash attention."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from sdfast.backends.cuda import tensor_maps
from sdfast.backends.cuda.call import HOPPER_SHARED_BYTES, VENDOR, Call, ceil_div, hopper_blocks, strided
from sdfast.backends.cuda.card import Card
from sdfast.backends.cuda.compiler import Variant

AMPERE_SHARED_BYTES = 99 << 10
LARGEST_WHOLE_HEAD = 160


class AttentionPlan(NamedTuple):
    queries: int  # in a block
    keys: int  # in a tile
    stages: int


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
        return f"attention {len(self.x)}x{self.heads} {self.x.shape[1]}x{self.keys.shape[1]} d{self.head}"

    @property
    def flops(self) -> int:
        return 4 * self.x.numel() * self.keys.shape[1]

    @property
    def bytes_moved(self) -> int:
        return 2 * (self.x.nbytes + self.keys.nbytes)

    def run_vendor(self) -> Tensor:
        return VENDOR.attention(self.x, self.keys, self.values, self.heads)

    def plans(self, card: Card) -> list[AttentionPlan]:
        if card.hopper and self.head == 512:
            return [AttentionPlan(64, 48, 2), AttentionPlan(64, 32, 3)]
        if self.head % 8 or self.head > LARGEST_WHOLE_HEAD:
            return []
        few_keys = 64 < self.keys.shape[1] <= 80  # a prompt's 77 fit one tile
        if not card.hopper:
            keys = 32 if self.head > 128 else 80 if few_keys else 64
            plans = [AttentionPlan(queries, keys, 2) for queries in ((128, 64) if self.head <= 48 else (64,))]
        elif few_keys:
            plans = [AttentionPlan(queries, 80, 2) for queries in (128, 64, 256)]
        elif self.head <= 48:
            plans = [
                AttentionPlan(*tile)
                for tile in (
                    (256, 64, 4),
                    (128, 64, 4),
                    (64, 64, 3),
                    (192, 128, 3),
                    (128, 128, 3),
                    (64, 128, 2),
                )
            ]
        else:
            plans = [
                AttentionPlan(*tile)
                for tile in ((128, 128, 3), (128, 64, 3), (64, 128, 2), (64, 64, 4), (64, 64, 2))
            ]
        limit = HOPPER_SHARED_BYTES - 1024 if card.hopper else AMPERE_SHARED_BYTES
        plans = [p for p in plans if self._shared_bytes(p) <= limit and (p.queries < 256 or self.head <= 48)]
        # Large blocks read the keys fewer times, but only enough of them keep the card busy.
        return sorted(
            plans, key=lambda plan: max(0.9 * card.multiprocessors - math.prod(self._grid(plan)), 0)
        )

    def variant(self, card: Card, plan: AttentionPlan) -> Variant:
        tile: dict[str, Any] = {"HEAD": self.head, "VALUES": self.value_slice, "STAGES": plan.stages}
        tile |= {"QUERY_TILE": plan.queries, "KEY_TILE": plan.keys}
        if not card.hopper:
            return self._variant("attention_sm80", **tile)
        registers = 8 * ceil_div(3 * plan.keys // 4 + self.value_slice // 2 + 16, 8)
        blocks = hopper_blocks(self._shared_bytes(plan), plan.queries // 16 + 1, registers)
        return self._variant("attention_sm90", (plan.keys, self.value_slice), BLOCKS_PER_SM=blocks, **tile)

    def run(self, card: Card, plan: AttentionPlan) -> Tensor:
        inputs = [strided(x) for x in (self.x, self.keys, self.values)]
        output = self.x.new_empty(self.x.shape)
        arguments = {
            "inputs": inputs,
            "output": output,
            "batch_strides": [x.stride(0) for x in inputs],
            "token_strides": [x.stride(1) for x in inputs],
            "queries": self.x.shape[1],
            "keys": self.keys.shape[1],
            "heads": self.heads,
            "scale": math.log2(math.e) / math.sqrt(self.head),
        }
        maps = (
            tensor_maps.tiles(x.unflatten(2, (self.heads, -1)).transpose(1, 2), 1, 1, rows)
            for x, rows in zip(inputs, (plan.queries, plan.keys, plan.keys), strict=True)
        )
        card.launch(
            self.variant(card, plan),
            arguments,
            self._grid(plan),
            2 * plan.queries + 32 if card.hopper else 128,
            shared_bytes=self._shared_bytes(plan),
            maps=b"".join(maps) if card.hopper else b"",
        )
        return output

    def _grid(self, plan: AttentionPlan) -> tuple[int, int, int]:
        batch, queries, width = self.x.shape
        return ceil_div(queries, plan.queries), width // self.value_slice, batch

    def _shared_bytes(self, plan: AttentionPlan) -> int:
        key_row, value_row = (128 * ceil_div(columns, 64) for columns in (self.head, self.value_slice))
        return plan.queries * key_row + plan.stages * (plan.keys * (key_row + value_row) + 16)
