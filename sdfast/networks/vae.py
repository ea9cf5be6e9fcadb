"""The encoders and decoders of Stable Diffusion's VAE and of TAESD."""

from dataclasses import replace

import torch
from torch import Tensor

from sdfast.backends.operands import Conv, Epilogue
from sdfast.backends.protocol import Backend
from sdfast.networks.attention import ImageAttention
from sdfast.networks.embeddings import apply
from sdfast.networks.layers import FOR_GROUP_NORM, Layer, OutputHead
from sdfast.networks.network import Network, pack_units, pack_upsampler
from sdfast.networks.packing import Packer


class Coder(Network):
    """An encoder or a decoder. One image fills the GPU, so callers give it one at a time."""

    widest: int  # the channels of its features at the picture's full size
    scale = 1  # from its input's side to the picture's

    def forward(self, ops: Backend, x: Tensor) -> Tensor:
        raise NotImplementedError

    def _stage(self, name: str, packer: Packer) -> list[Layer]:
        return [layer for unit in pack_units(name, self.config, packer, ImageAttention) for layer in unit]


class Encoder(Coder):
    """It ends with the VAE's `quant_conv`, if that is among its weights."""

    def _pack(self, packer: Packer) -> None:
        self.conv_in = packer.keep(packer.conv("conv_in"))
        self.down = [
            layer for stage in packer.numbered("down_blocks") for layer in self._stage(stage, packer)
        ]
        self.middle, self.head = self._stage("mid_block", packer), OutputHead(self.config, packer)
        self.mix = packer.linear("quant_conv") if packer.has("quant_conv") else None
        self.widest = len(self.conv_in.weight)

    def forward(self, ops: Backend, x: Tensor) -> Tensor:
        features = ops.conv2d(x, self.conv_in, FOR_GROUP_NORM)
        for layer in (*self.down, *self.middle):
            features = layer(ops, None, features)
        output = self.head(ops, features)
        return apply(self.mix, output) if self.mix else output


class Decoder(Coder):
    """It begins with the VAE's `post_quant_conv`, if that is among its weights."""

    def _pack(self, packer: Packer) -> None:
        self.mix = packer.linear("post_quant_conv") if packer.has("post_quant_conv") else None
        self.conv_in, self.middle = packer.keep(packer.conv("conv_in")), self._stage("mid_block", packer)
        self.up = [
            (self._stage(stage, packer), pack_upsampler(stage, self.config, packer))
            for stage in packer.numbered("up_blocks")
        ]
        self.head = OutputHead(self.config, packer)
        self.widest, self.scale = len(self.head.norm.weight), 2 ** (len(self.up) - 1)

    def forward(self, ops: Backend, x: Tensor) -> Tensor:
        features = ops.conv2d(apply(self.mix, x) if self.mix else x, self.conv_in, FOR_GROUP_NORM)
        for layers, upsample in [(self.middle, None), *self.up]:
            for layer in layers:
                features = layer(ops, None, features)
            if upsample:
                features = upsample(ops, tuple(2 * side for side in features.tensor.shape[1:3]), features)
        return self.head(ops, features)


class TinyCoder(Coder):
    """TAESD: convolutions and ReLUs alone. Those with no bias halve or double the image."""

    decodes: bool

    def _pack(self, packer: Packer) -> None:
        # Each step is one convolution, or the three of a residual block, and whether ReLUs follow them.
        self.steps: list[tuple[list[Conv], bool]] = []
        for index in sorted({int(name.split(".")[1]) for name in packer.weights}):
            if packer.has(f"{(name := f'layers.{index}')}.conv"):
                self.steps.append(([packer.keep(packer.conv(f"{name}.conv.{n}")) for n in "024"], True))
                continue
            conv = packer.conv(name)
            if conv.bias is None:
                conv = replace(conv, upsample=True) if self.decodes else replace(conv, stride=(2, 2))
                self.scale *= 1 + self.decodes
            self.steps.append(([packer.keep(conv)], self.decodes and index == 0))
        self.widest = len(self.steps[0][0][0].weight)

    def forward(self, ops: Backend, x: Tensor) -> Tensor:
        for (*inner, last), relu in self.steps:
            residual = x if inner else None
            for conv in inner:
                x = ops.conv2d(x, conv, Epilogue(relu=True)).tensor
            x = ops.conv2d(x, last, Epilogue(residual=residual, relu=relu)).tensor
        return x


class TinyEncoder(TinyCoder):
    decodes = False

    def forward(self, ops: Backend, x: Tensor) -> Tensor:
        return super().forward(ops, (x + 1) / 2)


class TinyDecoder(TinyCoder):
    decodes = True

    def forward(self, ops: Backend, x: Tensor) -> Tensor:
        return super().forward(ops, torch.tanh(x / 3) * 3) * 2 - 1
