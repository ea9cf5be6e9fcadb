"""The convolutional layers of a network: ResNet blocks, resampling and the output's head."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor

from sdfast.backends.layout import channels_first, channels_last, join
from sdfast.backends.operands import Activation, Epilogue
from sdfast.backends.protocol import Backend
from sdfast.networks.config import Config
from sdfast.networks.packing import Packer

FOR_GROUP_NORM = Epilogue(statistics="groups")


class Conditioning(NamedTuple):
    """What layers read besides their input, each raw (for the host's blocks) and already projected."""

    time: Tensor  # [batch or 1, embedding]
    shifts: Tensor  # [batch or 1, every ResNet's channels]
    text: Tensor  # [batch, tokens, width]
    keys_values: Tensor  # [batch, tokens, every cross-attention's keys and values]
    image_prompt: Tensor | None = None  # the same of an IP-Adapter, the values scaled by its strength


Layer = Callable[..., Activation]  # takes a backend, the conditioning or None, and its inputs


class ResNet:
    def __init__(self, name: str, config: Config, packer: Packer) -> None:
        norm1, norm2 = (packer.norm(f"{name}.norm{n}", config.eps, config.groups) for n in "12")
        conv1, conv2 = (packer.conv(f"{name}.conv{n}") for n in "12")
        if packer.has(f"{name}.conv_shortcut"):  # it lengthens the second convolution's reduction
            shortcut = packer.linear(f"{name}.conv_shortcut")
            biases = [bias for bias in (conv2.bias, shortcut.bias) if bias is not None]
            conv2 = replace(
                conv2, bypass=shortcut.weight, bias=sum(biases[1:], biases[0]) if biases else None
            )
        self.norm1, self.norm2 = packer.keep(norm1), packer.keep(norm2)
        self.conv1, self.conv2 = packer.keep_conv(conv1), packer.keep_conv(conv2)
        time = f"{name}.time_emb_proj"
        self.shift = packer.time.add(packer.linear(time)) if packer.has(time) else None

    def __call__(self, ops: Backend, conditioning: Conditioning, *parts: Activation) -> Activation:
        """`parts` is the input, and in the UNet's decoder a skip connection; they are never joined."""
        shift = conditioning.shifts[:, self.shift] if self.shift else None
        x = ops.conv2d(
            ops.conv_input(parts, self.norm1, self.conv1), self.conv1, replace(FOR_GROUP_NORM, shift=shift)
        )
        if self.conv2.bypass is None:
            epilogue = replace(FOR_GROUP_NORM, residual=join(parts))
        else:
            epilogue = replace(FOR_GROUP_NORM, bypass=tuple(part.tensor for part in parts))
        normalised = ops.conv_input([x], self.norm2, self.conv2)
        del x  # in a VAE, each of these is a large share of the peak of memory
        return ops.conv2d(normalised, self.conv2, epilogue)


class Downsample:
    def __init__(self, name: str, config: Config, packer: Packer) -> None:
        self.lopsided = config.lopsided
        self.conv = packer.keep(packer.conv(f"{name}.conv", stride=2, padded=not self.lopsided))

    def __call__(self, ops: Backend, conditioning: Conditioning, x: Activation) -> Activation:
        image = F.pad(x.tensor, (0, 0, 0, 1, 0, 1)) if self.lopsided else x.tensor
        return ops.conv2d(image, self.conv, FOR_GROUP_NORM)


class Upsample:
    def __init__(self, name: str, config: Config, packer: Packer) -> None:
        self.plain = packer.keep(packer.conv(f"{name}.conv"))
        self.doubling = packer.vary(self.plain, upsample=True)

    def __call__(self, ops: Backend, size: tuple[int, ...], x: Activation) -> Activation:
        if size == (2 * x.tensor.shape[1], 2 * x.tensor.shape[2]):
            return ops.conv2d(x.tensor, self.doubling, FOR_GROUP_NORM)
        return ops.conv2d(
            channels_last(F.interpolate(channels_first(x.tensor), size)), self.plain, FOR_GROUP_NORM
        )


class OutputHead:
    def __init__(self, config: Config, packer: Packer) -> None:
        self.norm = packer.keep(packer.norm("conv_norm_out", config.eps, config.groups))
        self.conv = packer.keep(packer.conv("conv_out"))

    def __call__(self, ops: Backend, x: Activation) -> Tensor:
        return ops.conv2d(ops.group_norm([x], self.norm, silu=True), self.conv).tensor
