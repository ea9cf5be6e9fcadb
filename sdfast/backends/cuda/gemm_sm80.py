"""The mma.sync GEMM's tiles, a rule that ranks them for a shape, and its own arguments."""

import math
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sdfast.backends.cuda.arch import REGISTERS, RESERVED_BYTES, RTX_SHARED_BYTES, TURING_SHARED_BYTES, Arch
from sdfast.backends.cuda.call import ceil_div
from sdfast.backends.cuda.device import Device, Launch
from sdfast.backends.cuda.gemm_problem import MEASURING_PASS, Problem
from sdfast.backends.cuda.sources import Kernel, divisor

# The first six fields of a plan.
TILES = (
    (256, 160, 32, 8, 1, 1),
    (128, 256, 32, 2, 4, 1),
    (128, 128, 32, 2, 4, 1),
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
    (64, 64, 32, 2, 2, 2),
)
# A warp takes one cell, and has four sums for each two outputs. That pays only on slow tensor cores.
WINOGRAD_TILES = ((256, 64, 32, 4, 2, 1), (128, 128, 32, 2, 4, 1))
SPLITS = (1, 2, 3, 4, 6, 8, 12)
MOST_STAGES = 6
MOST_HALO_STAGES = 4
_WINOGRAD_ADDITIONS = 110  # outputs for which a multiprocessor transforms a step's operands in a cycle


class MmaPlan(NamedTuple):
    rows: int
    columns: int
    depth: int  # channels in one step of the reduction
    warps_down: int
    warps_across: int
    blocks: int  # that fit an RTX card's multiprocessor, which sets the stages for every card
    split: int  # blocks that share one tile's reduction
    halo: int  # 1 if one halo tile of the input serves all taps
    winograd: int = 0

    @property
    def threads(self) -> int:
        return 32 * self.warps_down * self.warps_across

    @property
    def registers(self) -> int:
        """About how many a thread takes."""
        return min(
            (self.rows << self.winograd) * self.columns // self.threads + 96,
            REGISTERS // (self.blocks * self.threads),
        )

    @cache  # noqa: B019 (there are few plans)
    def stages(self, turing: bool) -> int:
        room = (
            TURING_SHARED_BYTES // self.blocks if turing else RTX_SHARED_BYTES // self.blocks - RESERVED_BYTES
        )
        most = 2 if turing else MOST_HALO_STAGES - self.winograd if self.halo else MOST_STAGES
        return max((count for count in range(1 + most) if self.shared_bytes(count) <= room), default=0)

    def shared_bytes(self, stages: int) -> int:
        row_bytes = 2 * self.depth
        inputs = 2 * self.rows // 64 * 100 * (row_bytes + 16) if self.halo else stages * self.rows * row_bytes
        return stages * (3 if self.winograd else 1) * self.columns * row_bytes + inputs

    def bypass_apart(self, problem: Problem) -> bool:
        return len(problem.channels) > 1 and bool(self.halo or problem.int8)

    def launch(self, problem: Problem, arch: Arch) -> Launch:
        stages, options = (
            self.stages(arch.turing),
            {"WINOGRAD": self.winograd, "BYPASS_APART": self.bypass_apart(problem)},
        )
        constants = {"TILE_M": self.rows, "TILE_N": self.columns, "TILE_K": self.depth, "STAGES": stages}
        constants |= {"WARPS_M": self.warps_down, "WARPS_N": self.warps_across, "BLOCKS_PER_SM": self.blocks}
        constants |= {name: 1 for name, present in options.items() if present}
        kernel = Kernel.of("gemm_sm80", HALOS=2 * self.halo, **constants, **problem.tiled(self).constants)
        return Launch(kernel, (problem.tiles(self), self.split), self.threads, self.shared_bytes(stages))

    def extras(
        self, problem: Problem, device: Device, inputs: Sequence[Tensor], weights: Sequence[Tensor]
    ) -> tuple[dict[str, Any], bytes]:
        """Its own arguments: with split K, room for each block's sums and a counter for each tile."""
        arguments: dict[str, Any] = {"split": divisor(self.split)}
        if self.split > 1:
            tiles = problem.tiles(self)
            partials = inputs[0].new_empty(tiles * self.split * self.rows * self.columns, dtype=torch.float32)
            arguments |= {"partials": partials, "arrivals": device.counters(tiles)}
        return arguments, b""


def rank_plans(problem: Problem, arch: Arch, paired: bool) -> list[MmaPlan]:
    multiprocessors = arch.multiprocessors // (1 + paired)

    def suits(plan: MmaPlan) -> bool:
        blocks = problem.tiles(plan) * plan.split
        splits_well = problem.steps(plan.depth) >= 4 * plan.split and blocks <= 4 * multiprocessors
        splits_well &= not plan.bypass_apart(problem) or problem.splits_apart(plan)
        narrow_enough = plan.columns < 2 * max(problem.columns, 40)
        # With so many sums, no registers are left for Turing's copies, or for a second loop of deep steps.
        cramped = plan.rows * plan.columns > 128 * plan.threads and (
            arch.turing or (plan.bypass_apart(problem) and plan.depth > 32)
        )
        return (
            plan.stages(arch.turing) >= 2
            and narrow_enough
            and not cramped
            and (plan.split == 1 or splits_well)
        )

    plans = [
        MmaPlan(*tile, split, halo) for tile in TILES for split in SPLITS for halo in problem.halo_choices
    ]
    plain_3x3 = problem.same_size_3x3 and problem.phases == 1 and not problem.int8
    if arch.geforce and plain_3x3 and problem.channels[0] >= 64:
        plans += [MmaPlan(*tile, split, 1, 1) for tile in WINOGRAD_TILES for split in SPLITS]
    return sorted(filter(suits, plans), key=lambda plan: _cycles(plan, problem, arch, multiprocessors))


def _cycles(plan: MmaPlan, problem: Problem, arch: Arch, multiprocessors: int) -> float:
    """The busiest multiprocessor's time. The constants are fitted to the times that tools/tune logs."""
    turns, stages = ceil_div(problem.tiles(plan) * plan.split, multiprocessors), plan.stages(arch.turing)
    together = min(turns, arch.resident(plan.shared_bytes(stages), plan.threads, plan.registers))
    area, row_bytes = plan.rows * plan.columns, 2 * plan.depth
    copied = row_bytes * (plan.rows / (5 if plan.halo else 1) + plan.columns)
    read = row_bytes * (
        plan.rows * plan.warps_across * (0.42 if plan.winograd else 1) + plan.columns * plan.warps_down
    )
    rate = arch.mma_flops * (1.5 if plan.winograd else arch.int8_speedup / 2 if problem.int8 else 1)
    products = area * row_bytes / rate + plan.winograd * area / _WINOGRAD_ADDITIONS
    # Other blocks on the multiprocessor hide what a block waits for: its barrier, its copies, its fragments.
    waits = (150 + 120 / (stages - 1)) / (3 if plan.winograd else 1) + 23 * products / plan.threads
    step = math.hypot(products, (copied + read) / 180) + copied / 470 + waits / together
    ending = (1650 + area / 3.8 + 1000 * plan.bypass_apart(problem)) / together
    steps = problem.steps(plan.depth) + plan.winograd * problem.bypass_steps(plan.depth) / 2
    others = (plan.split > 1) * (
        3800 + area * (plan.split + 1) / 10
    ) + MEASURING_PASS * problem.loses_statistics(plan)
    return turns * (math.ceil(steps / plan.split) * step + ending) + others
