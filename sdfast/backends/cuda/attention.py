"""Flash attention."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from sdfast.backends import int8
from sdfast.backends.contracts import check_attention
from sdfast.backends.cuda.arch import Arch
from sdfast.backends.cuda.attention_plans import (
    LARGEST_WHOLE_HEAD,
    PROMPT_TILE,
    VAE_HEAD,
    AttentionPlan,
    MmaPlan,
    WgmmaPlan,
)
from sdfast.backends.cuda.call import VENDOR, Call, Layout, ceil_div
from sdfast.backends.cuda.device import Device, Launch
from sdfast.backends.cuda.sources import Kernel


@dataclass(eq=False)
class Attention(Call):
    queries: Tensor  # [batch or a divisor of it, queries, heads * head]
    keys: Tensor  # [batch, keys, heads * head], as are the values. All three may be slices of wider rows
    values: Tensor
    heads: int
    int8: bool = False  # whether the queries and the keys are rounded, which only mma.sync does

    def __post_init__(self) -> None:
        check_attention(self.queries, self.keys, self.values, self.heads)
        layout = Layout("attention", self.queries)
        for operand, x in (("the query", self.queries), ("the key", self.keys), ("the value", self.values)):
            layout.rows(operand, x)

    @property
    def head(self) -> int:
        return self.queries.shape[2] // self.heads

    @property
    def shape(self) -> str:
        batch, keys, _ = self.keys.shape
        return (
            f"attention {batch}x{self.heads} {self.queries.shape[1]}x{keys} d{self.head}"
            + " int8" * self.int8
        )

    @property
    def flops(self) -> int:
        return 4 * self.keys.numel() * self.queries.shape[1]

    @property
    def bytes_moved(self) -> int:
        return self.queries.nbytes + self.queries[0].nbytes * len(self.keys) + 2 * self.keys.nbytes

    def run_vendor(self) -> Tensor:
        return VENDOR.attention(self.queries, self.keys, self.values, self.heads, self.int8)

    def plans(self, arch: Arch) -> list[AttentionPlan]:
        head = self.head
        if head % 8 or (head > LARGEST_WHOLE_HEAD and head != VAE_HEAD):
            return []
        kind = WgmmaPlan if arch.wgmma else MmaPlan
        plans: list[AttentionPlan] = [*kind.candidates(head, 64 < self.keys.shape[1] <= PROMPT_TILE, arch)]
        if self.int8:
            plans = [
                each._replace(int8=1, blocks=min(each.blocks, 3))
                for each in plans
                if isinstance(each, MmaPlan) and each.stage_keys == int8.KEY_TILE
            ]
        plans = [plan for plan in plans if plan.shared_bytes(head) <= arch.room(plan.blocks)]
        multiprocessors = arch.multiprocessors // (1 + self.paired)

        def work(plan: AttentionPlan) -> float:
            """Of the busiest multiprocessor, to which reading a block's keys is like 30 more queries."""
            return ceil_div(math.prod(self._grid(plan)), multiprocessors) * (plan.queries + 30)

        return sorted(plans, key=work)

    def launch(self, arch: Arch, plan: AttentionPlan) -> Launch:
        return Launch(plan.kernel(self.head), self._grid(plan), plan.threads, plan.shared_bytes(self.head))

    def run(self, device: Device, plan: AttentionPlan) -> Tensor:
        keys, scales = self._quantise_keys(device) if self.int8 else (self.keys, None)
        inputs = self.queries, keys, self.values
        output = self.queries.new_empty(len(self.keys), *self.queries.shape[1:])
        arguments = {
            "inputs": inputs,
            "output": output,
            "key_scales": scales,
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

    def _quantise_keys(self, device: Device) -> tuple[Tensor, Tensor]:
        """The keys, with two values in each half, and their scales."""
        (batch, count, _), padded = self.keys.shape, 16 * ceil_div(self.head, 16)
        grid = ceil_div(count, int8.KEY_TILE), self.heads, batch
        keys = self.keys.new_empty(batch, count, self.heads * padded // 2)
        scales = self.keys.new_empty(grid[::-1], dtype=torch.float32)
        arguments = {"input": self.keys, "output": keys, "scales": scales, "keys": count}
        arguments |= {"batch_stride": self.keys.stride(0), "token_stride": self.keys.stride(1)}
        device.launch(Launch(Kernel.of("quantise_keys", HEAD=self.head), grid, 2 * padded), arguments)
        return keys, scales

    def _grid(self, plan: AttentionPlan) -> tuple[int, int, int]:
        _, queries, width = self.queries.shape
        return ceil_div(queries, plan.queries), width // plan.values(self.head), len(self.keys)
