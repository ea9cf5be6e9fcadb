"""Flash attention."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from sdfast.backends.contracts import check_attention
from sdfast.backends.cuda.arch import Arch
from sdfast.backends.cuda.call import VENDOR, Call, Layout, ceil_div
from sdfast.backends.cuda.device import Device, Launch
from sdfast.backends.cuda.sources import Kernel

LARGEST_WHOLE_HEAD = 160


class AttentionPlan(NamedTuple):
    queries: int  # in a block
    keys: int  # in a tile
    stages: int
    blocks: int = 1  # on a multiprocessor


@dataclass(eq=False)
class Attention(Call):
    queries: Tensor  # [batch or a divisor of it, queries, heads * head]
    keys: Tensor  # [batch, keys, heads * head], as are the values. All three may be slices of wider rows
    values: Tensor
    heads: int

    def __post_init__(self) -> None:
        check_attention(self.queries, self.keys, self.values, self.heads)
        layout = Layout("attention", self.queries)
        for operand, x in (("the query", self.queries), ("the key", self.keys), ("the value", self.values)):
            layout.rows(operand, x)

    @property
    def head(self) -> int:
        return self.queries.shape[2] // self.heads

    @property
    def value_slice(self) -> int:
        """The part of a head that one block computes."""
        return min(self.head, 256)

    @property
    def shape(self) -> str:
        batch, keys, _ = self.keys.shape
        return f"attention {batch}x{self.heads} {self.queries.shape[1]}x{keys} d{self.head}"

    @property
    def flops(self) -> int:
        return 4 * self.keys.numel() * self.queries.shape[1]

    @property
    def bytes_moved(self) -> int:
        return self.queries.nbytes + self.queries[0].nbytes * len(self.keys) + 2 * self.keys.nbytes

    def run_vendor(self) -> Tensor:
        return VENDOR.attention(self.queries, self.keys, self.values, self.heads)

    def plans(self, arch: Arch) -> list[AttentionPlan]:
        plans = [AttentionPlan(*tile) for tile in self._tiles(arch.wgmma)]
        plans = [plan for plan in plans if self._shared_bytes(plan) <= arch.room(plan.blocks)]
        # Large blocks read the keys fewer times, but only enough of them keep the card busy.
        enough = 0.9 * arch.multiprocessors / (1 + self.paired)
        return sorted(plans, key=lambda plan: max(enough - math.prod(self._grid(plan)), 0))

    def _tiles(self, wgmma: bool) -> Sequence[tuple[int, ...]]:
        if wgmma and self.head == 512:
            return [(64, 48, 2)]
        if self.head % 8 or self.head > LARGEST_WHOLE_HEAD:
            return []
        narrow, prompt = self.head <= 48, 64 < self.keys.shape[1] <= 80  # a prompt's 77 keys fit one tile
        if not wgmma:
            keys = 32 if self.head > 128 else 80 if prompt else 64
            return [(queries, keys, 2) for queries in ((128, 64) if narrow else (64,))]
        if prompt:
            return [(128, 80, 2, 2 if self.head <= 80 else 1), (64, 80, 2)]
        if narrow:
            return [(256, 64, 4), (128, 64, 4, 2), (64, 64, 3, 2)]
        return [(128, 128, 3), (128, 64, 3), (64, 128, 2), (64, 64, 4)]

    def launch(self, arch: Arch, plan: AttentionPlan) -> Launch:
        sum_column = int(arch.wgmma and self.head <= 48 and plan.keys != 80)
        constants = {"HEAD": self.head, "VALUES": self.value_slice, "SUM_COLUMN": sum_column}
        constants |= {"QUERY_TILE": plan.queries, "KEY_TILE": plan.keys, "STAGES": plan.stages}
        if arch.wgmma:
            widths = {"WGMMA_WIDTH_KEYS": plan.keys, "WGMMA_WIDTH_SUMS": self.value_slice + 8 * sum_column}
            kernel = Kernel.of("attention_sm90", BLOCKS_PER_SM=plan.blocks, **widths, **constants)
            threads = 2 * plan.queries + 128
        else:
            kernel, threads = Kernel.of("attention_sm80", **constants), 128
        return Launch(kernel, self._grid(plan), threads, self._shared_bytes(plan))

    def run(self, device: Device, plan: AttentionPlan) -> Tensor:
        inputs = self.queries, self.keys, self.values
        output = self.queries.new_empty(len(self.keys), *self.queries.shape[1:])
        arguments = {
            "inputs": inputs,
            "output": output,
            "batch_strides": [x.stride(0) for x in inputs],
            "token_strides": [x.stride(1) for x in inputs],
            "query_batch": len(self.queries),
            "queries": self.queries.shape[1],
            "keys": self.keys.shape[1],
            "heads": self.heads,
            "scale": math.log2(math.e) / math.sqrt(self.head),
        }
        device.launch(self.launch(device.arch, plan), arguments)
        return output

    def _grid(self, plan: AttentionPlan) -> tuple[int, int, int]:
        return (
            ceil_div(self.queries.shape[1], plan.queries),
            self.queries.shape[2] // self.value_slice,
            len(self.keys),
        )

    def _shared_bytes(self, plan: AttentionPlan) -> int:
        key_row, value_row = (128 * ceil_div(columns, 64) for columns in (self.head, self.value_slice))
        return plan.queries * key_row + plan.stages * (plan.keys * (key_row + value_row) + 16)
