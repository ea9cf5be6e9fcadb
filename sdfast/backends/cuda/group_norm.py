"""GroupNorm, with the SiLU that follows it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any, NamedTuple

import torch

from sdfast.backends.contracts import check_group_norm
from sdfast.backends.cuda.arch import Arch
from sdfast.backends.cuda.call import VENDOR, Call, Layout, ceil_div
from sdfast.backends.cuda.device import Device, Launch
from sdfast.backends.cuda.sources import Kernel
from sdfast.backends.operands import Activation, Norm

# By the number of passes that measure the image: the first takes its producer's statistics instead.
_ENTRIES = (["group_norm_from_statistics"], ["group_norm"], ["group_norm_measure", "group_norm_apply"])


class GroupNormPlan(NamedTuple):
    threads: int
    slab: int  # channels in a block
    chunks: int  # blocks that share a slab's pixels
    kernels: int  # 2 if measuring and applying are launched apart, 0 if statistics stand in for measuring
    held: int  # vectors that a thread has in flight


@dataclass(eq=False)
class GroupNorm(Call):
    parts: Sequence[Activation]  # one or two images [batch, height, width, channels], side by side
    norm: Norm
    silu: bool = False

    def __post_init__(self) -> None:
        check_group_norm(self.parts, self.norm)
        layout = Layout("group_norm", self.norm.weight)
        layout.packed(self.norm)
        for part in self.parts:
            layout.dense("the input", part.tensor)
            layout.dense("the group statistics", part.group_statistics)
        self.images, height, width, _ = self.parts[0].tensor.shape
        self.pixels, self.channels = height * width, len(self.norm.weight)
        self.group = self.channels // self.norm.groups
        self.measured = self.group % 2 == 0 and all(part.group_statistics is not None for part in self.parts)

    @property
    def shape(self) -> str:
        shape = f"{self.images}x{self.pixels} {self.channels}/{self.norm.groups}"
        return f"group_norm {shape}" + " silu" * self.silu + " measured" * self.measured

    @property
    def bytes_moved(self) -> int:
        return 4 * self.images * self.pixels * self.channels

    def run_vendor(self) -> Any:
        return VENDOR.group_norm(self.parts, self.norm, silu=self.silu)

    def plans(self, arch: Arch) -> list[GroupNormPlan]:
        narrowest = math.lcm(self.group, 8)
        if narrowest > 1024 or any(part.tensor.shape[-1] % 8 for part in self.parts):
            return []
        slabs = [narrowest << i for i in range(5) if self.channels % (narrowest << i) == 0]
        slabs = [slab for slab in slabs if slab >= 32][:2] or slabs[-1:]  # rows of at least two sectors

        def strips(slab: int) -> int:
            return self.images * self.channels // slab

        def cycles(plan: GroupNormPlan) -> float:
            """The constants are fitted to the times that tools/tune logs."""
            vectors = ceil_div(self.pixels, plan.chunks) * plan.slab / 8
            turns = ceil_div(strips(plan.slab) * plan.chunks, arch.multiprocessors)
            waves = max(turns * plan.threads / (390 if plan.held == 4 else 290), 1)
            waiting = 1080 * math.ceil(vectors / (plan.held * plan.threads)) * waves
            moving = (turns * vectors * (1 + 34 / plan.slab) + waiting) * (1.4 if plan.kernels else 1)
            statistics = turns * self.pixels * plan.slab / plan.threads / 4
            joining = (statistics, 1270 * plan.chunks, 6700)[plan.kernels]
            return moving + joining + 8.7 * plan.threads + 33 * plan.held

        plans = set()
        for threads, slab, held in product((256, 512), slabs, (4, 8)):
            plans |= {
                GroupNormPlan(threads, slab, size, 1, held)
                for size in (1, 2, 4, 8)[: 4 if arch.clusters else 1]
            }
            for blocks in (1, 2, 4):
                chunks = min(max(blocks * arch.multiprocessors // strips(slab), 1), self.pixels)
                plans.add(GroupNormPlan(threads, slab, chunks, 0 if self.measured else 2, held))
        return sorted(sorted(plan for plan in plans if plan.chunks <= self.pixels), key=cycles)

    def launch(self, arch: Arch, plan: GroupNormPlan) -> Launch:
        shape = {"GROUP": self.group, "SLAB": plan.slab, "UNIT": math.gcd(self.group, 8)}
        kernel = Kernel.of("group_norm", KERNELS=plan.kernels, THREADS=plan.threads, HELD=plan.held, **shape)
        grid = plan.chunks, self.channels // plan.slab, self.images
        return Launch(kernel, grid, plan.threads, cluster=plan.chunks if plan.kernels == 1 else 1)

    def run(self, device: Device, plan: GroupNormPlan) -> Any:
        first = self.parts[0].tensor
        self._launch(device, plan, output=(output := first.new_empty(*first.shape[:3], self.channels)))
        return output

    def _launch(self, device: Device, plan: GroupNormPlan, **outputs: Any) -> None:
        first, (weight, bias) = self.parts[0].tensor, self.norm.packed
        arguments = outputs | {
            "inputs": [part.tensor for part in self.parts],
            "statistics": [part.group_statistics for part in self.parts],
            "weight": weight,
            "bias": bias,
            "bands": [0 if x is None else x.shape[1] for _, x, _ in self.parts],
            "first_channels": first.shape[-1],
            "channels": self.channels,
            "pixels": self.pixels,
            "chunk_pixels": ceil_div(self.pixels, plan.chunks),
            "silu": self.silu,
            "eps": self.norm.eps,
        }
        if plan.kernels == 2:
            arguments["partials"] = first.new_empty(
                self.images, self.norm.groups, plan.chunks, 2, dtype=torch.float32
            )
        for entry in _ENTRIES[plan.kernels]:
            device.launch(self.launch(device.arch, plan)._replace(entry=entry), arguments)
