"""The wgmma GEMM's tiles, a rule that ranks them for a shape, and its own arguments."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from sdfast.backends.cuda import tensor_maps
from sdfast.backends.cuda.arch import Arch
from sdfast.backends.cuda.attention_plans import PROMPT_TILE
from sdfast.backends.cuda.call import ceil_div
from sdfast.backends.cuda.device import Device, Launch
from sdfast.backends.cuda.filters import in_order, reordered
from sdfast.backends.cuda.gemm_problem import MEASURING_PASS, Problem
from sdfast.backends.cuda.sources import Kernel

# Rows, columns, and blocks on a multiprocessor.
TILES = (
    *((128, columns, 1) for columns in (256, 192, 160, 128, 96, 64)),
    *((64, columns, 1) for columns in (160, 128, 96, 64, 32)),
    *((192, columns, 1) for columns in (160, 128)),
    (256, 128, 1),
    (256, 64, 1),
    *((128, columns, 2) for columns in (64, 32)),
    *((64, columns, 2) for columns in (160, 128, 96, 64)),
)
PING_PONG_TILES = ((128, 160, 1), (128, 128, 1))
# These hold whole heads of SD 1.5. Those of 64 channels need a narrower tile, which loses what fusing gains.
ATTENDING_TILES = ((128, 160, 1), (64, 160, 1))
SPLITS = (1, 2, 3, 4, 6, 8)
DEPTH = 64  # channels in one step of the reduction
HALO_BYTES = 13 << 10
MOST_STAGES = 12
MOST_REGISTERS = 232
PANEL = 40  # channels of a prompt's keys and values in one stage


class WgmmaPlan(NamedTuple):
    rows: int
    columns: int
    blocks: int  # on a multiprocessor
    split: int  # blocks of a cluster that share one tile's reduction
    halo: int  # 1 if one halo tile of the input serves all taps
    ping_pong: int  # 1 if two warpgroups take whole tiles in turn

    @property
    def depth(self) -> int:
        return DEPTH

    @property
    def warps_across(self) -> int:
        return 1

    def launch(self, problem: Problem, arch: Arch) -> Launch:
        problem = problem.tiled(self)
        constants = {
            "TILE_M": self.rows,
            "TILE_N": self.columns,
            "TILE_K": DEPTH,
            "WGMMA_WIDTH": self.columns,
        }
        constants |= {"STAGES": self.stages(problem, arch), "SPLIT": self.split, "HALOS": self.halos(problem)}
        constants |= {"REGISTERS": self.registers, "PING_PONG": self.ping_pong}
        if _bypass_apart(problem):
            constants |= {"BYPASS_APART": 1}
        if problem.head:
            constants |= {"HEAD": problem.head, "WGMMA_WIDTH_KEYS": PROMPT_TILE, "WGMMA_WIDTH_PANEL": PANEL}
        grid = self.split, self.runs(problem, arch)
        shared_bytes = self.stages(problem, arch) * self._stage_bytes + self._other_bytes(problem)
        kernel = Kernel.of("gemm_sm90", **constants, **problem.constants)
        return Launch(kernel, grid, self.threads, shared_bytes, cluster=self.split)

    def extras(
        self, problem: Problem, device: Device, inputs: Sequence[Tensor], weights: Sequence[Tensor]
    ) -> tuple[dict[str, Any], bytes]:
        """Its own arguments, and the kernel's `struct Maps`."""
        arguments: dict[str, Any] = self._run_order(problem, device.arch)
        if self.halo:
            input_maps = [
                tensor_maps.tiles(x, 1, side, side) for x, side in zip(inputs, (10, 8, 8), strict=False)
            ]
        else:
            rows = inputs[: len(problem.channels)]
            input_maps = [tensor_maps.tiles(x.view(-1, x.shape[-1]), self.rows) for x in rows]
        if not (self.halo or problem.pointwise):
            taps = (3, 3) if problem.phases > 1 else problem.taps  # each phase reads 2x2 of the same windows
            input_maps[0] = tensor_maps.windows(inputs[0], self.rows, taps, problem.stride, problem.padding)
        if problem.head:
            input_maps += [tensor_maps.tiles(x[:, None], 1, 1, PROMPT_TILE) for x in inputs[1:]]
            arguments |= {"keys": inputs[1].shape[1], "logit_scale": math.log2(math.e) / problem.head**0.5}
            blocks = list(map(in_order, weights))
        else:
            blocks = [reordered(w, problem.geglu) for w in weights]
        weight_maps = [tensor_maps.tiles(w, self.columns // 32, 4, 4, 2) for w in blocks]
        unused = [tensor_maps.UNUSED] * 2
        return arguments, b"".join((input_maps + unused)[:3] + (weight_maps + unused)[:2])

    def _run_order(self, problem: Problem, arch: Arch) -> dict[str, int]:
        length, runs = self.run_length(problem, arch), self.runs(problem, arch)
        spacing, stride = (1, runs) if interleaves(problem) else (length, 1)
        return {"run_spacing": spacing, "run_stride": stride, "run_span": length * stride}

    @property
    def wide(self) -> bool:
        """Whether the warps that multiply borrow registers from a warpgroup that loads."""
        return (self.rows << self.ping_pong) * self.columns > 128 * 160

    @property
    def threads(self) -> int:
        return 2 * self.rows + (128 if self.wide else 32)

    @property
    def registers(self) -> int:
        """Each of a multiprocessor's four schedulers has 512 for a lane."""
        return min(512 // ceil_div(self.blocks * self.threads, 128) // 8 * 8, MOST_REGISTERS)

    def run_length(self, problem: Problem, arch: Arch) -> int:
        """How many tiles a block computes in turn."""
        tiles = problem.tiles(self)
        return 1 if self.split > 1 else ceil_div(tiles, self.blocks * arch.multiprocessors)

    def runs(self, problem: Problem, arch: Arch) -> int:
        return ceil_div(problem.tiles(self), self.run_length(problem, arch))

    def halos(self, problem: Problem) -> int:
        """In flight. One for fewer than nine taps is used up too soon to hide the next one's load."""
        brief = len(problem.channels) > 1 or problem.phases > 1
        return self.halo * (3 if brief and self.rows * self.blocks <= 128 else 2)

    def stages(self, problem: Problem, arch: Arch) -> int:
        return min((arch.room(self.blocks) - self._other_bytes(problem)) // self._stage_bytes, MOST_STAGES)

    @property
    def _stage_bytes(self) -> int:
        return 2 * DEPTH * (self.columns + (0 if self.halo else self.rows)) + 16

    def _other_bytes(self, problem: Problem) -> int:
        warps = self.rows // 16
        rows_of_sums = 16 * ceil_div(warps, self.split) * (self.split - 1) + warps * problem.group_statistics
        halos = self.halos(problem) * (self.rows // 64 * HALO_BYTES + 16)
        return halos + 8 * warps + 4 * self.columns * rows_of_sums


def _bypass_apart(problem: Problem) -> bool:
    return problem.int8 and len(problem.channels) > 1


def serves(problem: Problem, arch: Arch) -> bool:
    """TMA is slow on rows that fill half of its 64 channels or less."""
    covered = tensor_maps.covers_windows(problem.taps, problem.stride, problem.padding)
    return arch.wgmma and problem.channels[0] > 32 and covered


def interleaves(problem: Problem) -> bool:
    """Whether blocks take tiles in turn. They then read a large input together, while the L2 cache has it.

    Otherwise a block takes neighbouring tiles, which share the statistics of their rows.
    """
    weights = problem.phases * problem.columns * problem.steps(DEPTH) * DEPTH
    return not problem.normalise and problem.rows * sum(problem.channels) > weights


def rank_plans(problem: Problem, arch: Arch, paired: bool) -> list[WgmmaPlan]:
    """The constants are fitted to the times that tools/tune logs."""
    steps, bypass_steps = problem.steps(DEPTH), problem.bypass_steps(DEPTH)

    def cycles(plan: WgmmaPlan) -> float:
        turns = ceil_div(problem.tiles(plan) * plan.split, arch.multiprocessors // (1 + paired))
        area = plan.rows * plan.columns
        narrowest = 37 + 0.42 * plan.columns  # below that, wgmma is bound by reading its operands
        multiplying = plan.rows * max(plan.columns, narrowest) / 38
        loading = 2.1 * (plan.rows / (4.4 if plan.halo else 1) + plan.columns)
        step = max(multiplying, 130 / min(turns, plan.blocks)) + loading
        stalls = 470 * bypass_steps / plan.split * plan.halo  # few halo tiles are in flight
        overlapping = min(turns, plan.blocks * (2.5 if plan.ping_pong else 1))
        ending = area * (2.3 if problem.geglu else 1) / 8.5 / overlapping + 50
        gathering = (plan.split > 1) * (area / 6.7 + 400 * plan.split)
        alone = plan.ping_pong * multiplying * steps / 18  # while only one warpgroup has started
        return (
            turns * (ceil_div(steps, plan.split) * step + stalls + ending + gathering)
            + alone
            + MEASURING_PASS * problem.loses_statistics(plan)
        )

    plans = (
        WgmmaPlan(*tile, split, halo, ping_pong)
        for tile in TILES
        for split in SPLITS
        for halo in problem.halo_choices
        for ping_pong in range(1 + (tile in PING_PONG_TILES))
    )
    return sorted(
        (plan for plan in plans if _suits(plan, problem, arch) and _fits(plan, problem, arch)), key=cycles
    )


def _fits(plan: WgmmaPlan, problem: Problem, arch: Arch) -> bool:
    """Whether the kernel has the registers and the shared memory for it."""
    if problem.head:
        whole = problem.head % PANEL == plan.columns % problem.head == problem.columns % plan.columns == 0
        return whole and plan[:3] in ATTENDING_TILES and plan.split == 1 and not plan.ping_pong
    by_rows = problem.normalise or problem.row_statistics
    if (plan.rows > 128 and _bypass_apart(problem)) or (plan.rows == 192 and plan.split > 1):
        return False
    if plan[:2] == (256, 128) and (problem.activated or problem.geglu or by_rows or plan.split > 1):
        return False
    return plan.stages(problem, arch) >= 3 and (
        plan.wide or plan.registers >= plan.columns // 2 + 28 + 4 * by_rows + 8 * problem.int8
    )


def _suits(plan: WgmmaPlan, problem: Problem, arch: Arch) -> bool:
    if plan.columns >= 2 * max(problem.columns, 40) or (
        plan.ping_pong and plan.run_length(problem, arch) == 1
    ):
        return False
    if plan.split == 1:
        return True
    if _bypass_apart(problem) and not problem.splits_apart(plan):
        return False
    # A band must stay in one block.
    torn = problem.tiled(plan).group_statistics and plan.rows // 64 % plan.split
    # A cluster stays within one group of multiprocessors, so large ones leave some unused.
    room = plan.blocks * (arch.multiprocessors if plan.split == 2 else arch.multiprocessors * 7 // 8)
    blocks = problem.tiles(plan) * plan.split
    return not torn and problem.steps(DEPTH) >= 2 * plan.split and blocks <= room
