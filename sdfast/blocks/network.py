"""What all packed networks have in common."""

from collections.abc import Sequence
from typing import Any

from sdfast.backends.graphs import Recordable
from sdfast.backends.operands import Activation
from sdfast.backends.reference import Backend
from sdfast.blocks.attention import Transformer
from sdfast.blocks.layers import Conditioning, Downsample, Layer, ResNet, Upsample
from sdfast.blocks.packing import Packer
from sdfast.blocks.stock import fused_or_stock


class Network(Recordable):
    """A model as it was when it was packed. Nothing in it changes afterwards."""

    def __init__(self, model: Any, packer: Packer) -> None:
        self.model, self.ops, self.fallbacks = model, packer.ops, packer.fallbacks
        self.device, self.fast = next(model.parameters()).device, packer.fast

    @property
    def capturable(self) -> bool:
        """Stock layers may run any Python, which a graph would not repeat."""
        return self.ops.capturable and not self.fallbacks


def pack_units(stage: Any, packer: Packer) -> list[list[Layer]]:
    """A stage's ResNets, each with the transformer that follows it, if any, and then its downsampler."""
    units = [[fused_or_stock(ResNet, resnet, packer)] for resnet in stage.resnets]
    for unit, transformer in zip(units, getattr(stage, "attentions", ()), strict=False):
        unit.append(fused_or_stock(Transformer, transformer, packer))
    return units + [
        [fused_or_stock(Downsample, each, packer)] for each in getattr(stage, "downsamplers", None) or ()
    ]


def pack_upsampler(stage: Any, packer: Packer) -> Layer | None:
    return stage.upsamplers and fused_or_stock(Upsample, stage.upsamplers[0], packer)


def run(
    ops: Backend, layers: Sequence[Layer], conditioning: Conditioning | None, *inputs: Activation
) -> Activation:
    for layer in layers:
        inputs = (layer(ops, conditioning, *inputs),)
    return inputs[0]
