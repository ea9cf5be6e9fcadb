"""Fast precision's arithmetic, in plain PyTorch: INT8 after a Hadamard rotation, with no calibration.

A few channels of a trained network are far larger than the rest, and would take all of INT8's range. An
orthogonal matrix spreads them over their neighbours, and the same one on the weights leaves each product as
it was. kernels/cuda/rotation.cuh has the same matrix.
"""

from dataclasses import replace
from functools import reduce

import torch
import torch.nn.functional as F
from torch import Tensor

from sdfast.backends.operands import CELL, Conv, Linear, Norm, Quantised, SomeMatMul

GROUP = 64  # channels that are rotated together
KEY_TILE = 64  # keys that share a scale


def rotate(x: Tensor) -> Tensor:
    """In float32 at least. The matrix's rows are in the order in which the kernels' lanes load channels."""
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    four = 0.5 - torch.eye(4, dtype=wide.dtype, device=x.device)
    matrix = reduce(torch.kron, [four] * 3).view(4, 2, 8, GROUP).transpose(0, 1).reshape(GROUP, GROUP)
    return (wide.unflatten(-1, (-1, GROUP)) @ matrix).flatten(-2)


def takes(layer: Linear | Conv) -> bool:
    return layer.weight.shape[-1] % GROUP == 0 and len(layer.weight) % 32 == 0


def quantise_layer(layer: SomeMatMul, norm: Norm | None = None) -> SomeMatMul:
    """With a scale for each output. The bias of a LayerNorm before it moves into its own."""
    bias, dtype = layer.bias_or_zeros, layer.dtype
    if norm:
        assert isinstance(layer, Linear)
        bias = (layer.weight.float() @ norm.bias.float() + bias).to(dtype)
        layer = replace(layer, norm=replace(norm, bias=torch.zeros_like(norm.bias)))
    rotated = rotate(layer.weight).flatten(1)
    peaks = rotated.abs().amax(1).clamp(torch.finfo(dtype).tiny).to(dtype)
    weight = rotated.mul_(127 / peaks[:, None].to(rotated.dtype)).round_().clamp_(-127, 127).to(torch.int8)
    return replace(layer, weight=weight.view(layer.weight.shape), bias=bias, peaks=peaks)


def quantise_rows(x: Tensor) -> Quantised:
    return Quantised(*_rounded(rotate(x).flatten(0, -2)), x.shape)


def quantise_cells(x: Tensor) -> Quantised:
    """For a 3x3 convolution: each cell of outputs gets its own copy of the pixels that it reads."""
    padded = F.pad(rotate(x), (0, 0, 1, 1 + -x.shape[2] % CELL, 1, 1 + -x.shape[1] % CELL))
    halos = padded.unfold(1, CELL + 2, CELL).unfold(2, CELL + 2, CELL).movedim(3, -1)
    return Quantised(*_rounded(halos.flatten(0, 2)), x.shape)


def multiply(x: Quantised, layer: Linear | Conv) -> Tensor:
    """With the bias, in float32 at least."""
    assert layer.peaks is not None
    values, weight = x.values.to(x.scales.dtype), layer.weight.to(x.scales.dtype)
    if isinstance(layer, Linear):
        y = (values @ weight.T * x.scales[:, None]).view(*x.shape[:-1], -1)
    else:
        images, height, width, _ = x.shape
        cells = F.conv2d(values.movedim(3, 1), weight.movedim(3, 1)).movedim(1, 3) * x.scales.view(
            -1, 1, 1, 1
        )
        grid = cells.unflatten(0, (images, -(-height // CELL), -1)).transpose(2, 3)
        y = grid.flatten(3, 4).flatten(1, 2)[:, :height, :width]
    return (y * (layer.peaks.to(y.dtype) / 127) + layer.bias_or_zeros).contiguous()


def round_for_attention(query: Tensor, key: Tensor) -> tuple[Tensor, Tensor]:
    """As in SageAttention, on [batch, heads, tokens, head size]. A softmax ignores what all keys share."""
    wide, count = torch.promote_types(key.dtype, torch.float32), key.shape[2]
    samples = torch.arange(1, 17, device=key.device) * (count - 1) // 17
    centred = key.to(wide) - key[:, :, samples].to(wide).mean(2, keepdim=True)
    tiles = F.pad(centred, (0, 0, 0, -count % KEY_TILE))

    def rounded(x: Tensor, shared: int) -> Tensor:
        values, scales = _rounded(x.reshape(-1, shared * x.shape[-1]))
        return (values * scales[:, None]).view(x.shape).to(key.dtype)

    return rounded(query.to(wide), 1), rounded(tiles, KEY_TILE)[:, :, :count]


def _rounded(x: Tensor) -> tuple[Tensor, Tensor]:
    """The values, and a scale for each entry of the first dimension."""
    scales = x.flatten(1).abs().amax(1).clamp(1e-30) / 127
    return (x / scales.view(-1, *[1] * (x.ndim - 1))).round().to(torch.int8).contiguous(), scales
