"""The encoders and decoders of Stable Diffusion's VAE and of TAESD."""

from dataclasses import replace
from typing import Any

import torch
from diffusers.models.unets import unet_2d_blocks as stages
from torch import Tensor, nn

from sdfast.backends.operands import Conv, Epilogue
from sdfast.backends.reference import Backend
from sdfast.blocks.attention import ImageAttention
from sdfast.blocks.layers import FOR_GROUP_NORM, Layer, OutputHead, ResNet
from sdfast.blocks.network import Network, pack_units, pack_upsampler
from sdfast.blocks.packing import Packer, expect, require
from sdfast.blocks.stock import fused_or_stock


class Coder(Network):
    """An encoder or a decoder. One image fills the GPU, so callers give it one at a time."""

    def __init__(self, model: Any, packer: Packer) -> None:
        super().__init__(model, packer)
        self.too_large_to_record: set[torch.Size] = set()

    def forward(self, ops: Backend, x: Tensor) -> Tensor:
        raise NotImplementedError


class Encoder(Coder):
    def __init__(self, model: Any, packer: Packer) -> None:
        super().__init__(model, packer)
        self.conv_in = packer.keep(packer.conv(model.conv_in))
        for stage in model.down_blocks:
            expect(stage, stages.DownEncoderBlock2D)
        self.down = [layer for stage in model.down_blocks for (layer,) in pack_units(stage, packer)]
        self.middle, self.head = _pack_middle(model.mid_block, packer), OutputHead(model, packer)

    def forward(self, ops: Backend, x: Tensor) -> Tensor:
        features = ops.conv2d(x, self.conv_in, FOR_GROUP_NORM)
        for layer in (*self.down, *self.middle):
            features = layer(ops, None, features)
        return self.head(ops, features)


class Decoder(Coder):
    def __init__(self, model: Any, packer: Packer) -> None:
        super().__init__(model, packer)
        self.conv_in = packer.keep(packer.conv(model.conv_in))
        self.middle = _pack_middle(model.mid_block, packer)
        self.up: list[tuple[list[Layer], Layer | None]] = []
        for stage in model.up_blocks:
            expect(stage, stages.UpDecoderBlock2D)
            self.up.append(
                ([resnet for (resnet,) in pack_units(stage, packer)], pack_upsampler(stage, packer))
            )
        self.head = OutputHead(model, packer)

    def forward(self, ops: Backend, x: Tensor) -> Tensor:
        features = ops.conv2d(x, self.conv_in, FOR_GROUP_NORM)
        for layers, upsample in [(self.middle, None), *self.up]:
            for layer in layers:
                features = layer(ops, None, features)
            if upsample:
                features = upsample(ops, tuple(2 * side for side in features.tensor.shape[1:3]), features)
        return self.head(ops, features)


def _pack_middle(block: Any, packer: Packer) -> list[Layer]:
    expect(block, stages.UNetMidBlock2D)
    first, *others = block.resnets
    layers = [fused_or_stock(ResNet, first, packer)]
    for attention, resnet in zip(block.attentions, others, strict=True):
        if attention is not None:
            layers.append(fused_or_stock(ImageAttention, attention, packer))
        layers.append(fused_or_stock(ResNet, resnet, packer))
    return layers


class TinyCoder(Coder):
    """TAESD: convolutions and ReLUs alone."""

    def __init__(self, model: Any, packer: Packer) -> None:
        super().__init__(model, packer)
        # Each step is one convolution, or the three of a residual block, and whether ReLUs follow them.
        self.steps: list[tuple[list[Conv], bool]] = []
        for previous, module in zip([None, *model.layers], model.layers, strict=False):
            expect(module, stages.AutoencoderTinyBlock, nn.Upsample, nn.Conv2d, nn.ReLU)
            if isinstance(module, nn.Upsample):
                require((module.mode, module.scale_factor) == ("nearest", 2), "an upsampling variant")
            elif isinstance(module, nn.ReLU):
                self.steps[-1] = self.steps[-1][0], True
            elif isinstance(module, nn.Conv2d):
                conv = replace(packer.conv(module), upsample=isinstance(previous, nn.Upsample))
                self.steps.append(([packer.keep(conv)], False))
            else:
                expect(module.skip, nn.Identity)
                self.steps.append(([packer.keep(packer.conv(conv)) for conv in module.conv[::2]], True))

    def forward(self, ops: Backend, x: Tensor) -> Tensor:
        for (*inner, last), relu in self.steps:
            residual = x if inner else None
            for conv in inner:
                x = ops.conv2d(x, conv, Epilogue(relu=True)).tensor
            x = ops.conv2d(x, last, Epilogue(residual=residual, relu=relu)).tensor
        return x


class TinyEncoder(TinyCoder):
    def forward(self, ops: Backend, x: Tensor) -> Tensor:
        return super().forward(ops, (x + 1) / 2)


class TinyDecoder(TinyCoder):
    def forward(self, ops: Backend, x: Tensor) -> Tensor:
        return super().forward(ops, torch.tanh(x / 3) * 3) * 2 - 1
