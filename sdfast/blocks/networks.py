"""The UNet, the ControlNet and the VAEs' decoders, as sequences of fused layers on channels-last images."""

import math
from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from diffusers.models.controlnets.controlnet import ControlNetConditioningEmbedding
from diffusers.models.unets import unet_2d_blocks as stages
from torch import Tensor, nn

from sdfast.backends.reference import repeat_batch
from sdfast.blocks.attention import ImageAttention, Transformer
from sdfast.blocks.layers import Conditioning, Downsample, Layer, ResNet, Upsample
from sdfast.blocks.packing import Packer, expect, require
from sdfast.blocks.stock import fused_or_stock

FREEU_FACTORS = ("s1", "s2", "b1", "b2")


def _units(stage: Any, packer: Packer) -> list[list[Layer]]:
    """A stage's ResNets, each with the transformer that follows it, if any."""
    units = [[fused_or_stock(ResNet, resnet, packer)] for resnet in stage.resnets]
    for unit, transformer in zip(units, getattr(stage, "attentions", ()), strict=False):
        unit.append(fused_or_stock(Transformer, transformer, packer))
    return units


def _upsampler(stage: Any, packer: Packer) -> Layer | None:
    return stage.upsamplers and fused_or_stock(Upsample, stage.upsamplers[0], packer)


def _run(layers: Sequence[Layer], conditioning: Conditioning | None, *inputs: Tensor) -> Tensor:
    for layer in layers:
        inputs = (layer(conditioning, *inputs),)
    return inputs[0]


class Network:
    def __init__(self, model: Any, packer: Packer) -> None:
        self.model, self.ops, self.fallbacks = model, packer.ops, packer.fallbacks

    @property
    def capturable(self) -> bool:
        """Stock layers may run any Python, which a graph would not repeat."""
        return self.ops.capturable and not self.fallbacks


class OutputHead:
    def __init__(self, model: Any, packer: Packer) -> None:
        expect(model.conv_act, nn.SiLU)
        self.ops, self.norm = packer.ops, packer.norm(model.conv_norm_out)
        self.conv = packer.conv(model.conv_out, feeds_norm=False)

    def __call__(self, x: Tensor) -> Tensor:
        return self.ops.conv2d(self.ops.group_norm([x], self.norm, silu=True), self.conv)


class Encoder(Network):
    """The half that the UNet and the ControlNet have in common."""

    def __init__(self, model: Any, packer: Packer) -> None:
        super().__init__(model, packer)
        self.conv_in = packer.conv(model.conv_in)
        self.down: list[list[Layer]] = []
        for stage in model.down_blocks:
            expect(stage, stages.CrossAttnDownBlock2D, stages.DownBlock2D)
            self.down += _units(stage, packer)
            if stage.downsamplers:
                self.down.append([fused_or_stock(Downsample, stage.downsamplers[0], packer)])
        expect(model.mid_block, stages.UNetMidBlock2DCrossAttn)
        self.middle = [layer for unit in _units(model.mid_block, packer) for layer in unit]
        self._pack_rest(model, packer)
        self.time_projection, self.text_projection = packer.time.take(), packer.text.take()

    def _pack_rest(self, model: Any, packer: Packer) -> None:
        raise NotImplementedError

    def project_time(self, time: Tensor) -> Tensor:
        """Stays on PyTorch: its rows are the steps, and no step count should need a kernel choice."""
        layer = self.time_projection
        return F.linear(F.silu(time), layer.weight, layer.bias) if layer else time

    def project_text(self, text: Tensor) -> Tensor:
        return self.ops.linear(text, self.text_projection) if self.text_projection else text

    def condition(self, time: Tensor, text: Tensor) -> Conditioning:
        return Conditioning(time, self.project_time(time), text, self.project_text(text))

    def encode(self, conditioning: Conditioning, latents: Tensor, hint: Tensor | None = None) -> list[Tensor]:
        """Every skip connection, then the middle's output. `latents` may stand for both guidance halves."""
        features = [self.ops.conv2d(latents, self.conv_in, residual=hint)]
        for unit in (*self.down, self.middle):
            features.append(_run(unit, conditioning, features[-1]))
        return features


class UNet(Encoder):
    def _pack_rest(self, model: Any, packer: Packer) -> None:
        require(not model.config.center_input_sample, "a centred input")
        self.up: list[tuple[list[list[Layer]], Layer | None]] = []
        for stage in model.up_blocks:
            expect(stage, stages.CrossAttnUpBlock2D, stages.UpBlock2D)
            require(not all(getattr(stage, factor, None) for factor in FREEU_FACTORS), "FreeU")
            self.up.append((_units(stage, packer), _upsampler(stage, packer)))
        self.bottom = -1 - len(self.up[0][0])  # the first of the features that the first stage reads
        self.head = OutputHead(model, packer)

    def decode_bottom(self, conditioning: Conditioning, features: Sequence[Tensor]) -> Tensor:
        """The decoder's first stage, on `features[self.bottom:]`."""
        *skips, x = features
        for unit in self.up[0][0]:
            x = _run(unit, conditioning, x, skips.pop())
        return x

    def decode_rest(self, conditioning: Conditioning, x: Tensor, features: Sequence[Tensor]) -> Tensor:
        skips = list(features)
        for (_, upsample), (units, _) in pairwise(self.up):
            if upsample:
                x = upsample(x, skips[-1].shape[1:3])
            for unit in units:
                x = _run(unit, conditioning, x, skips.pop())
        return self.head(x)

    def forward(self, latents: Tensor, time: Tensor, text: Tensor, residuals: list[Tensor]) -> Tensor:
        conditioning = self.condition(time, text)
        features = self.encode(conditioning, latents)
        if residuals:
            features = [x + residual for x, residual in zip(features, residuals, strict=True)]
        x = self.decode_bottom(conditioning, features[self.bottom :])
        return self.decode_rest(conditioning, x, features[: self.bottom])


