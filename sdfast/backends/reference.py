"""The operations in plain PyTorch: their definition, the CPU path, and the vendor's kernels on a GPU."""

from collections.abc import Sequence
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from sdfast.backends import contracts
from sdfast.backends.operands import FP8, PLAIN, Activation, Conv, Epilogue, Linear, Norm, Weights, to_fp8


class Backend:
    """Images are [batch, height, width, channels]. Other backends override what they have kernels for."""

    name = "torch"
    capturable = True  # whether its operations can be recorded in a CUDA graph
    # What fast precision comes to here. PyTorch's operations only emulate FP8, which shows its picture.
    fp8, half_sums = True, False

    def pack(self, layer: Weights) -> Weights:
        """The layer as this backend's operations take it. Its weights must not change afterwards."""
        return layer

    def lasting(self, weight: Tensor) -> Tensor:
        """The same values, where they hold no memory that packing has freed around them."""
        return weight

    def park(self, weight: Tensor) -> Tensor:
        """The same values for the same device, where possible in none of that device's own memory."""
        return weight

    def is_parked(self, weight: Tensor) -> bool:
        return False

    def leave_free(self, headroom: int) -> None:
        """From now on, packing parks the layers that would leave the device fewer free bytes than this."""

    def paired(self) -> Self:
        """This backend, for calls that share the GPU with like calls on another stream."""
        return self

    def precompiling(self) -> Self:
        """This backend, for a run that only shows which kernels it needs. Its results may be rubbish."""
        return self

    def wait_for_kernels(self) -> None:
        """Waits until those that such a run asked for are ready."""

    def settle(self) -> None:
        """Waits for all compiling in the background, which would disturb a timing."""

    def linear(
        self, x: Tensor, layer: Linear, epilogue: Epilogue = PLAIN, row_statistics: Tensor | None = None
    ) -> Activation:
        """`row_statistics` are those of `x`, for a layer with a norm."""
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
        """Inputs and output are [batch, tokens, heads * head size]; inputs may be slices of one tensor.

        A smaller batch of queries is repeated to match the keys.
        """
        contracts.check_attention(query, key, value, heads)
        query = repeat_batch(query, len(key))
        query, key, value = (x.unflatten(2, (heads, -1)).transpose(1, 2) for x in (query, key, value))
        return F.scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(2).contiguous()

    def prompt_attention(
        self,
        x: Tensor,
        layer: Linear,
        key: Tensor,
        value: Tensor,
        heads: int,
        row_statistics: Tensor | None = None,
    ) -> Tensor:
        """Attention of the queries that `layer` makes of an image's pixels. The output is an image too."""
        query = self.linear(x, layer, row_statistics=row_statistics).tensor
        return self.attention(query.flatten(1, 2), key, value, heads).unflatten(1, query.shape[1:3])

    def group_norm(self, parts: Sequence[Activation], norm: Norm, *, silu: bool = False) -> Tensor:
        """Normalises one image, or two joined along their channels."""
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
        """Stores the guided prediction as the last of `terms`, and returns their weighted sum.

        `terms` is float32 [count, images, ...], `weights` [count] and `guidance` [images]. `prediction`
        has one entry per image or, with guidance, all unconditional entries and then all conditional ones.

        With a `mask` [images, height, width], `weights` is [2, count]: for where it is 1, and where it is 0.
        """
        contracts.check_sampler_step(prediction, guidance, terms, weights, mask)
        halves = prediction.to(terms.dtype).view(-1, *terms.shape[1:])
        terms[-1] = halves[0] + guidance.view(-1, 1, 1, 1) * (halves[-1] - halves[0])
        sums = (weights[..., None, None, None, None] * terms).sum(-5)
        return (sums if mask is None else sums[1].lerp(sums[0], mask[..., None])).to(prediction.dtype)

    def routes(self) -> dict[str, str]:
        """The kernel that served each shape so far, for backends that have a choice."""
        return {}


def repeat_batch(x: Tensor, batch: int) -> Tensor:
    """Both guidance halves are one tensor until the prompt first tells them apart."""
    return x if len(x) >= batch else x.repeat(batch // len(x), *[1] * (x.ndim - 1))


def join(parts: Sequence[Activation]) -> Tensor:
    return parts[0].tensor if len(parts) == 1 else torch.cat([part.tensor for part in parts], dim=-1)


def channels_first(x: Tensor) -> Tensor:
    return x.permute(0, 3, 1, 2)


def channels_last(x: Tensor) -> Tensor:
    return x.permute(0, 2, 3, 1).contiguous()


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
