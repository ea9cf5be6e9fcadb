"""The convolutional layers of a network: ResNet blocks and resampling."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from diffusers.models.downsampling import Downsample2D
from diffusers.models.resnet import ResnetBlock2D
from diffusers.models.upsampling import Upsample2D
from torch import Tensor, nn

from sdfast.backends.reference import channels_first, channels_last
from sdfast.backends.weights import Bypass
from sdfast.blocks.packing import Packer, expect, require


@dataclass
class Conditioning:
    """What layers read besides their input, each raw (for stock layers) and already projected."""

    time: Tensor  # [batch or 1, embedding]
    shifts: Tensor  # [batch or 1, every ResNet's channels]
    text: Tensor  # [batch, tokens, width]
    keys_values: Tensor  # [batch, tokens, every cross-attention's keys and values]


Layer = Callable[..., Tensor]


class ResNet:
    def __init__(self, block: Any, packer: Packer) -> None:
        expect(block, ResnetBlock2D)
        expect(block.nonlinearity, nn.SiLU)
        adds_time = block.time_embedding_norm == "default" or block.time_emb_proj is None
        plain = adds_time and not (block.up or block.down or block.skip_time_act)
        require(plain and block.output_scale_factor == 1, "a ResNet variant")
        self.ops = packer.ops
        self.norm1, self.norm2 = packer.norm(block.norm1), packer.norm(block.norm2)
        self.conv1, self.conv2 = packer.conv(block.conv1), packer.conv(block.conv2)
        self.shortcut = block.conv_shortcut and packer.linear(block.conv_shortcut)
        if self.shortcut and self.shortcut.bias is not None:
            self.conv2.bias = self.shortcut.bias + (0 if self.conv2.bias is None else self.conv2.bias)
        self.shift = block.time_emb_proj and packer.time.add(packer.linear(block.time_emb_proj))

    def __call__(self, conditioning: Conditioning, *parts: Tensor) -> Tensor:
        """`parts` is the input, and in the UNet's decoder a skip connection; they are never joined."""
        ops = self.ops
        shift = conditioning.shifts[:, self.shift] if self.shift else None
        x = ops.conv2d(ops.group_norm(parts, self.norm1, silu=True), self.conv1, shift=shift)
        x = ops.group_norm([x], self.norm2, silu=True)
        if self.shortcut:
            return ops.conv2d(x, self.conv2, bypass=Bypass(parts, self.shortcut.weight))
        return ops.conv2d(x, self.conv2, residual=parts[0] if len(parts) == 1 else torch.cat(parts, dim=-1))


class Downsample:
    def __init__(self, block: Any, packer: Packer) -> None:
        expect(block, Downsample2D)
        require(block.use_conv and block.norm is None and block.padding, "a downsampling variant")
        self.ops, self.conv = packer.ops, packer.conv(block.conv)

    def __call__(self, conditioning: Conditioning, x: Tensor) -> Tensor:
        return self.ops.conv2d(x, self.conv)


class Upsample:
    def __init__(self, block: Any, packer: Packer) -> None:
        expect(block, Upsample2D)
        plain = block.use_conv and block.interpolate and not block.use_conv_transpose
        require(plain and block.norm is None, "an upsampling variant")
        self.ops, self.conv = packer.ops, packer.conv(block.conv)

    def __call__(self, x: Tensor, size: tuple[int, ...]) -> Tensor:
        if size == (2 * x.shape[1], 2 * x.shape[2]):
            return self.ops.conv2d(x, self.conv, upsample=True)
        return self.ops.conv2d(channels_last(F.interpolate(channels_first(x), size)), self.conv)
