"""The GEMM kernels' tiles, and a rule that ranks them for a shape."""

from typing import NamedTuple

from sdfast.backends.cuda.call import HOPPER_SHARED_BYTES, ceil_div

# Rows, columns, and blocks on a multiprocessor.
HOPPER_TILES = (
    *((128, columns, 1) for columns in (256, 192, 160, 128, 96, 64)),
    *((64, columns, 1) for columns in (160, 128, 96, 64, 32)),
    (256, 128, 1),
    (256, 64, 1),
    *((128, columns, 2) for columns in (64, 32)),
    *((64, columns, 2) for columns in (160, 128, 96, 64)),
)
RELAY_TILES = ((128, 160, 1), (128, 128, 1))
AMPERE_TILES = ((128, 160, 2), (128, 128, 2), (128, 64, 3), (64, 128, 3), (64, 64, 4), (128, 32, 4))
SPLITS = (1, 2, 3, 4, 6, 8)
MOST_STAGES = 12
PATCH_BYTES = 13 << 10
MOST_REGISTERS = 232


class Problem(NamedTuple):
    rows: int
    columns: int
    phases: int
    steps: int
    bypass_steps: int  # of those
    activated: bool
    geglu: bool
    row_statistics: bool  # whether it reads or leaves them
    moments: bool
    hopper: bool
    in_cells: bool  # whether it is a 3x3 convolution of an image that 8x8 cells cover


class GemmPlan(NamedTuple):
    rows: int
    columns: int
    blocks: int  # on a multiprocessor
    split: int  # blocks that share one tile's reduction
    patches: int = 0  # 1 if one patch of the input serves all taps
    relay: int = 0  # 1 if two warpgroups take whole tiles in turn

    @property
    def wide(self) -> bool:
        """Whether, on Hopper, the warps that multiply borrow registers from a warpgroup that loads."""
        return (self.rows << self.relay) * self.columns > 128 * 160

    def tiles(self, problem: Problem) -> int:
        return ceil_div(problem.rows, self.rows) * ceil_div(problem.columns, self.columns) * problem.phases

    def run_length(self, problem: Problem, multiprocessors: int) -> int:
        """How many tiles a block computes in turn on Hopper."""
        return 1 if self.split > 1 else ceil_div(self.tiles(problem), self.blocks * multiprocessors)

    def strips_across(self, problem: Problem) -> int:
        """The warps that share a row of a tile."""
        return 2 if not problem.hopper and self.columns in (self.rows, 128) else 1

    def threads(self, problem: Problem) -> int:
        return 2 * self.rows + (128 if self.wide else 32) if problem.hopper else 128

    def registers(self, problem: Problem) -> int:
        """Each of a multiprocessor's four schedulers has 512 for a lane."""
        return min(512 // ceil_div(self.blocks * self.threads(problem), 128) // 8 * 8, MOST_REGISTERS)

    def patches_in_flight(self, problem: Problem) -> int:
        """A patch for fewer than nine taps is used up too soon to hide the next one's load."""
        brief = problem.bypass_steps > 0 or problem.phases > 1
        return self.patches * (3 if brief and self.rows * self.blocks <= 128 else 2)

    def stages(self, problem: Problem) -> int:
        if not problem.hopper:
            return 4
        room = HOPPER_SHARED_BYTES // self.blocks - 1024 - self._other_bytes(problem)
        return min(room // self._stage_bytes(problem), MOST_STAGES)

    def shared_bytes(self, problem: Problem) -> int:
        return self.stages(problem) * self._stage_bytes(problem) + self._other_bytes(problem)

    def _stage_bytes(self, problem: Problem) -> int:
        lines = self.columns + (0 if self.patches else self.rows)
        return 2 * depth(problem.hopper) * lines + 16 * problem.hopper

    def _other_bytes(self, problem: Problem) -> int:
        warps = self.rows // 16
        rows_of_sums = 16 * ceil_div(warps, self.split) * (self.split - 1) + warps * problem.moments
        patches = self.patches_in_flight(problem) * (self.rows // 64 * PATCH_BYTES + 16)
        return problem.hopper * (patches + 8 * warps + 4 * self.columns * rows_of_sums)


def depth(hopper: bool) -> int:
    """Channels in one step of the reduction."""
    return 64 if hopper else 32


def rank_plans(problem: Problem, multiprocessors: int, paired: bool) -> list[GemmPlan]:
    """The constants are fitted to the times that tools/tune.py logs."""
    product, load, gather, store, wait = (38, 1.4, 8, 42, 200) if problem.hopper else (23, 2.1, 5.4, 3.7, 100)

    def cycles(plan: GemmPlan) -> float:
        turns = ceil_div(plan.tiles(problem) * plan.split, multiprocessors // (1 + paired))
        area = plan.rows * plan.columns
        narrowest = problem.hopper * (43 + plan.columns / 2)  # wgmma is then bound by reading its operands
        multiplying = plan.rows * max(plan.columns, narrowest) / product
        loading = load * (plan.rows / (5 if plan.patches else 1) + plan.columns)
        step = max(multiplying, loading, wait / min(turns, plan.blocks))
        stalls = 300 * problem.bypass_steps * plan.patches  # few patches are in flight
        ending = area / store / min(turns, plan.blocks << plan.relay) + (plan.split > 1) * area / gather
        return turns * (ceil_div(problem.steps, plan.split) * step + stalls + ending)

    tiles = HOPPER_TILES if problem.hopper else AMPERE_TILES
    plans = (
        GemmPlan(rows, columns, blocks, split, patches, relay)
        for rows, columns, blocks in tiles
        for split in SPLITS
        for patches in range(1 + (problem.hopper and problem.in_cells))
        for relay in range(1 + (problem.hopper and (rows, columns, blocks) in RELAY_TILES))
    )
    return sorted((p for p in plans if _fits(p, problem) and _suits(p, problem, multiprocessors)), key=cycles)


def _fits(plan: GemmPlan, problem: Problem) -> bool:
    """Whether the kernel has the registers and the shared memory for it."""
    if not problem.hopper:
        return plan.columns < 160 or (plan.split == 1 and not problem.activated)
    if plan[:2] == (256, 128) and (
        problem.activated or problem.geglu or problem.row_statistics or plan.split > 1
    ):
        return False
    registers = plan.columns // 2 + 28 + 4 * problem.row_statistics
    return plan.stages(problem) >= 3 and (plan.wide or plan.registers(problem) >= registers)


def _suits(plan: GemmPlan, problem: Problem, multiprocessors: int) -> bool:
    if plan.columns >= 2 * max(problem.columns, 40):
        return False
    if plan.relay and plan.run_length(problem, multiprocessors) == 1:
        return False
    if plan.split == 1:
        return True
    # On Hopper a band's moments need the whole band in one block.
    torn = problem.moments and problem.hopper and plan.rows // 64 % plan.split
    room = 4 * multiprocessors
    if problem.hopper:  # a cluster stays within one group of multiprocessors, so large ones leave some unused
        room = plan.blocks * (multiprocessors if plan.split == 2 else multiprocessors * 7 // 8)
    return not torn and problem.steps >= 2 * plan.split and plan.tiles(problem) * plan.split <= room
