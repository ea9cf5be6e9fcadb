"""The mma.sync GEMM's tiles, a rule that ranks them for a shape, and its own arguments."""

import math
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sdfast.backends.cuda.arch import REGISTERS, RESERVED_BYTES, RTX_SHARED_BYTES, Arch
from sdfast.backends.cuda.call import ceil_div
from sdfast.backends.cuda.device import Device, Launch
from sdfast.backends.cuda.gemm_problem import Problem
from sdfast.backends.cuda.sources import Kernel, divisor

# The first six fields of a plan.
TILES = (
    (256, 160, 32, 8, 1, 1),
    (128, 160, 32, 4, 1, 2),
    (128, 128, 32, 2, 2, 2),
    (128, 128, 64, 2, 2, 1),
    (128, 160, 64, 4, 1, 1),
    (128, 96, 64, 4, 1, 1),
    (128, 64, 32, 4, 1, 2),
    (128, 64, 64, 4, 1, 1),
    (128, 32, 32, 4, 1, 3),
    (64, 160, 32, 4, 1, 2),
    (64, 128, 32, 2, 2, 2),
    (64, 128, 64, 2, 2, 1),
    (64, 96, 64, 4, 1, 1),
    (64, 64, 64, 2, 2, 2),
)
SPLITS = (1, 2, 3, 4, 6, 8, 12)
MOST_STAGES = 6
MOST_HALO_STAGES = 4
MOST_HALF_SUMS = 96  # of a thread, which holds each in float32 too


class MmaPlan(NamedTuple):
    rows: int
    columns: int
    depth: int  # channels in one step of the reduction
    warps_down: int
    warps_across: int
    blocks: int  # that fit an RTX card's multiprocessor, which sets the stages for every card
    split: int  # blocks that share one tile's reduction
    halo: int  # 1 if one halo tile of the input serves all taps

    @property
    def threads(self) -> int:
        return 32 * self.warps_down * self.warps_across

    @property
    def registers(self) -> int:
        """About how many a thread takes."""
        return min(self.rows * self.columns // self.threads + 96, REGISTERS // (self.blocks * self.threads))

    @property
    @cache  # noqa: B019 (there are few plans)
    def stages(self) -> int:
        room = RTX_SHARED_BYTES // self.blocks - RESERVED_BYTES
        counts = range(1 + (MOST_HALO_STAGES if self.halo else MOST_STAGES))
        return max((count for count in counts if self.shared_bytes(count) <= room), default=0)

    def shared_bytes(self, stages: int) -> int:
        row_bytes = 2 * self.depth
        inputs = 2 * self.rows // 64 * 100 * (row_bytes + 16) if self.halo else stages * self.rows * row_bytes
        return stages * self.columns * row_bytes + inputs

    def launch(self, problem: Problem, arch: Arch) -> Launch:
        constants = {"TILE_M": self.rows, "TILE_N": self.columns, "TILE_K": self.depth, "STAGES": self.stages}
        constants |= {"WARPS_M": self.warps_down, "WARPS_N": self.warps_across, "BLOCKS_PER_SM": self.blocks}
        kernel = Kernel.of("gemm_sm80", HALOS=2 * self.halo, **constants, **problem.constants)
        grid = problem.tiles(self.rows, self.columns), self.split
        return Launch(kernel, grid, self.threads, self.shared_bytes(self.stages))

    def extras(
        self, problem: Problem, device: Device, inputs: Sequence[Tensor], weights: Sequence[Tensor]
    ) -> tuple[dict[str, Any], bytes]:
        """Its own arguments: with split K, room for each block's sums and a counter for each tile."""
        arguments: dict[str, Any] = {"split": divisor(self.split)}
        if self.split > 1:
            tiles = problem.tiles(self.rows, self.columns)
            partials = inputs[0].new_empty(tiles * self.split * self.rows * self.columns, dtype=torch.float32)
            arguments |= {"partials": partials, "arrivals": device.counters(tiles)}
        return arguments, b""


def rank_plans(problem: Problem, arch: Arch, paired: bool) -> list[MmaPlan]:
    multiprocessors = arch.multiprocessors // (1 + paired)

    def suits(plan: MmaPlan) -> bool:
        blocks = problem.tiles(plan.rows, plan.columns) * plan.split
        splits_well = problem.steps(plan.depth) >= 4 * plan.split and blocks <= 4 * multiprocessors
        narrow_enough = plan.columns < 2 * max(problem.columns, 40)
        has_registers = not problem.half_sums or plan.rows * plan.columns <= MOST_HALF_SUMS * plan.threads
        return plan.stages >= 2 and narrow_enough and has_registers and (plan.split == 1 or splits_well)

    plans = (
        MmaPlan(*tile, split, halo)
        for tile in TILES
        for split in SPLITS
        for halo in range(1 + (problem.in_cells and len(problem.channels) == 1))
    )
    return sorted(filter(suits, plans), key=lambda plan: _cycles(plan, problem, arch, multiprocessors))


def _cycles(plan: MmaPlan, problem: Problem, arch: Arch, multiprocessors: int) -> float:
    """The busiest multiprocessor's time. The constants are fitted to the times that tools/tune logs."""
    turns = ceil_div(problem.tiles(plan.rows, plan.columns) * plan.split, multiprocessors)
    together = min(turns, arch.resident(plan.shared_bytes(plan.stages), plan.threads, plan.registers))
    area, row_bytes = plan.rows * plan.columns, 2 * plan.depth
    copied = row_bytes * (plan.rows / (5 if plan.halo else 1) + plan.columns)
    read = row_bytes * (plan.rows * plan.warps_across + plan.columns * plan.warps_down)
    products = area * row_bytes / arch.mma_flops
    # Other blocks on the multiprocessor hide what a block waits for: its barrier, its copies, its fragments.
    waits = 150 + 120 / (plan.stages - 1) + 23 * products / plan.threads
    step = math.hypot(products, (copied + read) / 180) + copied / 470 + waits / together
    ending = (1650 + area / 3.8) / together
    gathering = (plan.split > 1) * (3800 + area * (plan.split + 1) / 10)
    return turns * (ceil_div(problem.steps(plan.depth), plan.split) * step + ending) + gathering
