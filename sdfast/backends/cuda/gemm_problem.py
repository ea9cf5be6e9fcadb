"""The implicit GEMM that both kernels solve: gemm_problem.cuh, seen from the host."""

import math
from typing import Any, NamedTuple, Self

from sdfast.backends.cuda.call import ceil_div
from sdfast.backends.operands import CELL

MEASURING_PASS = 3500  # cycles that a GroupNorm takes longer without statistics
BAND = 64  # pixels that one entry of the group statistics covers


class Problem(NamedTuple):
    """A row is a window of the input, and a column an output. Pairs are (y, x)."""

    image: tuple[int, ...]  # batch, height and width of the input. A linear layer's rows are one line
    windows: tuple[int, int]
    taps: tuple[int, int]
    stride: tuple[int, int]
    padding: tuple[int, int]
    same_size_3x3: bool
    phases: int  # 4 when upsampling, with 2x2 taps each
    channels: tuple[int, ...]  # of the input, and then of each bypass
    columns: int  # a multiple of 32
    geglu: bool
    activated: bool  # or scaled
    addend: bool
    normalise: bool
    row_statistics: bool  # whether it leaves them
    group_statistics: bool
    int8: bool = False  # then the input's channels are counted in pairs
    whole_bands: bool = True  # whether an image's pixels are a whole number of bands
    in_cells: bool = False  # whether the rows are 8x8 cells, as with halo tiles
    head: int = 0  # the size of each, if the outputs are queries that go on to attend to a prompt

    def tiled(self, plan: Any) -> Self:
        """As a plan's kernel sees it. Bands of rows that are not cells must not straddle two images."""
        measures = self.group_statistics and bool(plan.halo or self.whole_bands)
        taps = (1, 3) if getattr(plan, "winograd", 0) else self.taps  # a step then takes a whole column
        return self._replace(in_cells=bool(plan.halo), group_statistics=measures, taps=taps)

    @property
    def cells(self) -> tuple[int, int]:
        return ceil_div(self.windows[0], CELL), ceil_div(self.windows[1], CELL)

    @property
    def rows(self) -> int:
        return self.image[0] * (BAND * math.prod(self.cells) if self.in_cells else math.prod(self.windows))

    @property
    def pointwise(self) -> bool:
        return (*self.taps, *self.stride, *self.padding) == (1, 1, 1, 1, 0, 0)

    @property
    def halo_choices(self) -> tuple[int, ...]:
        """A convolution's input in INT8 is stored as halo tiles."""
        return (0,) if not self.same_size_3x3 else (1,) if self.int8 else (0, 1)

    @property
    def constants(self) -> dict[str, Any]:
        return ({"INT8": 1} if self.int8 else {}) | {
            "FINISH": "GEGLU" if self.geglu else "ACTIVATE_OR_SCALE" if self.activated else "PLAIN",
            "ADDEND": int(self.addend),
            "NORMALISE": int(self.normalise),
            "ROW_STATISTICS": int(self.row_statistics),
            "GROUP_STATISTICS": int(self.group_statistics),
        }

    def tap_steps(self, depth: int) -> int:
        """Steps of `depth` channels through the input's taps."""
        return math.prod(self.taps) * ceil_div(self.channels[0], depth)

    def bypass_steps(self, depth: int) -> int:
        return sum(ceil_div(channels, depth) for channels in self.channels[1:])

    def steps(self, depth: int) -> int:
        return self.tap_steps(depth) + self.bypass_steps(depth)

    def tiles(self, plan: Any) -> int:
        return ceil_div(self.tiled(plan).rows, plan.rows) * ceil_div(self.columns, plan.columns) * self.phases

    def splits_apart(self, plan: Any) -> bool:
        """Whether each block of a split would have steps both of the taps and of the bypass."""
        return (
            min(self.tiled(plan).tap_steps(plan.depth) // 2, self.bypass_steps(plan.depth)) >= plan.split
            or plan.split == 1
        )

    def loses_statistics(self, plan: Any) -> bool:
        return self.group_statistics and not self.tiled(plan).group_statistics