class ControlNet(Encoder):
    def _pack_rest(self, model: Any, packer: Packer) -> None:
        config = model.config
        extra_embedding = model.class_embedding is not None or config.addition_embed_type
        require(not (extra_embedding or config.global_pool_conditions), "a ControlNet variant")
        embedding = model.controlnet_cond_embedding
        expect(embedding, ControlNetConditioningEmbedding)
        self.hint_convs = [
            packer.conv(conv, feeds_norm=False) for conv in (embedding.conv_in, *embedding.blocks)
        ]
        self.reduction = math.prod(conv.stride[0] for conv in self.hint_convs)  # pixels along one latent
        self.hint_out = packer.conv(embedding.conv_out, feeds_norm=False)
        if config.controlnet_conditioning_channel_order == "bgr":
            self.hint_convs[0].weight = self.hint_convs[0].weight.flip(-1)
        self.outputs = [
            packer.conv(conv) for conv in (*model.controlnet_down_blocks, model.controlnet_mid_block)
        ]

    def embed_hint(self, control: Tensor) -> Tensor:
        for conv in self.hint_convs:
            control = self.ops.conv2d(control, conv, silu=True)
        return self.ops.conv2d(control, self.hint_out)

    def steer(
        self,
        features: Sequence[Tensor],
        scales: Tensor,
        targets: Sequence[Tensor | None],
        part: slice = slice(None),
    ) -> list[Tensor]:
        """Adds the scaled residuals to `part` of the UNet's features. `scales` is [residuals, batch]."""
        residuals = list(zip(features, self.outputs, scales, targets, strict=True))
        return [
            self.ops.conv2d(repeat_batch(x, len(scale)), conv, scale=scale, residual=target)
            for x, conv, scale, target in residuals[part]
        ]

    def forward(
        self, latents: Tensor, time: Tensor, text: Tensor, control: Tensor, scales: Tensor
    ) -> list[Tensor]:
        features = self.encode(self.condition(time, text), latents, self.embed_hint(control))
        return self.steer(features, scales, [None] * len(features))


class Decoder(Network):
    def __init__(self, model: Any, packer: Packer) -> None:
        super().__init__(model, packer)
        self.conv_in = packer.conv(model.conv_in)
        expect(model.mid_block, stages.UNetMidBlock2D)
        first, *others = model.mid_block.resnets
        self.middle = [fused_or_stock(ResNet, first, packer)]
        for attention, resnet in zip(model.mid_block.attentions, others, strict=True):
            if attention is not None:
                self.middle.append(fused_or_stock(ImageAttention, attention, packer))
            self.middle.append(fused_or_stock(ResNet, resnet, packer))
        self.up: list[tuple[list[Layer], Layer | None]] = []
        for stage in model.up_blocks:
            expect(stage, stages.UpDecoderBlock2D)
            self.up.append(([resnet for (resnet,) in _units(stage, packer)], _upsampler(stage, packer)))
        self.head = OutputHead(model, packer)

    def forward(self, latents: Tensor) -> Tensor:
        x = _run(self.middle, None, self.ops.conv2d(latents, self.conv_in))
        for resnets, upsample in self.up:
            for resnet in resnets:
                x = resnet(None, x)
            if upsample:
                x = upsample(x, (2 * x.shape[1], 2 * x.shape[2]))
        return self.head(x)


class TinyDecoder(Network):
    """TAESD: convolutions and ReLUs alone."""

    def __init__(self, model: Any, packer: Packer) -> None:
        super().__init__(model, packer)
        first, activation, *others = model.layers
        expect(activation, nn.ReLU)
        self.layers: list[Layer] = [self._conv(first, packer, relu=True)]
        for previous, module in pairwise([activation, *others]):
            expect(module, stages.AutoencoderTinyBlock, nn.Upsample, nn.Conv2d)
            if isinstance(module, nn.Upsample):
                require((module.mode, module.scale_factor) == ("nearest", 2), "an upsampling variant")
            elif isinstance(module, nn.Conv2d):
                self.layers.append(self._conv(module, packer, upsample=isinstance(previous, nn.Upsample)))
            else:
                expect(module.skip, nn.Identity)
                convs = [self._conv(conv, packer, relu=True) for conv in module.conv[::2]]
                self.layers.append(partial(self._block, convs))

    def forward(self, latents: Tensor) -> Tensor:
        x = torch.tanh(latents / 3) * 3
        for layer in self.layers:
            x = layer(x)
        return x * 2 - 1

    def _conv(self, module: Any, packer: Packer, **options: Any) -> Layer:
        return partial(self.ops.conv2d, layer=packer.conv(module, feeds_norm=False), **options)

    @staticmethod
    def _block(convs: Sequence[Layer], x: Tensor) -> Tensor:
        first, second, third = convs
        return third(second(first(x)), residual=x)
