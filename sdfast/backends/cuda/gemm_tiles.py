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
AMPERE_TILES = ((128, 160, 2), (128, 128, 2), (128, 64, 3), (64, 128, 3), (64, 64, 4), (128, 32, 4))
SPLITS = (1, 2, 3, 4, 6, 8)
MOST_STAGES = 8
MOST_REGISTERS = 232


class Problem(NamedTuple):
    rows: int
    columns: int
    phases: int
    steps: int
    activated: bool
    geglu: bool
    normalise: bool
    moments: bool
    hopper: bool


class GemmPlan(NamedTuple):
    rows: int
    columns: int
    blocks: int  # on a multiprocessor
    split: int  # blocks that share one tile's reduction

    @property
    def wide(self) -> bool:
        """Whether, on Hopper, the warps that multiply borrow registers from a warpgroup that loads."""
        return self.rows * self.columns > 128 * 160

    def tiles(self, problem: Problem) -> int:
        return ceil_div(problem.rows, self.rows) * ceil_div(problem.columns, self.columns) * problem.phases

    def run_length(self, problem: Problem, multiprocessors: int) -> int:
        """How many tiles a block computes in turn on Hopper."""
        return 1 if self.split > 1 else ceil_div(self.tiles(problem), self.blocks * multiprocessors)

    def threads(self, problem: Problem) -> int:
        return 2 * self.rows + (128 if self.wide else 32) if problem.hopper else 128

    def registers(self, problem: Problem) -> int:
        """Each of a multiprocessor's four schedulers has 512 for a lane."""
        return min(512 // ceil_div(self.blocks * self.threads(problem), 128) // 8 * 8, MOST_REGISTERS)

    def stages(self, problem: Problem) -> int:
        if not problem.hopper:
            return 4
        room = HOPPER_SHARED_BYTES // self.blocks - 1024 - self._epilogue_bytes(problem)
        return min(room // self._stage_bytes(problem), MOST_STAGES)

    def shared_bytes(self, problem: Problem) -> int:
        return self.stages(problem) * self._stage_bytes(problem) + self._epilogue_bytes(problem)

    def _stage_bytes(self, problem: Problem) -> int:
        return 2 * depth(problem.hopper) * (self.rows + self.columns) + 16 * problem.hopper

    def _epilogue_bytes(self, problem: Problem) -> int:
        warps = self.rows // 16
        rows_of_sums = 16 * ceil_div(warps, self.split) * (self.split - 1) + warps * problem.moments
        return problem.hopper * (8 * warps + 4 * self.columns * rows_of_sums)


def depth(hopper: bool) -> int:
    """Channels in one step of the reduction."""
    return 64 if hopper else 32


def rank_plans(problem: Problem, multiprocessors: int, paired: bool) -> list[GemmPlan]:
    """The constants are fitted to the times that tools/tune.py logs."""
    product, load, gather, store = (36, 1.6, 7, 13) if problem.hopper else (23, 2.1, 5.4, 3.7)

    def cycles(plan: GemmPlan) -> float:
        turns = ceil_div(plan.tiles(problem) * plan.split, multiprocessors // (1 + paired))
        area, overlapping = plan.rows * plan.columns, min(turns, plan.blocks)
        latency = (100 + 140 * problem.normalise) / overlapping
        step = max(area / product, load * (plan.rows + plan.columns), latency)
        ending = area / store / overlapping + (plan.split > 1) * area / gather
        return turns * (ceil_div(problem.steps, plan.split) * step + ending)

    tiles = HOPPER_TILES if problem.hopper else AMPERE_TILES
    plans = (GemmPlan(*tile, split) for tile in tiles for split in SPLITS)
    return sorted((p for p in plans if _fits(p, problem) and _suits(p, problem, multiprocessors)), key=cycles)


def _fits(plan: GemmPlan, problem: Problem) -> bool:
    """Whether the kernel has the registers and the shared memory for it."""
    if not problem.hopper:
        return plan.columns < 160 or (plan.split == 1 and not problem.activated)
    if plan[:2] == (256, 128) and (problem.activated or problem.geglu or problem.normalise):
        return False
    registers = plan.columns // 2 + 28 + 12 * problem.normalise
    return plan.stages(problem) >= 3 and (plan.wide or plan.registers(problem) >= registers)


def _suits(plan: GemmPlan, problem: Problem, multiprocessors: int) -> bool:
    if plan.columns >= 2 * max(problem.columns, 40):
        return False
    if plan.split == 1:
        return True
    # A row's spread needs the whole row in one block, and on Hopper a band's moments the whole band.
    torn = problem.normalise or (problem.moments and problem.hopper and plan.rows // 64 % plan.split)
    room = 4 * multiprocessors
    if problem.hopper:  # a cluster stays within one group of multiprocessors, so large ones leave some unused
        room = plan.blocks * (multiprocessors if plan.split == 2 else multiprocessors * 7 // 8)
    return not torn and problem.steps >= 2 * plan.split and plan.tiles(problem) * plan.split <= room
