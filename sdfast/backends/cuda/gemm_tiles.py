"""The GEMM kernels' tiles, and a rule that ranks them for a shape."""

from typing import NamedTuple

from sdfast.backends.cuda.call import ceil_div, hopper_blocks

HOPPER_TILES = (
    (128, 160, 6),
    (128, 160, 4),
    (128, 128, 3),
    (128, 128, 6),
    (128, 256, 4),
    (256, 128, 4),
    (128, 96, 7),
    (128, 64, 4),
    (128, 64, 8),
    (128, 32, 5),
    (64, 160, 3),
    (64, 160, 7),
    (64, 128, 4),
    (64, 96, 5),
    (64, 96, 10),
    (64, 64, 6),
    (64, 32, 8),
)
AMPERE_TILES = ((128, 160, 4), (128, 128, 4), (128, 64, 4), (64, 128, 4), (64, 64, 4), (128, 32, 4))
SPLITS = (1, 2, 3, 4, 6, 8)


class GemmPlan(NamedTuple):
    rows: int
    columns: int
    stages: int
    split: int  # blocks that share one tile's reduction

    def shared_bytes(self, hopper: bool) -> int:
        return self.stages * (2 * depth(hopper) * (self.rows + self.columns) + (16 if hopper else 0))

    def threads(self, hopper: bool) -> int:
        return 2 * self.rows + 32 if hopper else 128

    def blocks_per_multiprocessor(self, hopper: bool) -> int:
        if not hopper:
            return 2
        return hopper_blocks(
            self.shared_bytes(hopper), self.threads(hopper) // 32, max(self.columns // 2 + 32, 64)
        )

    def tiles(self, rows: int, columns: int) -> int:
        return ceil_div(rows, self.rows) * ceil_div(columns, self.columns)


def depth(hopper: bool) -> int:
    """Channels in one step of the reduction."""
    return 64 if hopper else 32


def rank_plans(
    rows: int, columns: int, phases: int, steps: int, hopper: bool, multiprocessors: int
) -> list[GemmPlan]:
    def fits(plan: GemmPlan) -> bool:
        if plan.split == 1:
            return True
        # On Hopper the partial sums of 16-row strips meet in the stages' memory.
        partial_bytes = ceil_div(plan.rows // 16, plan.split) * plan.split * 16 * plan.columns * 4
        room = not hopper or partial_bytes <= plan.shared_bytes(hopper) - 16 * plan.stages
        blocks = plan.tiles(rows, columns) * phases * plan.split
        return room and steps >= 2 * plan.split and blocks <= 3 * multiprocessors

    def cycles(plan: GemmPlan) -> float:
        turns = ceil_div(plan.tiles(rows, columns) * phases * plan.split, multiprocessors)
        area, edge = plan.rows * plan.columns, plan.rows + plan.columns
        step = max(area / 32, 2.8 * edge)  # the tensor cores' time, or the time to load from L2
        waves = ceil_div(turns, plan.blocks_per_multiprocessor(hopper))
        gather = (plan.split > 1) * (1000 + area / 10)
        return turns * (ceil_div(steps, plan.split) * step + area / 16 + gather) + 2500 * waves

    tiles = HOPPER_TILES if hopper else AMPERE_TILES
    return sorted(filter(fits, (GemmPlan(*tile, split) for tile in tiles for split in SPLITS)), key=cycles)
