"""What all packed networks have in common."""

from collections.abc import Sequence
from typing import Any

from sdfast.backends.graphs import Recordable
from sdfast.backends.layout import channels_first, channels_last, join
from sdfast.backends.operands import Activation
from sdfast.backends.protocol import Backend
from sdfast.networks.attention import Transformer
from sdfast.networks.config import Config
from sdfast.networks.layers import Conditioning, Downsample, Layer, ResNet, Upsample
from sdfast.networks.packing import Packer


class Network(Recordable):
    def __init__(self, config: Any, packer: Packer) -> None:
        self.config, self.ops, self.hosts_blocks = config, packer.ops, bool(packer.hosted)
        self._pack(packer)
        first = packer.weights[next(iter(packer.weights))]
        self.device, self.dtype = first.device, first.dtype
        self.architecture, self._capturable = (repr(config), *packer.kept), packer.capturable

    def _pack(self, packer: Packer) -> None:
        raise NotImplementedError

    @property
    def capturable(self) -> bool:
        return self.ops.capturable and self._capturable


def pack_block(kind: type, name: str, config: Config, packer: Packer) -> Layer:
    if (block := packer.hosted.get(name)) is None:
        return kind(name, config, packer)
    return lambda ops, context, *parts: Activation(channels_last(block(channels_first(join(parts)), context)))


def pack_units(
    stage: str, config: Config, packer: Packer, attention: type = Transformer
) -> list[list[Layer]]:
    """A stage's ResNets, each with the attention that follows it, if any, and then its downsampler."""
    units = [[pack_block(ResNet, name, config, packer)] for name in packer.numbered(f"{stage}.resnets")]
    for unit, name in zip(units, packer.numbered(f"{stage}.attentions"), strict=False):
        unit.append(pack_block(attention, name, config, packer))
    downsamplers = packer.numbered(f"{stage}.downsamplers")
    return units + [[pack_block(Downsample, name, config, packer)] for name in downsamplers]


def pack_upsampler(stage: str, config: Config, packer: Packer) -> Layer | None:
    name = f"{stage}.upsamplers.0"
    return pack_block(Upsample, name, config, packer) if packer.has(name) else None


def run(
    ops: Backend, layers: Sequence[Layer], conditioning: Conditioning | None, *inputs: Activation
) -> Activation:
    for layer in layers:
        inputs = (layer(ops, conditioning, *inputs),)
    return inputs[0]
