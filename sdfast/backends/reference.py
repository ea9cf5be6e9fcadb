"""The operations in plain PyTorch: their definition, the CPU path, and the vendor's kernels on a GPU."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from sdfast.backends.weights import Bypass, Conv, Linear, Norm


class Backend:
    """Images are [batch, height, width, channels]. Other backends override what they have kernels for."""

    name = "torch"
    capturable = True  # whether its operations can be recorded in a CUDA graph

    def linear(
        self,
        x: Tensor,
        layer: Linear,
        *,
        geglu: bool = False,
        bypass: Bypass | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        """`x` times the weight, plus bias, bypass and residual. GEGLU gates one half by the other.

        Here and in `conv2d`, a residual with a smaller batch is repeated.
        """
        if layer.norm:
            x = self.layer_norm(x, layer.norm)
        y = F.linear(x, layer.weight, layer.bias)
        if geglu:
            value, gate = y.chunk(2, dim=-1)
            y = value * F.gelu(gate)
        return _add_residual(_add_bypass(y, bypass), residual)

    def conv2d(
        self,
        x: Tensor,
        layer: Conv,
        *,
        upsample: bool = False,
        bypass: Bypass | None = None,
        shift: Tensor | None = None,
        silu: bool = False,
        scale: Tensor | None = None,
        residual: Tensor | None = None,
        relu: bool = False,
    ) -> Tensor:
        """`relu(silu(conv(upsample(x)) + bias + bypass + shift) * scale + residual)`.

        `upsample` doubles each pixel, `shift` is [batch or 1, outputs] and `scale` is float32 [batch].
        """
        x = channels_first(x)
        if upsample:
            x = F.interpolate(x, scale_factor=2.0)
        y = channels_last(F.conv2d(x, channels_first(layer.weight), layer.bias, layer.stride, layer.padding))
        y = _add_bypass(y, bypass)
        if shift is not None:
            y += shift[:, None, None]
        if silu:
            F.silu(y, inplace=True)
        if scale is not None:
            y *= scale[:, None, None, None]
        y = _add_residual(y, residual)
        return y.relu_() if relu else y

    def attention(self, query: Tensor, key: Tensor, value: Tensor, heads: int) -> Tensor:
        """Inputs and output are [batch, tokens, heads * head size]; inputs may be slices of one tensor.

        A smaller batch of queries is repeated to match the keys.
        """
        query = repeat_batch(query, len(key))
        query, key, value = (x.unflatten(2, (heads, -1)).transpose(1, 2) for x in (query, key, value))
        return F.scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(2)

    def group_norm(self, parts: Sequence[Tensor], norm: Norm, *, silu: bool = False) -> Tensor:
        """Normalises one image, or two joined along their channels."""
        x = parts[0] if len(parts) == 1 else torch.cat(tuple(parts), dim=-1)
        y = channels_last(torch.group_norm(channels_first(x), norm.groups, norm.weight, norm.bias, norm.eps))
        return F.silu(y, inplace=True) if silu else y

    def layer_norm(self, x: Tensor, norm: Norm) -> Tensor:
        return F.layer_norm(x, x.shape[-1:], norm.weight, norm.bias, norm.eps)

    def sampler_step(self, prediction: Tensor, guidance: Tensor, terms: Tensor, weights: Tensor) -> Tensor:
        """Stores the guided prediction as the last of `terms`, and returns their weighted sum.

        `terms` is float32 [count, images, ...], `weights` [count] and `guidance` [images]. `prediction`
        has one entry per image or, with guidance, all unconditional entries and then all conditional ones.
        """
        halves = prediction.float().view(-1, *terms.shape[1:])
        terms[-1] = halves[0] + guidance.view(-1, 1, 1, 1) * (halves[-1] - halves[0])
        return (weights.view(-1, 1, 1, 1, 1) * terms).sum(0).to(prediction.dtype)

    def routes(self) -> dict[str, str]:
        """The kernel that served each shape so far, for backends that have a choice."""
        return {}


def repeat_batch(x: Tensor, batch: int) -> Tensor:
    """Both guidance halves are one tensor until the prompt first tells them apart."""
    return x if len(x) == batch else x.repeat(batch // len(x), *[1] * (x.ndim - 1))


def channels_first(x: Tensor) -> Tensor:
    return x.permute(0, 3, 1, 2)


def channels_last(x: Tensor) -> Tensor:
    return x.permute(0, 2, 3, 1).contiguous()


def _add_residual(y: Tensor, residual: Tensor | None) -> Tensor:
    if residual is not None:
        y.view(-1, *residual.shape).add_(residual)
    return y


def _add_bypass(y: Tensor, bypass: Bypass | None) -> Tensor:
    if bypass is not None:
        weights = bypass.weight.split([x.shape[-1] for x in bypass.inputs], dim=1)
        for x, weight in zip(bypass.inputs, weights, strict=True):
            y.view(-1, y.shape[-1]).addmm_(x.flatten(0, -2), weight.T)
    return y
