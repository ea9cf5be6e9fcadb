"""The tiles of the two flash attention kernels."""

from typing import NamedTuple

from sdfast.backends.cuda.arch import Arch
from sdfast.backends.cuda.call import ceil_div
from sdfast.backends.cuda.sources import Kernel

LARGEST_WHOLE_HEAD = 160
VAE_HEAD = 512
PROMPT_TILE = 80  # keys: it holds a prompt's 77 whole, and has no loop for more


class WgmmaPlan(NamedTuple):
    queries: int  # in a block
    keys: int  # in a tile
    stages: int
    blocks: int = 1  # on a multiprocessor

    @staticmethod
    def candidates(head: int, prompt: bool, arch: Arch) -> list["WgmmaPlan"]:
        tiles: list[tuple[int, ...]] = [(128, 64, 3), (64, 64, 4)]
        if head == VAE_HEAD:
            tiles = [(64, 48, 2)]
        elif prompt:
            tiles = [(128, PROMPT_TILE, 2, 2 if head <= 80 else 1), (64, PROMPT_TILE, 2)]
        elif head <= 48:
            tiles = [(256, 64, 4), (128, 64, 4, 2), (64, 64, 3, 2)]
        elif head <= 64:
            tiles = [(256, 64, 4), (192, 64, 4), (64, 64, 4)]
        return [WgmmaPlan(*tile) for tile in tiles]

    @property
    def threads(self) -> int:
        return 2 * self.queries + 128

    def values(self, head: int) -> int:
        """The part of a head that one block computes."""
        return min(head, 256)

    def shared_bytes(self, head: int) -> int:
        key_row, value_row = (128 * ceil_div(columns, 64) for columns in (head, self.values(head)))
        return self.queries * key_row + self.stages * (self.keys * (key_row + value_row) + 16)

    def kernel(self, head: int) -> Kernel:
        sum_column = int(head <= 48 and self.keys != PROMPT_TILE)
        widths = {"WGMMA_WIDTH_KEYS": self.keys, "WGMMA_WIDTH_SUMS": self.values(head) + 8 * sum_column}
        constants = _constants(self, head) | widths
        return Kernel.of("attention_sm90", SUM_COLUMN=sum_column, STAGES=self.stages, **constants)


class MmaPlan(NamedTuple):
    queries: int
    keys: int
    stage_keys: int
    warps: int
    blocks: int
    int8: int = 0  # 1 if the queries and the keys are rounded

    @staticmethod
    def candidates(head: int, prompt: bool, arch: Arch) -> list["MmaPlan"]:
        if head == VAE_HEAD:
            tiles = [(128, 16, 16 if arch.turing else 32, 8, 1)]
        elif prompt:
            tiles = [
                (128, PROMPT_TILE, PROMPT_TILE, 8, 1 + (head <= 80)),
                (64, PROMPT_TILE, PROMPT_TILE, 4, 1),
            ]
        elif arch.turing:
            stage, blocks = (64, 3) if head <= 48 else (32, 2) if head <= 80 else (32, 1)
            tiles = [(queries, 32, stage, 4, blocks) for queries in (128, 64)[head > 80 :]]
        elif head <= 48:
            tiles = [(128, 32, 64, 4, 4), (64, 64, 64, 4, 4)]
        elif head <= 80:
            tiles = [(128, 32, 64, 4, 2), (64, 64, 64, 4, 2)]
        else:
            tiles = [(64, 64, 64, 4, 1), (32, 64, 64, 2, 1)]
        return [MmaPlan(*tile) for tile in tiles]

    @property
    def threads(self) -> int:
        return 32 * self.warps

    def values(self, head: int) -> int:
        """The VAE's queries take half of a thread's registers."""
        return 128 if head == VAE_HEAD else head

    def shared_bytes(self, head: int) -> int:
        key_row, value_row = (16 * (columns // 8 | 1) for columns in (head, self.values(head)))
        stages = 1 if self.keys == PROMPT_TILE else 2
        return max(stages * self.stage_keys * (key_row + value_row), self.queries * value_row)

    def kernel(self, head: int) -> Kernel:
        own = {"SUM_COLUMN": 0, "STAGE_KEYS": self.stage_keys, "WARPS": self.warps} | (
            {"INT8": 1} if self.int8 else {}
        )
        return Kernel.of("attention_sm80", **own, **_constants(self, head))


AttentionPlan = WgmmaPlan | MmaPlan


def _constants(plan: AttentionPlan, head: int) -> dict[str, int]:
    tile = {"QUERY_TILE": plan.queries, "KEY_TILE": plan.keys, "BLOCKS_PER_SM": plan.blocks}
    return {"HEAD": head, "VALUES": plan.values(head)} | tile
