"""Launches the direct convolution, which also serves linear layers."""

import math
from typing import NamedTuple, Self

import numpy as np
import torch

from sdfast.backends.opencl.device import Array, Device
from sdfast.backends.operands import Conv


class Tile(NamedTuple):
    """What one work-group computes; conv2d.cl explains."""

    pixels: int
    outputs: int
    depth: int
    item_pixels: int
    lanes: int = 4
    unroll: int = 64

    @property
    def items(self) -> int:
        return self.pixels // self.item_pixels * self.outputs // (2 * self.lanes)

    def groups(self, pixels: int, columns: int) -> tuple[int, int]:
        return math.ceil(pixels / self.pixels), math.ceil(columns / self.outputs)


# The fastest of a sweep on an H200. The last two are for layers with few outputs.
GPU_TILES = _LARGE, _MEDIUM, _SMALL, _THIN, _SHALLOW = (
    Tile(128, 64, 16, 8),
    Tile(64, 64, 16, 4),
    Tile(32, 32, 32, 2),
    Tile(128, 8, 16, 1),
    Tile(128, 8, 8, 1),
)
_CPU_TILE = Tile(64, 64, 32, 8, lanes=16, unroll=1)
_FILTER_PADDING = (32, 64)  # every tile's depth and outputs divide these


def choose_tile(device: Device, pixels: int, depth: int, columns: int) -> Tile:
    """Larger tiles load less for their arithmetic, but must be many enough to keep every unit busy."""
    if device.is_cpu:
        return _CPU_TILE
    if device.most_items < _LARGE.items:
        return _SMALL
    if columns <= 2 * _THIN.outputs:
        return _THIN if depth > _SHALLOW.depth else _SHALLOW
    for tile, groups_per_unit in ((_LARGE, 4), (_MEDIUM, 1)):
        enough = math.prod(tile.groups(pixels, columns)) >= groups_per_unit * device.compute_units
        if enough and columns >= tile.outputs:
            return tile
    return _SMALL


class Filter(NamedTuple):
    """A layer's weights on the device, transposed and padded so that the kernel needs no bounds for them."""

    layer: Conv
    geglu: bool
    weight: Array  # [taps * inputs, outputs], with GEGLU the values and then the gates
    bias: Array

    @classmethod
    def upload(cls, device: Device, layer: Conv, geglu: bool = False) -> Self:
        weight = layer.weight.detach().cpu().flatten(1).unflatten(0, (1 + geglu, -1))
        # An fp16 checkpoint that was widened on loading needs only half the memory, for the same results.
        if all(torch.equal(part, part.half().to(part.dtype)) for part in (weight[0, 0], weight)):
            weight = weight.half()
        halves, outputs, depth = weight.shape
        rows, columns = (
            size + -size % unit for size, unit in zip((depth, outputs), _FILTER_PADDING, strict=True)
        )
        padded, bias = weight.new_zeros(rows, halves, columns), torch.zeros(halves, columns)
        padded[:depth, :, :outputs] = weight.permute(2, 0, 1)
        if layer.bias is not None:
            bias[:, :outputs] = layer.bias.detach().view(halves, outputs)
        shape_only = Conv(layer.weight.to("meta"), None, layer.stride, layer.padding)
        return cls(shape_only, geglu, device.keep(padded.flatten(1)), device.keep(bias))


class Geometry(NamedTuple):
    """The struct of patches.cl."""

    height: int
    width: int
    channels: int
    upsample: int
    taps_x: int
    depth: int
    stride_y: int
    stride_x: int
    padding_y: int
    padding_x: int
    output_height: int
    output_width: int
    pixels: int

    @classmethod
    def of(cls, image: Array, layer: Conv, upsample: bool = False) -> Self:
        batch, height, width, channels = image.shape
        _, taps_y, taps_x, inputs = layer.weight.shape
        size = layer.windows(height << upsample, width << upsample)
        if channels != inputs or min(size) < 1:
            raise ValueError(
                f"an input of {image.shape} does not fit a filter of {tuple(layer.weight.shape)}"
            )
        window = (taps_x, taps_y * taps_x * channels, *layer.stride, *layer.padding)
        return cls(height, width, channels, upsample, *window, *size, batch * math.prod(size))


def conv2d(
    device: Device,
    image: Array,
    filter: Filter,
    *,
    upsample: bool = False,
    bypass: Array | None = None,
    shift: Array | None = None,
    silu: bool = False,
    scale: Array | None = None,
    residual: Array | None = None,
    relu: bool = False,
) -> Array:
    """`Backend.conv2d`, with the bypass already multiplied out."""
    geometry, columns = Geometry.of(image, filter.layer, upsample), len(filter.layer.weight)
    outputs = columns // (1 + filter.geglu)
    output = device.empty(
        (image.shape[0], geometry.output_height, geometry.output_width, outputs), image.dtype
    )
    shift_stride = outputs if shift and shift.shape[0] > 1 else 0
    residual_pixels = math.prod(residual.shape[:-1]) if residual else 1
    epilogue = (outputs, filter.weight.shape[1], shift_stride, residual_pixels, silu, relu)
    tile = choose_tile(device, geometry.pixels, geometry.depth, columns)
    defines = {
        "ACTIVATION": image.dtype,
        "WEIGHT": filter.weight.dtype,
        "ALIGNED": geometry.channels % 4 == 0,
        "GEGLU": filter.geglu,
        "TILE_PIXELS": tile.pixels,
        "TILE_OUTPUTS": tile.outputs,
        "TILE_DEPTH": tile.depth,
        "ITEM_PIXELS": tile.item_pixels,
        "LANES": tile.lanes,
        "UNROLL": tile.unroll,
    }
    event = device.launch(
        ("storage", "patches", "conv2d"),
        defines,
        tile.groups(geometry.pixels, columns),
        tile.items,
        *(image, filter.weight, filter.bias, bypass, shift, scale, residual, output),
        *(np.array(struct, np.int32) for struct in (geometry, epilogue)),
    )
    return output._replace(event=event)


def im2col(device: Device, image: Array, layer: Conv) -> Array:
    """The patches as an image with one channel for each tap and input, and zeros up to a multiple of four."""
    geometry, items = Geometry.of(image, layer), min(256, device.most_items)
    vectors = math.ceil(geometry.depth / 4)
    matrix = device.empty(
        (image.shape[0], geometry.output_height, geometry.output_width, 4 * vectors), image.dtype
    )
    defines = {"ACTIVATION": image.dtype, "ALIGNED": geometry.channels % 4 == 0, "LANES": 4}
    groups = [math.ceil(geometry.pixels * vectors / items)]
    arguments = (image, matrix, np.array(geometry, np.int32))
    return matrix._replace(
        event=device.launch(("storage", "patches", "im2col"), defines, groups, items, *arguments)
    )
