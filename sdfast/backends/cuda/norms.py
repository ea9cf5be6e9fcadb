"""GroupNorm and LayerNorm."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor

from sdfast.backends.cuda import moments
from sdfast.backends.cuda.call import VENDOR, Call, ceil_div, dense
from sdfast.backends.cuda.card import Card
from sdfast.backends.cuda.compiler import Variant
from sdfast.backends.weights import Norm


class GroupNormPlan(NamedTuple):
    threads: int
    slab: int  # channels in a block
    chunks: int  # blocks that share a slab's pixels
    kernels: int  # 2 if measuring and applying are launched apart, 0 if moments stand in for measuring


@dataclass(eq=False)
class GroupNorm(Call):
    parts: Sequence[Tensor]
    norm: Norm
    silu: bool = False

    def __post_init__(self) -> None:
        self.x = self.parts[0]
        self.channels = len(self.norm.weight)
        self.group = self.channels // self.norm.groups
        self.pixels = self.x.shape[1] * self.x.shape[2]
        self.moments = [moments.of(part) for part in self.parts]
        self.measured = self.group % 2 == 0 and all(sums is not None for sums in self.moments)

    @property
    def key(self) -> str:
        shape = f"{len(self.x)}x{self.pixels} {self.channels}/{self.norm.groups}"
        return f"group_norm {shape}" + " silu" * self.silu + " moments" * self.measured

    @property
    def bytes_moved(self) -> int:
        return 2 * sum(part.nbytes for part in self.parts)

    def run_vendor(self) -> Tensor:
        return VENDOR.group_norm(self.parts, self.norm, silu=self.silu)

    def plans(self, card: Card) -> list[GroupNormPlan]:
        narrowest = math.lcm(self.group, 8)
        if narrowest > 1024 or any(part.shape[-1] % 8 for part in self.parts):
            return []
        slabs = [narrowest << i for i in range(5) if self.channels % (narrowest << i) == 0]
        slabs = [slab for slab in slabs if slab >= 32][:2] or slabs[-1:]  # rows of at least two sectors

        def strips(slab: int) -> int:
            return len(self.x) * self.channels // slab

        def cycles(plan: GroupNormPlan) -> float:
            vectors = ceil_div(self.pixels, plan.chunks) * plan.slab / 8
            rounds = math.ceil(vectors / (8 * plan.threads))
            turns = ceil_div(strips(plan.slab) * plan.chunks, card.multiprocessors)
            joining = 3000 if plan.kernels == 2 else 500 * plan.chunks * (plan.kernels == 1)
            return (turns * vectors + 1000 * rounds) * (1 + (plan.kernels > 0) / 2) + joining + plan.threads

        plans = set()
        for threads, slab in product((256, 512), slabs):
            plans |= {
                GroupNormPlan(threads, slab, size, 1) for size in (1, 2, 4, 8)[: 4 if card.hopper else 1]
            }
            for blocks in (1, 2, 4):
                chunks = max(blocks * card.multiprocessors // strips(slab), 1)
                plans.add(GroupNormPlan(threads, slab, chunks, 0 if self.measured else 2))
        return sorted(sorted(plan for plan in plans if plan.chunks <= self.pixels), key=cycles)

    def variant(self, card: Card, plan: GroupNormPlan) -> Variant:
        vectors = ceil_div(self.pixels, plan.chunks * (plan.threads // (plan.slab // 8)))
        shape = {"GROUP": self.group, "SLAB": plan.slab, "UNIT": math.gcd(self.group, 8)}
        held = next((count for count in (2, 4, 6) if count >= vectors), 8)
        return self._variant("group_norm", (), KERNELS=plan.kernels, THREADS=plan.threads, HELD=held, **shape)

    def run(self, card: Card, plan: GroupNormPlan) -> Tensor:
        output = self.x.new_empty(*self.x.shape[:3], self.channels)
        arguments = {
            "inputs": [dense(part) for part in self.parts],
            "weight": dense(self.norm.weight),
            "bias": dense(self.norm.bias),
            "output": output,
            "first_channels": self.x.shape[-1],
            "channels": self.channels,
            "pixels": self.pixels,
            "chunk_pixels": ceil_div(self.pixels, plan.chunks),
            "silu": self.silu,
            "eps": self.norm.eps,
        }
        variant, grid = self.variant(card, plan), (plan.chunks, self.channels // plan.slab, len(self.x))
        if plan.kernels == 0:
            arguments["moments"] = self.moments
            card.launch(variant, arguments, grid, plan.threads, entry="group_norm_from_moments")
        elif plan.kernels == 1:
            card.launch(variant, arguments, grid, plan.threads, cluster=plan.chunks)
        else:
            arguments["partials"] = output.new_empty(
                len(self.x), self.norm.groups, plan.chunks, 2, dtype=torch.float32
            )
            card.launch(variant, arguments, grid, plan.threads, entry="group_norm_measure")
            card.launch(variant, arguments, grid, plan.threads, entry="group_norm_apply")
        return output


class LayerNormPlan(NamedTuple):
    threads: int
    lanes: int  # that share a row


@dataclass(eq=False)
class LayerNorm(Call):
    x: Tensor
    norm: Norm

    @property
    def key(self) -> str:
        return f"layer_norm {self.x.shape[:-1].numel()} {self.x.shape[-1]}"

    @property
    def bytes_moved(self) -> int:
        return 2 * self.x.nbytes

    def run_vendor(self) -> Tensor:
        return VENDOR.layer_norm(self.x, self.norm)

    def plans(self, card: Card) -> list[LayerNormPlan]:
        channels = self.x.shape[-1]
        if channels % 8 or channels > 2048:  # a row must fit a warp's registers
            return []
        lanes = next((lanes for lanes in (4, 8, 16) if 5 * 8 * lanes >= channels), 32)
        return [LayerNormPlan(128, lanes), LayerNormPlan(64, lanes), LayerNormPlan(128, min(2 * lanes, 32))]

    def variant(self, card: Card, plan: LayerNormPlan) -> Variant:
        return self._variant("layer_norm", CHANNELS=self.x.shape[-1], LANES=plan.lanes, THREADS=plan.threads)

    def run(self, card: Card, plan: LayerNormPlan) -> Tensor:
        rows, output = self.x.shape[:-1].numel(), self.x.new_empty(self.x.shape)
        arguments = {
            "input": dense(self.x),
            "weight": dense(self.norm.weight),
            "bias": dense(self.norm.bias),
            "output": output,
            "rows": rows,
            "eps": self.norm.eps,
        }
        card.launch(
            self.variant(card, plan), arguments, [ceil_div(rows, plan.threads // plan.lanes)], plan.threads
        )
        return output
