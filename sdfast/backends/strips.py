"""Runs a VAE on an image too large for the GPU: large images rest in host memory between layers.

They visit the GPU a strip of rows at a time. The result is that of the whole image, with no seams: a
convolution reads the rows beyond its strip, and a GroupNorm measures all strips before it changes any.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from sdfast.backends.operands import PLAIN, Activation, Conv, Epilogue, Linear, Norm
from sdfast.backends.protocol import Backend
from sdfast.backends.pytorch import TorchBackend
from sdfast.backends.transfers import download_into, upload

STRIP_ELEMENTS = 1 << 23  # an image of more leaves the GPU


class Strips(TorchBackend):
    capturable = False

    def __init__(self, ops: Backend, device: torch.device) -> None:
        self._ops, self._device = ops, device

    def conv2d(self, x: Tensor, layer: Conv, epilogue: Epilogue = PLAIN) -> Activation:
        shape = layer.output_shape(x.shape)
        output, up, stride = self._empty(shape, x), 1 + layer.upsample, layer.stride[0]
        rim = stride * layer.weight.shape[1]  # rows whose results are wrong for the padding, and are cut off
        for rows in _strips(shape[1], max(x.numel(), math.prod(shape))):
            first = max(rows.start // up * stride - rim, 0)
            window, offset = x[:, first : -(-rows.stop // up) * stride + rim], first * up // stride
            beside = slice(offset, offset + layer.output_shape(window.shape)[1])
            strip = self._ops.conv2d(
                self._fetch(window), layer, self._fetch_epilogue(epilogue, beside)
            ).tensor
            download_into(output[:, rows], strip[:, rows.start - offset : rows.stop - offset])
        return Activation(output)

    def group_norm(self, parts: Sequence[Activation], norm: Norm, *, silu: bool = False) -> Tensor:
        ((x, *_),) = parts
        if x.numel() <= STRIP_ELEMENTS:
            return self._ops.group_norm(parts, norm, silu=silu)
        strips, output = list(_strips(x.shape[1], x.numel())), self._empty(x.shape, x)

        def groups(rows: slice) -> Tensor:
            return self._fetch(x[:, rows]).float().unflatten(-1, (norm.groups, -1))

        measured = [torch.var_mean(groups(rows), (1, 2, 4), correction=0, keepdim=True) for rows in strips]
        variances, means = map(torch.stack, zip(*measured, strict=True))
        shares = means.new_tensor([(rows.stop - rows.start) / x.shape[1] for rows in strips])
        mean = means.movedim(0, -1) @ shares
        variance = (variances + (means - mean) ** 2).movedim(0, -1) @ shares
        gain = torch.rsqrt(variance + norm.eps) * norm.weight.view(norm.groups, -1)
        for rows in strips:
            y = torch.addcmul(norm.bias.view(norm.groups, -1), groups(rows) - mean, gain).flatten(-2)
            download_into(output[:, rows], (F.silu(y, inplace=True) if silu else y).to(x.dtype))
        return output

    # Attention needs all pixels at once, but works where the image is smallest.

    def linear(
        self, x: Tensor, layer: Linear, epilogue: Epilogue = PLAIN, row_statistics: Tensor | None = None
    ) -> Activation:
        y = self._ops.linear(self._fetch(x), layer, self._fetch_epilogue(epilogue, slice(None)))
        return Activation(y.tensor)

    def attention(self, query: Tensor, key: Tensor, value: Tensor, heads: int) -> Tensor:
        return self._ops.attention(query, key, value, heads)

    def _empty(self, shape: Sequence[int], like: Tensor) -> Tensor:
        return like.new_empty(shape, device=self._device if math.prod(shape) <= STRIP_ELEMENTS else "cpu")

    def _fetch(self, x: Tensor) -> Tensor:
        return upload(x, self._device).contiguous()

    def _fetch_epilogue(self, epilogue: Epilogue, rows: slice) -> Epilogue:
        residual = None if epilogue.residual is None else self._fetch(epilogue.residual[:, rows])
        bypass = tuple(self._fetch(part[:, rows]) for part in epilogue.bypass)
        return replace(epilogue, residual=residual, bypass=bypass, statistics=None)


def _strips(height: int, elements: int) -> Iterator[slice]:
    """Of an even number of rows, so that none starts inside a doubled pixel."""
    rows = max(height * STRIP_ELEMENTS // elements // 2 * 2, 2)
    return (slice(first, min(first + rows, height)) for first in range(0, height, rows))
