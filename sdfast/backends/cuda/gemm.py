"""Linear layers and convolutions, which are one implicit GEMM."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor

from sdfast.backends.cuda import moments, row_sums, tensor_maps
from sdfast.backends.cuda.call import VENDOR, Call, ceil_div, dense, strided
from sdfast.backends.cuda.card import Card
from sdfast.backends.cuda.compiler import Variant, divisor
from sdfast.backends.cuda.filters import Filters, pad, reordered
from sdfast.backends.cuda.gemm_tiles import GemmPlan, Problem, depth, rank_plans
from sdfast.backends.weights import Bypass, Conv, Linear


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
    relu: bool = False

    @cached_property
    def conv(self) -> Conv:
        layer = self.layer
        return layer if isinstance(layer, Conv) else Conv(layer.weight[:, None, None], layer.bias)

    @cached_property
    def image_shape(self) -> tuple[int, ...]:
        *leading, channels = self.x.shape
        return (*leading, channels) if isinstance(self.layer, Conv) else (1, 1, math.prod(leading), channels)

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
    def output_shape(self) -> tuple[int, ...]:
        if isinstance(self.layer, Linear):
            return (*self.x.shape[:-1], self.outputs)
        return (len(self.x), *(side * (1 + self.upsample) for side in self.windows), self.outputs)

    @property
    def normalise(self) -> bool:
        return isinstance(self.layer, Linear) and self.layer.norm is not None

    @property
    def leaves_moments(self) -> bool:
        return self.layer.feeds_norm and not self.geglu and moments.pay_for(self.output_shape, self.phases)

    @property
    def leaves_row_sums(self) -> bool:
        wanted = isinstance(self.layer, Linear) and self.layer.feeds_layer_norm
        return wanted and not self.geglu and self.outputs % 8 == 0

    @property
    def spares_a_pass(self) -> bool:
        return self.leaves_moments or self.leaves_row_sums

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
        words += [name for name in ("normalise", "geglu", "upsample", "silu", "relu") if getattr(self, name)]
        words += [name for name in ("shift", "scale", "residual") if getattr(self, name) is not None]
        return " ".join(words + ["moments"] * self.leaves_moments + ["sums"] * self.leaves_row_sums)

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
        added |= {"shift": self.shift, "silu": self.silu, "scale": self.scale, "relu": self.relu}
        return VENDOR.conv2d(self.x, self.layer, upsample=self.upsample, **added)

    def plans(self, card: Card) -> list[GemmPlan]:
        if (
            (self.upsample and (self.bypass or not self._same_size_3x3))
            or (self.geglu and (self.outputs % 16 or self.bypass or self.residual is not None))
            or (self.normalise and (self.bypass or row_sums.of(self.x) is None))
            or (self.shift is not None and (self.residual is not None or self.silu or self.scale is not None))
            or any(channels % 8 for channels in self.bypass_channels)
        ):
            return []
        return rank_plans(self.problem(card), card.multiprocessors, self.paired)

    def problem(self, card: Card) -> Problem:
        conv = self.conv
        _, columns, taps_y, taps_x, channels = self._filters.weight.shape
        in_cells = self._same_size_3x3 and all(side % 8 == 0 for side in self.windows)
        # TMA is slow on rows that fill half of its 64 channels or less.
        hopper = card.hopper and channels > 32
        hopper &= tensor_maps.covers_windows((taps_y, taps_x), conv.stride, conv.padding)
        main, *others = (ceil_div(count, depth(hopper)) for count in (channels, *self.bypass_channels))
        steps = taps_y * taps_x * main + sum(others)
        activated = self.silu or self.relu or self.scale is not None
        epilogue = activated, self.geglu, self.normalise or self.leaves_row_sums, self.leaves_moments
        return Problem(self.rows, columns, self.phases, steps, sum(others), *epilogue, hopper, in_cells)

    def variant(self, card: Card, plan: GemmPlan) -> Variant:
        problem = self.problem(card)
        constants: dict[str, Any] = {
            "TILE_M": plan.rows,
            "TILE_N": plan.columns,
            "TILE_K": depth(problem.hopper),
            "STAGES": plan.stages(problem),
            "SPLIT": plan.split,
            "PATCHES": plan.patches_in_flight(problem),
            "FINISH": "GEGLU" if self.geglu else "ACTIVATE_OR_SCALE" if problem.activated else "PLAIN",
            "ADDEND": int(self.shift is not None or self.residual is not None),
            "NORMALISE": int(self.normalise),
            "ROW_SUMS": int(self.leaves_row_sums),
            "MOMENTS": int(problem.moments),
        }
        if problem.hopper:
            constants |= {"REGISTERS": plan.registers(problem), "RELAY": plan.relay}
            return self._variant("gemm_sm90", (plan.columns,), **constants)
        return self._variant("gemm_sm80", WARPS_N=plan.strips_across(problem), **constants)

    def run(self, card: Card, plan: GemmPlan) -> Tensor:
        problem, tiles = self.problem(card), plan.tiles(self.problem(card))
        inputs = [dense(pad(self.x, -1, 8)).view(*self.image_shape[:3], -1)]
        weights = [self._filters.weight.view(self.phases * problem.columns, -1)]
        if self.bypass:
            inputs += map(dense, self.bypass.inputs)
            weights.append(dense(pad(self.bypass.weight, 0, 32)))
        output = self.x.new_empty(*self.output_shape[:-1], 8 * ceil_div(self.outputs, 8))
        arguments = {"inputs": inputs, "weights": weights, "channels": [x.shape[-1] for x in inputs]}
        arguments |= self._geometry(problem, plan) | self._epilogue(output)
        if self.leaves_row_sums:
            strips = ceil_div(problem.columns, plan.columns) * plan.strips_across(problem)
            arguments["row_sums"] = row_sums.attach(output, strips)

        grid: tuple[int, ...] = (tiles, plan.split)
        maps = b""
        if problem.hopper:
            arguments["run_length"] = run_length = plan.run_length(problem, card.multiprocessors)
            grid = (plan.split, ceil_div(tiles, run_length))
            maps = self._maps(plan, inputs, weights)
        elif plan.split > 1:
            sums = tiles * plan.split * plan.rows * plan.columns
            arguments["partials"] = output.new_empty(sums, dtype=torch.float32)
            arguments["arrivals"] = card.counters(tiles)
        card.launch(
            self.variant(card, plan),
            arguments,
            grid,
            plan.threads(problem),
            shared_bytes=plan.shared_bytes(problem),
            cluster=plan.split if problem.hopper else 1,
            maps=maps,
        )
        return output if self.outputs % 8 == 0 else output[..., : self.outputs].contiguous()

    @property
    def _filters(self) -> Filters:
        name = f"cuda filters, {self.phases} phases"
        if name not in self.layer.derived:
            self.layer.derived[name] = Filters.of(self.conv, self.upsample)
        return self.layer.derived[name]

    @property
    def _pointwise(self) -> bool:
        return (*self.conv.weight.shape[1:3], *self.conv.stride, *self.conv.padding) == (1, 1, 1, 1, 0, 0)

    @property
    def _same_size_3x3(self) -> bool:
        return (*self.conv.weight.shape[1:3], *self.conv.stride, *self.conv.padding) == (3, 3, 1, 1, 1, 1)

    def _geometry(self, problem: Problem, plan: GemmPlan) -> dict[str, Any]:
        *_, taps_y, taps_x, channels = self._filters.weight.shape
        column_tiles = ceil_div(problem.columns, plan.columns)
        channel_steps = ceil_div(channels, depth(problem.hopper))
        return {
            "rows": problem.rows,
            "columns": problem.columns,
            "phases": problem.phases,
            "steps": problem.steps,
            "tiles": plan.tiles(problem),
            "column_tiles": divisor(column_tiles),
            "band_tiles": divisor(column_tiles * problem.phases),
            "pointwise": self._pointwise,
            "height": self.image_shape[1],
            "width": self.image_shape[2],
            "windows_y": divisor(self.windows[0]),
            "windows_x": divisor(self.windows[1]),
            "taps_y": taps_y,
            "taps_x": divisor(taps_x),
            "tap_steps": taps_y * taps_x * channel_steps,
            "inner_steps": divisor(taps_y * taps_x if plan.patches else channel_steps),
            "stride_y": self.conv.stride[0],
            "stride_x": self.conv.stride[1],
            "padding_y": self.conv.padding[0],
            "padding_x": self.conv.padding[1],
        }

    def _epilogue(self, output: Tensor) -> dict[str, Any]:
        image_rows, outputs = output.shape[1:-1].numel(), output.shape[-1]
        arguments = {
            "output": output,
            "outputs": outputs,
            "image_rows": divisor(image_rows),
            "bias": self._filters.bias,
            "scale": None if self.scale is None else self.scale.contiguous(),
            "silu": self.silu,
            "relu": self.relu,
            "moments": moments.attach(output) if self.leaves_moments else None,
        }
        if isinstance(self.layer, Linear) and self.layer.norm and (sums := row_sums.of(self.x)) is not None:
            arguments |= {"eps": self.layer.norm.eps, "input_sums": sums, "input_strips": len(sums)}
        if self.shift is not None:
            addend, rows_per_addend = strided(pad(self.shift, -1, 8)), image_rows
        elif self.residual is not None:
            addend, rows_per_addend = dense(pad(self.residual, -1, 8)).view(-1, outputs), 1
        else:
            return arguments
        return arguments | {
            "addend": addend,
            "addend_stride": addend.stride(0),
            "addend_rows": divisor(len(addend)),
            "rows_per_addend": divisor(rows_per_addend),
        }

    def _maps(self, plan: GemmPlan, inputs: list[Tensor], weights: list[Tensor]) -> bytes:
        conv = self.conv
        if plan.patches:
            sides = zip(inputs, (10, 8, 8), strict=False)
            input_maps = [tensor_maps.tiles(x, 1, side, side) for x, side in sides]
        else:
            input_maps = [tensor_maps.tiles(x.view(-1, x.shape[-1]), plan.rows) for x in inputs]
        if not (plan.patches or self._pointwise):
            taps = conv.weight.shape[1:3]
            input_maps[0] = tensor_maps.windows(inputs[0], plan.rows, taps, conv.stride, conv.padding)
        weight_maps = [
            tensor_maps.tiles(reordered(w, self.geglu), plan.columns // 32, 4, 4, 2) for w in weights
        ]
        unused = [tensor_maps.UNUSED] * 2
        return b"".join((input_maps + unused)[:3] + (weight_maps + unused)[:2])
