"""The operations in plain PyTorch: their definition, the CPU path, and the vendor's kernels on a GPU."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from sdfast.backends import contracts
from sdfast.backends.layout import channels_first, channels_last, join, repeat_batch
from sdfast.backends.operands import FP8, PLAIN, Activation, Conv, Epilogue, Linear, Norm, to_fp8
from sdfast.backends.protocol import Backend, Checksum

_CHECKSUM_ROW = 4096  # bytes


class TorchBackend(Backend):
    name, capturable = "torch", True
    fp8, half_sums = True, False  # FP8 is only emulated, which shows its picture

    def linear(
        self, x: Tensor, layer: Linear, epilogue: Epilogue = PLAIN, row_statistics: Tensor | None = None
    ) -> Activation:
        contracts.check_product(x, layer, epilogue, row_statistics)
        if layer.norm:
            x = self.layer_norm(x, layer.norm)
        wide = layer.widened()
        y = F.linear(x.to(wide.dtype), wide.weight, wide.bias)
        if layer.geglu:
            value, gate = y.chunk(2, dim=-1)
            y = value * F.gelu(gate)
        y = _finish(y, wide, epilogue)
        return Activation(to_fp8(y) if layer.output_dtype == FP8 else y)

    def conv2d(self, x: Tensor, layer: Conv, epilogue: Epilogue = PLAIN) -> Activation:
        contracts.check_product(x, layer, epilogue)
        x, layer = channels_first(x.to(layer.dtype)), layer.widened()
        if layer.upsample:
            x = F.interpolate(x, scale_factor=2.0)
        y = F.conv2d(x, channels_first(layer.weight), layer.bias, layer.stride, layer.padding)
        return Activation(_finish(channels_last(y), layer, epilogue))

    def attention(self, query: Tensor, key: Tensor, value: Tensor, heads: int) -> Tensor:
        contracts.check_attention(query, key, value, heads)
        query = repeat_batch(query, len(key))
        query, key, value = (x.unflatten(2, (heads, -1)).transpose(1, 2) for x in (query, key, value))
        return F.scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(2).contiguous()

    def group_norm(self, parts: Sequence[Activation], norm: Norm, *, silu: bool = False) -> Tensor:
        contracts.check_group_norm(parts, norm)
        x = channels_first(join(parts))
        y = channels_last(torch.group_norm(x, norm.groups, norm.weight, norm.bias, norm.eps))
        y = F.silu(y, inplace=True) if silu else y
        return to_fp8(y) if norm.fp8 else y

    def layer_norm(self, x: Tensor, norm: Norm) -> Tensor:
        contracts.check_layer_norm(x, norm)
        y = F.layer_norm(x, x.shape[-1:], norm.weight, norm.bias, norm.eps)
        return to_fp8(y) if norm.fp8 else y

    def sampler_step(
        self, prediction: Tensor, guidance: Tensor, terms: Tensor, weights: Tensor, mask: Tensor | None = None
    ) -> Tensor:
        contracts.check_sampler_step(prediction, guidance, terms, weights, mask)
        halves = prediction.to(terms.dtype).view(-1, *terms.shape[1:])
        terms[-1] = halves[0] + guidance.view(-1, 1, 1, 1) * (halves[-1] - halves[0])
        sums = (weights[..., None, None, None, None] * terms).sum(-5)
        return (sums if mask is None else sums[1].lerp(sums[0], mask[..., None])).to(prediction.dtype)

    def checksum(self, tensors: Sequence[Tensor]) -> Checksum:
        spans = list(map(bytes_of, tensors))
        return lambda: torch.cat([part for span in spans for part in _checksums(span)])


def bytes_of(x: Tensor) -> Tensor:
    """A view of all the memory from a tensor's first element to its last, whatever its strides."""
    reach = 1 + sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
    return x.detach().as_strided([reach if x.numel() else 0], [1]).view(torch.uint8)


def _checksums(span: Tensor) -> list[Tensor]:
    """The sums along a table's rows and down its columns: a value that moves changes one or the other."""
    start = min(-span.storage_offset() % 8, len(span))
    end = start + (len(span) - start) // _CHECKSUM_ROW * _CHECKSUM_ROW
    sums = [span[:start], span[end:]]
    if end > start:
        table = span[start:end].view(torch.int64).view(-1, _CHECKSUM_ROW // 8)
        sums += [table.sum(dimension).view(torch.uint8) for dimension in (0, 1)]
    return sums


def _finish(y: Tensor, layer: Linear | Conv, epilogue: Epilogue) -> Tensor:
    images = y.view(len(y), -1, y.shape[-1])
    if layer.bypass is not None:
        weights = layer.bypass.split([x.shape[-1] for x in epilogue.bypass], dim=1)
        for x, weight in zip(epilogue.bypass, weights, strict=True):
            images.flatten(0, 1).addmm_(x.flatten(0, -2), weight.T)
    if epilogue.shift is not None:
        images += epilogue.shift[:, None]
    if epilogue.silu:
        F.silu(y, inplace=True)
    if epilogue.scale is not None:
        images *= epilogue.scale[:, None, None]
    if epilogue.residual is not None:
        y.view(-1, *epilogue.residual.shape).add_(epilogue.residual)
    return y.relu_() if epilogue.relu else y
