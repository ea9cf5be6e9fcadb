"""Fills the GEMM kernels' `struct Arguments` from a planned call's tensors, and launches."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from sdfast.backends.cuda.call import Plan, ceil_div
from sdfast.backends.cuda.device import Device
from sdfast.backends.cuda.filters import pad
from sdfast.backends.cuda.gemm_problem import BAND, Problem
from sdfast.backends.cuda.sources import divisor
from sdfast.backends.cuda.winograd import WinogradPlan
from sdfast.backends.operands import Activation, Conv, Epilogue, Linear, Quantised


def run(
    device: Device,
    plan: Plan,
    problem: Problem,
    x: Tensor | Quantised,
    layer: Linear | Conv,
    epilogue: Epilogue,
    row_statistics: Tensor | None,
    prompt: Sequence[Tensor] = (),
) -> Activation:
    """`prompt` is the keys and values of a problem that has heads."""
    *leading, outputs = layer.output_shape(x.shape)
    problem, filters = problem.tiled(plan), layer.packed
    result = _empty(filters.bias.new_empty(*leading, 8 * ceil_div(outputs, 8)), problem, plan)
    weights = [filters.weight.flatten(0, 1).flatten(1), *[filters.bypass] * bool(epilogue.bypass)]
    if isinstance(plan, WinogradPlan):
        weights.append(plan.mix_lines(problem, device, weights[0]))
    arguments: dict[str, Any] = {}
    maps = b""
    if device.launches:  # precompiling needs no arguments, and they are most of a call's time
        first = (
            x.values.view(layer.dtype) if isinstance(x, Quantised) else pad(x, -1, 8).view(*problem.image, -1)
        )
        inputs = [first, *epilogue.bypass, *prompt]
        arguments, maps = plan.extras(problem, device, inputs, weights)
        arguments |= {"inputs": inputs, "weights": weights, "bias": filters.bias}
        if isinstance(x, Quantised):
            arguments |= {"weight_peaks": layer.peaks, "input_scales": x.scales}
        arguments |= _geometry(problem, plan) | _epilogue(epilogue, result)
        if isinstance(layer, Linear) and layer.norm and row_statistics is not None:
            strips = len(row_statistics)
            arguments |= {"eps": layer.norm.eps, "input_statistics": row_statistics, "input_strips": strips}
    device.launch(plan.launch(problem, device.arch), arguments, maps)
    return result if outputs % 8 == 0 else Activation(result.tensor[..., :outputs].contiguous())


def _empty(output: Tensor, problem: Problem, plan: Plan) -> Activation:
    groups = rows = None
    if problem.group_statistics:
        bands = problem.rows * problem.phases // BAND // len(output)
        groups = output.new_empty(len(output), bands, output.shape[-1] // 2, 2, dtype=torch.float32)
    if problem.row_statistics:
        strips = ceil_div(problem.columns, plan.columns) * plan.warps_across
        rows = output.new_empty(strips, problem.rows, 2, dtype=torch.float32)
    return Activation(output, groups, rows)


def _geometry(problem: Problem, plan: Plan) -> dict[str, Any]:
    column_tiles = ceil_div(problem.columns, plan.columns)
    return {
        "rows": problem.rows,
        "columns": problem.columns,
        "channels": problem.channels,
        "phases": problem.phases,
        "steps": problem.steps(plan.depth),
        "tap_steps": problem.tap_steps(plan.depth),
        "inner_steps": divisor(
            math.prod(problem.taps) if plan.halo else ceil_div(problem.channels[0], plan.depth)
        ),
        "tiles": problem.tiles(plan),
        "column_tiles": divisor(column_tiles),
        "band_tiles": divisor(column_tiles * problem.phases),
        "pointwise": problem.pointwise,
        "height": problem.image[1],
        "width": problem.image[2],
        "windows_y": divisor(problem.windows[0]),
        "windows_x": divisor(problem.windows[1]),
        "cells_y": divisor(problem.cells[0]),
        "cells_x": divisor(problem.cells[1]),
        "taps_y": problem.taps[0],
        "taps_x": divisor(problem.taps[1]),
        "stride_y": problem.stride[0],
        "stride_x": problem.stride[1],
        "padding_y": problem.padding[0],
        "padding_x": problem.padding[1],
    }


def _epilogue(epilogue: Epilogue, result: Activation) -> dict[str, Any]:
    image_rows, outputs = result.tensor.shape[1:-1].numel(), result.tensor.shape[-1]
    arguments = {
        "output": result.tensor,
        "group_statistics": result.group_statistics,
        "row_statistics": result.row_statistics,
        "outputs": outputs,
        "image_rows": divisor(image_rows),
        "scale": epilogue.scale,
        "silu": epilogue.silu,
        "relu": epilogue.relu,
    }
    if epilogue.shift is not None:
        addend, rows_per_addend = pad(epilogue.shift, -1, 8), image_rows
    elif epilogue.residual is not None:
        addend, rows_per_addend = pad(epilogue.residual, -1, 8).view(-1, outputs), 1
    else:
        return arguments
    return arguments | {
        "addend": addend,
        "addend_stride": addend.stride(0),
        "addend_rows": divisor(len(addend)),
        "rows_per_addend": divisor(rows_per_addend),
    }
