"""The inputs of layers in INT8: rows for a linear layer, and cells for a convolution."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from sdfast.backends import int8
from sdfast.backends.contracts import check_layer_norm
from sdfast.backends.cuda.arch import Arch
from sdfast.backends.cuda.call import VENDOR, Call, Layout, ceil_div
from sdfast.backends.cuda.device import Device, Launch
from sdfast.backends.cuda.group_norm import GroupNorm, GroupNormPlan
from sdfast.backends.cuda.sources import Kernel, divisor
from sdfast.backends.operands import CELL, Norm, Quantised

_MOST_HELD = 5  # runs of 16 channels in a thread's registers
_CELL_THREADS, _CELL_BLOCKS = 128, 6
CELLS = Kernel.of("quantise_cells", BLOCKS_PER_SM=_CELL_BLOCKS)


class RowsPlan(NamedTuple):
    threads: int
    lanes: int  # that share a row


@dataclass(eq=False)
class QuantiseRows(Call):
    x: Tensor  # [..., channels]
    norm: Norm | None = None  # a LayerNorm that comes first. Its bias is zero

    def __post_init__(self) -> None:
        layout = Layout("quantise", self.x)
        layout.dense("the input", self.x)
        layout.require(
            self.x.shape[-1] % int8.GROUP == 0, "the input", "does not split into groups to rotate"
        )
        if self.norm:
            check_layer_norm(self.x, self.norm)
            layout.packed(self.norm)
        self.rows, self.channels = self.x.shape[:-1].numel(), self.x.shape[-1]

    @property
    def shape(self) -> str:
        return f"quantise {self.rows} {self.channels}" + " normalise" * bool(self.norm)

    @property
    def bytes_moved(self) -> int:
        return 3 * self.x.numel()

    def run_vendor(self) -> Quantised:
        return int8.quantise_rows(VENDOR.layer_norm(self.x, self.norm) if self.norm else self.x)

    def plans(self, arch: Arch) -> list[RowsPlan]:
        """More lanes finish sooner, but some of them idle: so only while the GPU has threads to spare."""
        counts = (4, 8, 16, 32) if self.norm else (4, 8, 16, 32, 64, 128, 256)
        fitting = [lanes for lanes in counts if self.channels <= 16 * _MOST_HELD * lanes][:3]

        def work(lanes: int) -> float:
            turns = max(self.rows * lanes / (256 * arch.multiprocessors), 1)
            return turns * (ceil_div(self.channels, 16 * lanes) + 0.3)

        return [RowsPlan(max(lanes, 128), lanes) for lanes in sorted(fitting, key=work)]

    def launch(self, arch: Arch, plan: RowsPlan) -> Launch:
        shape = {"CHANNELS": self.channels, "LANES": plan.lanes, "THREADS": plan.threads}
        kernel = Kernel.of("quantise_rows", NORMALISE=int(bool(self.norm)), **shape)
        return Launch(kernel, [ceil_div(self.rows, plan.threads // plan.lanes)], plan.threads)

    def run(self, device: Device, plan: RowsPlan) -> Quantised:
        values = self.x.new_empty(self.rows, self.channels, dtype=torch.int8)
        scales = self.x.new_empty(self.rows, dtype=torch.float32)
        arguments = {"input": self.x, "output": values, "scales": scales, "rows": self.rows}
        norm = {"weight": self.norm.packed[0], "eps": self.norm.eps} if self.norm else {}
        device.launch(self.launch(device.arch, plan), arguments | norm)
        return Quantised(values, scales, self.x.shape)


@dataclass(eq=False)
class QuantiseCells(GroupNorm):
    """The norm's kernel only measures. A second one applies it, with SiLU, as it quantises."""

    silu: bool = True

    @property
    def shape(self) -> str:
        sides = "x".join(map(str, self.parts[0].tensor.shape[:3]))
        return f"quantise {sides} {self.channels}/{self.norm.groups} cells" + " measured" * self.measured

    def run_vendor(self) -> Quantised:
        return int8.quantise_cells(super().run_vendor())

    def plans(self, arch: Arch) -> list[GroupNormPlan]:
        # A cell's blocks wait for each other, so they must fit at once, beside those of another stream.
        together = 2 * self.channels // int8.GROUP <= _CELL_BLOCKS * arch.multiprocessors
        whole = self.channels % int8.GROUP == 0
        plans = super().plans(arch) if together and whole else []
        measured = {plan._replace(chunks=1, held=4): None for plan in plans if plan.kernels == 0}
        return sorted(measured, key=lambda plan: (plan.slab, plan.threads)) or plans

    def launch(self, arch: Arch, plan: GroupNormPlan) -> Launch:
        launch = super().launch(arch, plan)
        return launch._replace(kernel=Kernel.of("group_norm", AFFINE=1, **dict(launch.kernel.constants)))

    def run(self, device: Device, plan: GroupNormPlan) -> Quantised:
        first = self.parts[0].tensor
        images, height, width, first_channels = first.shape
        cells, slabs = ceil_div(height, CELL) * ceil_div(width, CELL), self.channels // int8.GROUP
        affine, peaks, scales = (
            first.new_empty(images * count, dtype=torch.float32)
            for count in (2 * self.channels, cells * slabs, cells)
        )
        values = first.new_empty(images * cells, CELL + 2, CELL + 2, self.channels, dtype=torch.int8)
        self._launch(device, plan, affine=affine, peaks=peaks, image_peaks=cells * slabs)
        arguments: dict[str, object] = {
            "inputs": [part.tensor for part in self.parts],
            "affine": affine,
            "peaks": peaks,
        }
        arguments |= {
            "output": values,
            "scales": scales,
            "first_channels": first_channels,
            "channels": self.channels,
        }
        arguments |= {"height": height, "width": width, "cells_x": divisor(ceil_div(width, CELL))}
        device.launch(Launch(CELLS, (slabs, cells, images), _CELL_THREADS), arguments)
        return Quantised(values, scales, torch.Size([images, height, width, self.channels]))
