"""Winograd's convolution on wgmma: its tiles, and where they beat the direct ones."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from sdfast.backends.cuda import tensor_maps
from sdfast.backends.cuda.arch import Arch
from sdfast.backends.cuda.call import Plan, ceil_div
from sdfast.backends.cuda.device import Device, Launch
from sdfast.backends.cuda.filters import reordered
from sdfast.backends.cuda.gemm_problem import Problem
from sdfast.backends.cuda.gemm_sm90 import DEPTH, HALO_BYTES
from sdfast.backends.cuda.sources import Kernel

TILES = ((256, 160), (256, 128))
_HALOS = 2


class WinogradPlan(NamedTuple):
    rows: int
    columns: int

    @property
    def depth(self) -> int:
        return DEPTH

    @property
    def halo(self) -> int:
        return 1

    @property
    def winograd(self) -> int:
        return 1

    def launch(self, problem: Problem, arch: Arch) -> Launch:
        problem, stage_bytes = problem.tiled(self), 2 * DEPTH * self.columns + 16
        others = _HALOS * (self.rows // 64 * HALO_BYTES + 16) + self.rows // 4 * self.columns
        stages = (arch.room(1) - others) // stage_bytes
        constants = {
            "TILE_M": self.rows,
            "TILE_N": self.columns,
            "TILE_K": DEPTH,
            "WGMMA_WIDTH": self.columns,
            "WINOGRAD": 1,
        }
        kernel = Kernel.of("winograd_sm90", STAGES=stages, HALOS=_HALOS, **constants, **problem.constants)
        turns = ceil_div(problem.tiles(self), arch.multiprocessors)
        return Launch(kernel, [ceil_div(problem.tiles(self), turns)], 384, others + stages * stage_bytes)

    def mix_lines(self, problem: Problem, device: Device, weight: Tensor) -> Tensor:
        """The two lines of each filter that the kernel needs besides the filter's own."""
        mixed, kernel = (
            weight.new_empty(len(weight), 6 * problem.channels[0]),
            self.launch(problem, device.arch).kernel,
        )
        launch = Launch(
            kernel, [len(weight)], min(32 * ceil_div(3 * problem.channels[0], 256), 512), entry="mix_lines"
        )
        device.launch(launch, {"weights": [weight, mixed], "channels": problem.channels})
        return mixed

    def extras(
        self, problem: Problem, device: Device, inputs: Sequence[Tensor], weights: Sequence[Tensor]
    ) -> tuple[dict[str, Any], bytes]:
        """The kernel's `struct Maps`. The second of `weights` is the mixed lines."""
        maps = [tensor_maps.tiles(reordered(w, False), self.columns // 32, 4, 4, 2) for w in weights]
        return {}, b"".join([tensor_maps.tiles(inputs[0], 1, 10, 10), *maps])


def rank_among(direct: Sequence[Plan], problem: Problem, arch: Arch, paired: bool) -> list[Plan]:
    """Adds these tiles to the direct kernel's. They are large, so they win only where they fill the GPU.

    The constants are fitted to the times that tools/tune logs.
    """
    plain = problem.same_size_3x3 and problem.phases == len(problem.channels) == 1
    if not plain or problem.int8 or problem.activated:
        return list(direct)
    multiprocessors, chunks = arch.multiprocessors // (1 + paired), ceil_div(problem.channels[0], DEPTH)
    mixing = 3500 + (1 + paired) * problem.columns * chunks
    directly = 3500 + problem.rows * problem.columns * chunks / 2.95 / multiprocessors

    def cycles(plan: WinogradPlan) -> int:
        return mixing + ceil_div(problem.tiles(plan), multiprocessors) * plan.columns * (64 * chunks + 70)

    own = sorted((WinogradPlan(*tile) for tile in TILES if problem.columns % tile[1] == 0), key=cycles)
    # A sweep times only the first few, so those that may win come second.
    return [
        *(plan for plan in own if cycles(plan) < directly),
        *direct[:1],
        *(plan for plan in own if directly <= cycles(plan) < 1.2 * directly),
        *direct[1:],
    ]
