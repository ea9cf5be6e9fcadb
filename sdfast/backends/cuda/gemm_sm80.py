"""The mma.sync GEMM's tiles, a rule that ranks them for a shape, and its own arguments."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sdfast.backends.cuda.arch import Arch
from sdfast.backends.cuda.call import ceil_div
from sdfast.backends.cuda.device import Device, Launch
from sdfast.backends.cuda.gemm_problem import Problem
from sdfast.backends.cuda.sources import Kernel

TILES = ((128, 160), (128, 128), (128, 64), (64, 128), (64, 64), (128, 32))
SPLITS = (1, 2, 3, 4, 6, 8)
STAGES = 4


class MmaPlan(NamedTuple):
    rows: int
    columns: int
    depth: int  # channels in one step of the reduction
    split: int  # blocks that share one tile's reduction
    halo: int  # 1 if one halo tile of the input serves all taps

    @property
    def warps_across(self) -> int:
        return 2 if self.columns in (self.rows, 128) else 1

    @property
    def shared_bytes(self) -> int:
        return STAGES * 2 * self.depth * (self.rows + self.columns)

    def launch(self, problem: Problem, arch: Arch) -> Launch:
        constants = {"TILE_M": self.rows, "TILE_N": self.columns, "TILE_K": self.depth, "STAGES": STAGES}
        constants |= {"WARPS_N": self.warps_across, "SPLIT": self.split, "HALOS": 0}
        kernel = Kernel.of("gemm_sm80", **constants, **problem.epilogue_constants)
        return Launch(kernel, (problem.tiles(self.rows, self.columns), self.split), 128, self.shared_bytes)

    def extras(
        self, problem: Problem, device: Device, inputs: Sequence[Tensor], weights: Sequence[Tensor]
    ) -> tuple[dict[str, Any], bytes]:
        """Its own arguments: with split K, room for each block's sums and a counter for each tile."""
        if self.split == 1:
            return {}, b""
        tiles = problem.tiles(self.rows, self.columns)
        partials = inputs[0].new_empty(tiles * self.split * self.rows * self.columns, dtype=torch.float32)
        return {"partials": partials, "arrivals": device.counters(tiles)}, b""


def rank_plans(problem: Problem, arch: Arch, paired: bool) -> list[MmaPlan]:
    def cycles(plan: MmaPlan) -> float:
        turns = ceil_div(
            problem.tiles(plan.rows, plan.columns) * plan.split, arch.multiprocessors // (1 + paired)
        )
        area, blocks = plan.rows * plan.columns, min(turns, arch.shared_bytes // (plan.shared_bytes + 1024))
        step = max(area / 23, 2.1 * (plan.rows + plan.columns), 100 / blocks)
        ending = area / 3.7 / blocks + (plan.split > 1) * area / 5.4
        return turns * (ceil_div(problem.steps(plan.depth), plan.split) * step + ending)

    def suits(plan: MmaPlan) -> bool:
        blocks = problem.tiles(plan.rows, plan.columns) * plan.split
        splits_well = problem.steps(plan.depth) >= 2 * plan.split and blocks <= 4 * arch.multiprocessors
        fits = plan.columns < 160 or (plan.split == 1 and not problem.activated)
        return fits and plan.columns < 2 * max(problem.columns, 40) and (plan.split == 1 or splits_well)

    return sorted(
        filter(suits, (MmaPlan(*tile, 32, split, 0) for tile in TILES for split in SPLITS)), key=cycles
    )
