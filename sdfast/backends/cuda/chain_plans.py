"""The tiles of the two kernels for a transformer's row-local layers, and where they beat separate layers."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from sdfast.backends.cuda import tensor_maps
from sdfast.backends.cuda.arch import Arch
from sdfast.backends.cuda.attention_plans import PROMPT_TILE
from sdfast.backends.cuda.call import ceil_div
from sdfast.backends.cuda.device import Launch
from sdfast.backends.cuda.filters import in_order, reordered
from sdfast.backends.cuda.gemm_sm90 import PANEL
from sdfast.backends.cuda.sources import Kernel
from sdfast.backends.operands import Linear

# SD 1.5's finest level. Wider rows need larger clusters, of which too few fit on the GPU at once.
CHANNELS, HEAD = 320, 40
_COLUMNS = 160  # of a block, on wgmma
_CLUSTER = CHANNELS // _COLUMNS
_STAGE_BYTES = 128 * _COLUMNS + 16
_QUERY = 2  # the place of the queries' projection among the layers


class Problem(NamedTuple):
    images: int
    tokens: int
    last_tiles: int  # how many times as wide as its input the last layer is
    attends: bool

    @property
    def constants(self) -> dict[str, int]:
        return {"CHANNELS": CHANNELS, "LAST_TILES": self.last_tiles, "ATTENDS": int(self.attends)}

    def bands(self, rows: int) -> tuple[int, int]:
        return ceil_div(self.tokens, rows), self.images


class WgmmaPlan(NamedTuple):
    rows: int

    @staticmethod
    def candidates(problem: Problem, arch: Arch, paired: bool) -> list["WgmmaPlan"]:
        def turns(rows: int) -> int:
            blocks = _CLUSTER * ceil_div(problem.tokens, rows) * problem.images
            return ceil_div(blocks * (1 + paired), arch.multiprocessors)

        # Without attention it saves only one launch, which counts for nothing beside many turns.
        if not problem.attends and turns(128) > 1 + paired:
            return []
        return [WgmmaPlan(rows) for rows in sorted((128, 64), key=lambda rows: turns(rows) * (rows + 48))]

    def launch(self, problem: Problem, arch: Arch) -> Launch:
        others = self.rows * (2 * CHANNELS + 8 * _CLUSTER) + self.rows // 4
        stages = (arch.room(1) - others) // _STAGE_BYTES
        constants = {"TILE_M": self.rows, "TILE_N": _COLUMNS, "STAGES": stages, "WGMMA_WIDTH": _COLUMNS}
        constants |= problem.constants
        if problem.attends:
            constants |= {"HEAD": HEAD, "WGMMA_WIDTH_KEYS": PROMPT_TILE, "WGMMA_WIDTH_PANEL": PANEL}
        grid, threads = (_CLUSTER, *problem.bands(self.rows)), 2 * self.rows + (128 if self.rows > 64 else 32)
        shared_bytes = others + stages * _STAGE_BYTES
        return Launch(Kernel.of("chain_sm90", **constants), grid, threads, shared_bytes, _CLUSTER)

    def extras(
        self, x: Tensor, layers: Sequence[Linear], prompt: Sequence[Tensor]
    ) -> tuple[dict[str, Any], bytes]:
        """The kernel's `struct Maps`."""
        maps = [tensor_maps.tiles(x.view(-1, CHANNELS), 64)]
        for place, layer in enumerate(layers):
            weight = layer.packed.weight.view(-1, CHANNELS)
            blocks = in_order(weight) if place == _QUERY else reordered(weight, layer.geglu)
            maps.append(tensor_maps.tiles(blocks, _COLUMNS // 32, 4, 4, 2))
        maps += [tensor_maps.tiles(each[:, None], 1, 1, PROMPT_TILE) for each in prompt]
        return {}, b"".join((maps + [tensor_maps.UNUSED] * 4)[:7])


class MmaPlan(NamedTuple):
    rows: int

    @staticmethod
    def candidates(problem: Problem, arch: Arch, paired: bool) -> list["MmaPlan"]:
        blocks = ceil_div(problem.tokens, 64) * problem.images * (1 + paired)
        turns = ceil_div(blocks, arch.multiprocessors)
        # It saves waits, which more turns or a second stream hide too, unless loads go through registers.
        pays = arch.turing or (turns == 1 and not paired)
        return [MmaPlan(64)] if pays and blocks >= 0.85 * turns * arch.multiprocessors else []

    def launch(self, problem: Problem, arch: Arch) -> Launch:
        return Launch(Kernel.of("chain_sm80", **problem.constants), problem.bands(self.rows), 256)

    def extras(
        self, x: Tensor, layers: Sequence[Linear], prompt: Sequence[Tensor]
    ) -> tuple[dict[str, Any], bytes]:
        """Its own arguments."""
        arguments: dict[str, Any] = {
            "input": x,
            "weights": [layer.packed.weight for layer in layers],
            "prompt": prompt,
        }
        arguments |= {"batch_strides": [each.stride(0) for each in prompt]}
        return arguments | {"token_strides": [each.stride(1) for each in prompt]}, b""


ChainPlan = WgmmaPlan | MmaPlan
