"""Linear layers and convolutions, which are one implicit GEMM."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from sdfast.backends.cuda import tensor_maps
from sdfast.backends.cuda.call import VENDOR, Call, ceil_div, dense, strided
from sdfast.backends.cuda.card import Card
from sdfast.backends.cuda.compiler import Variant
from sdfast.backends.cuda.gemm_tiles import GemmPlan, depth, rank_plans
from sdfast.backends.weights import Bypass, Conv, Linear


class Filters(NamedTuple):
    """A layer as the kernel reads it. For nearly every layer these are its own tensors."""

    weight: Tensor  # [phases, outputs to a multiple of 32, taps y, taps x, inputs to a multiple of 8]
    bias: Tensor | None


@dataclass(eq=False)
class Gemm(Call):
    x: Tensor
    layer: Linear | Conv
    geglu: bool = False
    upsample: bool = False
    bypass: Bypass | None = None
    shift: Tensor | None = None
    silu: bool = False
    scale: Tensor | None = None
    residual: Tensor | None = None

    @cached_property
    def conv(self) -> Conv:
        layer = self.layer
        return layer if isinstance(layer, Conv) else Conv(layer.weight[:, None, None], layer.bias)

    @cached_property
    def image_shape(self) -> tuple[int, ...]:
        return (
            tuple(self.x.shape)
            if isinstance(self.layer, Conv)
            else (1, 1, self.x.shape[:-1].numel(), self.x.shape[-1])
        )

    @cached_property
    def windows(self) -> tuple[int, int]:
        return self.conv.output_size(*self.image_shape[1:3])

    @property
    def rows(self) -> int:
        return self.image_shape[0] * math.prod(self.windows)

    @property
    def phases(self) -> int:
        return 4 if self.upsample else 1

    @property
    def outputs(self) -> int:
        return len(self.layer.weight) // (2 if self.geglu else 1)

    @property
    def bypass_channels(self) -> list[int]:
        return [x.shape[-1] for x in self.bypass.inputs] if self.bypass else []

    @cached_property
    def key(self) -> str:
        outputs, taps_y, taps_x, inputs = self.conv.weight.shape
        words = [f"linear {self.rows}"]
        if isinstance(self.layer, Conv):
            words = [f"conv2d {taps_y}x{taps_x}", "x".join(map(str, self.image_shape[:3]))]
            words += ["stride {},{}".format(*self.conv.stride)] * (self.conv.stride != (1, 1))
            words += ["padding {},{}".format(*self.conv.padding)] * (
                self.conv.padding != (taps_y // 2, taps_x // 2)
            )
        words.append("+".join(map(str, [inputs, *self.bypass_channels])) + f">{outputs}")
        words += [name for name in ("geglu", "upsample", "silu") if getattr(self, name)]
        words += [name for name in ("shift", "scale", "residual") if getattr(self, name) is not None]
        return " ".join(words)

    @property
    def flops(self) -> int:
        return self.rows * self.phases * self.weight_bytes  # two for each weight, as there are bytes

    @property
    def weight_bytes(self) -> int:
        return self.layer.weight.nbytes + (self.bypass.weight.nbytes if self.bypass else 0)

    @property
    def bytes_moved(self) -> int:
        written = self.outputs * self.phases * (1 if self.residual is None else 2)
        return self.x.nbytes + self.weight_bytes + 2 * self.rows * (written + sum(self.bypass_channels))

    def with_copied_weights(self) -> Self:
        layer = replace(self.layer, weight=self.layer.weight.clone(), derived={})
        return replace(
            self, layer=layer, bypass=self.bypass and Bypass(self.bypass.inputs, self.bypass.weight.clone())
        )

    def run_vendor(self) -> Tensor:
        added: dict[str, Any] = {"bypass": self.bypass, "residual": self.residual}
        if isinstance(self.layer, Linear):
            return VENDOR.linear(self.x, self.layer, geglu=self.geglu, **added)
        added |= {"shift": self.shift, "silu": self.silu, "scale": self.scale}
        return VENDOR.conv2d(self.x, self.layer, upsample=self.upsample, **added)

    def plans(self, card: Card) -> list[GemmPlan]:
        conv = self.conv
        same_size_3x3 = (conv.weight.shape[1:3], conv.stride, conv.padding) == ((3, 3), (1, 1), (1, 1))
        if (
            (self.upsample and (self.bypass or not same_size_3x3))
            or (self.geglu and (self.outputs % 16 or self.bypass or self.residual is not None))
            or any(channels % 8 for channels in self.bypass_channels)
        ):
            return []
        hopper = self._on_hopper(card)
        columns = self._filters().weight.shape[1]
        return rank_plans(self.rows, columns, self.phases, self._steps(hopper), hopper, card.multiprocessors)

    def variant(self, card: Card, plan: GemmPlan) -> Variant:
        hopper = self._on_hopper(card)
        finish = (
            "GEGLU" if self.geglu else "SILU_OR_SCALE" if self.silu or self.scale is not None else "PLAIN"
        )
        tile: dict[str, Any] = {"TILE_M": plan.rows, "TILE_N": plan.columns, "TILE_K": depth(hopper)}
        tile |= {"STAGES": plan.stages, "FINISH": finish}
        if hopper:
            return self._variant(
                "gemm_sm90", (plan.columns,), BLOCKS_PER_SM=plan.blocks_per_multiprocessor(True), **tile
            )
        return self._variant("gemm_sm80", WARPS_N=2 if plan.columns in (plan.rows, 128) else 1, **tile)

    def run(self, card: Card, plan: GemmPlan) -> Tensor:
        hopper, conv, (weight, bias) = self._on_hopper(card), self.conv, self._filters()
        _, columns, taps_y, taps_x, channels = weight.shape
        batch, height, width, _ = self.image_shape
        inputs = [dense(_pad(self.x, -1, 8)).view(batch, height, width, channels)]
        weights = [weight.view(self.phases * columns, -1)]
        if self.bypass:
            inputs += map(dense, self.bypass.inputs)
            weights.append(dense(_pad(self.bypass.weight, 0, 32)))
        size = [side * (2 if self.upsample else 1) for side in self.windows]
        leading = (batch, *size) if isinstance(self.layer, Conv) else self.x.shape[:-1]
        output = self.x.new_empty(*leading, 8 * ceil_div(self.outputs, 8))
        shift = None if self.shift is None else strided(_pad(self.shift, -1, 8))
        pointwise = (taps_y, taps_x, *conv.stride, *conv.padding) == (1, 1, 1, 1, 0, 0)
        tiles = plan.tiles(self.rows, columns) * self.phases

        arguments = {
            "inputs": inputs,
            "weights": weights,
            "bias": bias,
            "shift": shift,
            "shift_stride": 0 if shift is None or len(shift) == 1 else shift.stride(0),
            "residual": None if self.residual is None else dense(_pad(self.residual, -1, 8)),
            "scale": None if self.scale is None else self.scale.contiguous(),
            "silu": self.silu,
            "output": output,
            "channels": [channels, *self.bypass_channels],
            "rows": self.rows,
            "columns": columns,
            "outputs": output.shape[-1],
            "height": height,
            "width": width,
            "pointwise": pointwise,
            "phases": self.phases,
            "steps": self._steps(hopper),
            "split": plan.split,
        }
        pairs = {
            "windows": self.windows,
            "taps": (taps_y, taps_x),
            "stride": conv.stride,
            "padding": conv.padding,
        }
        for name, (along_y, along_x) in pairs.items():
            arguments |= {f"{name}_y": along_y, f"{name}_x": along_x}
        if plan.split > 1 and not hopper:
            arguments["partials"] = output.new_empty(
                tiles * plan.split * plan.rows * plan.columns, dtype=torch.float32
            )
            arguments["arrivals"] = card.counters(4 * tiles)
        card.launch(
            self.variant(card, plan),
            arguments,
            [tiles * plan.split],
            plan.threads(hopper),
            shared_bytes=plan.shared_bytes(hopper),
            cluster=plan.split if hopper else 1,
            maps=self._maps(plan, inputs, weights, pointwise) if hopper else b"",
        )
        return output[..., : self.outputs].contiguous()

    def _on_hopper(self, card: Card) -> bool:
        conv = self.conv
        return card.hopper and tensor_maps.covers_windows(conv.weight.shape[1:3], conv.stride, conv.padding)

    def _steps(self, hopper: bool) -> int:
        *_, taps_y, taps_x, channels = self._filters().weight.shape
        main, *others = (ceil_div(count, depth(hopper)) for count in (channels, *self.bypass_channels))
        return taps_y * taps_x * main + sum(others)

    def _filters(self) -> Filters:
        name, conv = f"cuda filters, {self.phases} phases", self.conv
        if name not in self.layer.derived:
            weight = _pad(_pad(conv.weight, 0, 32), -1, 8)
            weight = _fold_upsampling(weight) if self.upsample else weight[None]
            bias = None if conv.bias is None else dense(_pad(conv.bias, 0, 32))
            self.layer.derived[name] = Filters(dense(weight), bias)
        return self.layer.derived[name]

    def _maps(self, plan: GemmPlan, inputs: list[Tensor], weights: list[Tensor], pointwise: bool) -> bytes:
        conv = self.conv
        input_maps = [
            tensor_maps.tiles(x.view(-1, x.shape[-1]), plan.rows) for x in inputs[0 if pointwise else 1 :]
        ]
        if not pointwise:
            input_maps.insert(
                0,
                tensor_maps.windows(inputs[0], plan.rows, conv.weight.shape[1:3], conv.stride, conv.padding),
            )
        weight_maps = [
            tensor_maps.tiles(self._reorder(weight), plan.columns // 32, 4, 4, 2) for weight in weights
        ]
        unused = [tensor_maps.UNUSED] * 2
        return b"".join((input_maps + unused)[:3] + (weight_maps + unused)[:2])

    def _reorder(self, weight: Tensor) -> Tensor:
        """A view with the rows in the order that `weight_row` in gemm.cuh describes."""
        if self.geglu:
            return weight.unflatten(0, (2, -1, 4, 4)).permute(1, 3, 2, 0, 4)
        return weight.unflatten(0, (-1, 4, 4, 2)).transpose(1, 2)


def _pad(x: Tensor, dimension: int, multiple: int) -> Tensor:
    missing = -x.shape[dimension] % multiple
    return F.pad(x, (0, 0) * (x.ndim - 1 - dimension % x.ndim) + (0, missing)) if missing else x


def _fold_upsampling(weight: Tensor) -> Tensor:
    """A 3x3 filter on doubled pixels is, for each pixel of a 2x2 cell, a 2x2 filter on the original ones."""

    def fold(taps: Tensor, dimension: int) -> list[Tensor]:
        before, centre, after = taps.unbind(dimension)
        return [torch.stack(pair, dimension) for pair in ((before, centre + after), (before + centre, after))]

    return torch.stack([cell.to(weight.dtype) for row in fold(weight.float(), 1) for cell in fold(row, 2)])
