"""The implicit GEMM that both kernels solve: gemm_problem.cuh, seen from the host."""

import math
from typing import Any, NamedTuple

from sdfast.backends.cuda.call import ceil_div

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
    fp8: bool = False  # then the input's channels are counted in pairs
    half_sums: bool = False
    head: int = 0  # the size of each, if the outputs are queries that go on to attend to a prompt

    @property
    def rows(self) -> int:
        return self.image[0] * math.prod(self.windows)

    @property
    def pointwise(self) -> bool:
        return (*self.taps, *self.stride, *self.padding) == (1, 1, 1, 1, 0, 0)

    @property
    def in_cells(self) -> bool:
        """Whether it is a 3x3 convolution of an image that 8x8 cells cover, so that halo tiles can serve."""
        return self.same_size_3x3 and all(side % 8 == 0 for side in self.windows)

    @property
    def constants(self) -> dict[str, Any]:
        return self._precision_constants | {
            "FINISH": "GEGLU" if self.geglu else "ACTIVATE_OR_SCALE" if self.activated else "PLAIN",
            "ADDEND": int(self.addend),
            "NORMALISE": int(self.normalise),
            "ROW_STATISTICS": int(self.row_statistics),
            "GROUP_STATISTICS": int(self.group_statistics),
        }

    @property
    def _precision_constants(self) -> dict[str, Any]:
        if not self.fp8:
            return {"PRODUCTS": "HALF_SUMS"} if self.half_sums else {}
        products = "FP8_BUT_BYPASS" if len(self.channels) > 1 else "ALL_FP8"
        return {"PRODUCTS": products, "FP8_OUTPUT": int(self.geglu)}

    def tap_steps(self, depth: int) -> int:
        """Steps of `depth` channels through the input's taps."""
        return math.prod(self.taps) * ceil_div(self.channels[0], depth)

    def bypass_steps(self, depth: int) -> int:
        return sum(ceil_div(channels, depth) for channels in self.channels[1:])

    def steps(self, depth: int) -> int:
        return self.tap_steps(depth) + self.bypass_steps(depth)

    def tiles(self, rows: int, columns: int) -> int:
        return ceil_div(self.rows, rows) * ceil_div(self.columns, columns) * self.phases
