"""The tiles of Winograd's convolution on wgmma."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from sdfast.backends.cuda import tensor_maps
from sdfast.backends.cuda.arch import Arch
from sdfast.backends.cuda.call import ceil_div
from sdfast.backends.cuda.device import Device, Launch
from sdfast.backends.cuda.filters import reordered
from sdfast.backends.cuda.gemm_problem import Problem
from sdfast.backends.cuda.gemm_sm90 import DEPTH, HALO_BYTES
from sdfast.backends.cuda.sources import Kernel

_HALOS = 2


class WinogradPlan(NamedTuple):
    rows: int
    columns: int

    depth, halo, winograd, warps_across = DEPTH, 1, 1, 1

    def launch(self, problem: Problem, arch: Arch) -> Launch:
        problem, stage_bytes = problem.tiled(self), 2 * DEPTH * self.columns + 16
        others = _HALOS * (self.rows // 64 * HALO_BYTES + 16) + self.rows // 4 * self.columns
        stages = (arch.room(1) - others) // stage_bytes
        constants = {
            "TILE_M": self.rows,
            "TILE_N": self.columns,
            "TILE_K": DEPTH,
            "WGMMA_WIDTH": self.columns,
        }
        kernel = Kernel.of("winograd_sm90", STAGES=stages, HALOS=_HALOS, **constants, **problem.constants)
        turns = ceil_div(problem.tiles(self), arch.multiprocessors)
        return Launch(kernel, [ceil_div(problem.tiles(self), turns)], 384, others + stages * stage_bytes)

    def extras(
        self, problem: Problem, device: Device, inputs: Sequence[Tensor], weights: Sequence[Tensor]
    ) -> tuple[dict[str, Any], bytes]:
        """The kernel's `struct Maps`. The second of `weights` is the mixed lines."""
        maps = [tensor_maps.tiles(reordered(w, False), self.columns // 32, 4, 4, 2) for w in weights]
        return {}, b"".join([tensor_maps.tiles(inputs[0], 1, 10, 10), *maps])
