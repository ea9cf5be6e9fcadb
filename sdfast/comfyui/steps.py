"""One call of ComfyUI's UNet, with the ControlNets that steer it, as one graph where there is room."""

import weakref
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from sdfast import memory
from sdfast.backends.graphs import Recordable
from sdfast.backends.layout import channels_first, channels_last
from sdfast.backends.operands import Activation
from sdfast.backends.protocol import Backend
from sdfast.comfyui.card import card_of
from sdfast.networks.controlnet import ControlNet
from sdfast.networks.layers import Conditioning
from sdfast.networks.unet import UNet, UNetEncoder

# A network's `latents` (channels first), `timesteps` and `text`, and what `embed_time` takes as `added`.
# A ControlNet also has its embedded `hint`, and the `scales` of its residuals.
Inputs = dict[str, Any]


class Control(NamedTuple):
    network: ControlNet
    inputs: Inputs


def predict(
    unet: UNet, inputs: Inputs, controls: Sequence[Control], residuals: list[Tensor], alike: bool
) -> Tensor:
    """`residuals` come from other ControlNets. If all rows of the batch are `alike` but for their text,
    the layers before the first cross-attention run on one of them.
    """
    step, working = _Step.of(unet, *(each.network for each in controls)), _working(unet, inputs)
    alike &= all(len(each.inputs["hint"]) == 1 for each in controls)  # or each guidance half has its own
    own, *others = (_first_row(each) if alike else each for each in (inputs, *(c.inputs for c in controls)))
    return card_of(unet.device).run(step.predict, working, inputs=own, controls=others, residuals=residuals)


def residuals_of(control: Control) -> list[Tensor]:
    """Channels first, for a UNet that is not in the same graph."""
    network, inputs = control
    outputs = card_of(network.device).run(_Step.of(network).steer, _working(network, inputs), inputs=inputs)
    return list(map(channels_first, outputs))


def embed_hint(network: ControlNet, hint: Tensor, modes: tuple[int, ...]) -> Tensor:
    """`modes` holds a Union ControlNet's mode, unless that is left open."""
    working = 12 * hint.nbytes  # its first layers make 16 channels of the hint's 3
    return card_of(network.device).run(_Step.of(network).embed, working, hint=hint, modes=modes)


def _first_row(inputs: Inputs) -> Inputs:
    return inputs | {name: inputs[name][:1] for name in ("latents", "timesteps")}


def _working(network: UNetEncoder, inputs: Inputs) -> int:
    batch, _, height, width = inputs["latents"].shape
    return memory.step_bytes(batch * height * width, len(network.conv_in.weight), network.dtype)


class _Step(Recordable):
    """The owner of the graphs of some networks. It ends, and they with it, when any of those does."""

    _known: ClassVar[dict[tuple[int, ...], "_Step"]] = {}

    def __init__(self, networks: Sequence[Any]) -> None:
        self._networks: list[Any] = [weakref.proxy(each) for each in networks]
        self.ops, self.architecture = networks[0].ops, tuple(each.architecture for each in networks)
        self._card = card_of(networks[0].device)

    @classmethod
    def of(cls, *networks: Any) -> "_Step":
        if (key := tuple(map(id, networks))) not in cls._known:
            cls._known[key] = cls(networks)
            for network in networks:
                weakref.finalize(network, cls._known.pop, key, None)
        return cls._known[key]

    def embed(self, ops: Backend, hint: Tensor, modes: tuple[int, ...]) -> Tensor:
        (network,), maps = self._networks, channels_last(hint)
        if not modes:
            return ControlNet.embed_hint(network, ops, maps)
        # Our Union network mixes the maps of a batch, as diffusers does. ComfyUI keeps them apart.
        return torch.cat([network.embed_hint(ops, each.clone(), modes) for each in maps.split(1)])

    def steer(self, ops: Backend, inputs: Inputs) -> list[Tensor]:
        (network,) = self._networks
        _, features = _encode(network, ops, inputs)
        return [x.tensor for x in network.steer(ops, features, inputs["scales"], [None] * len(features))]

    def predict(
        self, ops: Backend, inputs: Inputs, controls: list[Inputs], residuals: list[Tensor]
    ) -> Tensor:
        unet, *controlnets = self._networks
        shared = ops.paired() if controls else ops
        encoded, steering = self._card.side_by_side(
            lambda: _encode(unet, shared, inputs),
            lambda: [_encode(net, shared, each)[1] for net, each in zip(controlnets, controls, strict=True)],
        )
        conditioning, features = encoded

        def steered(part: slice) -> list[Activation]:
            targets = features[part]
            if residuals:
                pairs = zip(targets, residuals[part], strict=True)
                targets = [
                    Activation((x.tensor + each.permute(0, 2, 3, 1)).contiguous()) for x, each in pairs
                ]
            for network, own, each in zip(controlnets, steering, controls, strict=True):
                targets = network.steer(ops, own, each["scales"], targets, part)
            return targets

        x, skips = self._card.side_by_side(
            lambda: unet.decode_bottom(ops, conditioning, steered(slice(unet.bottom, None))),
            lambda: steered(slice(unet.bottom)),
        )
        return channels_first(unet.decode_rest(ops, conditioning, x, skips)).contiguous()


def _encode(network: UNetEncoder, ops: Backend, inputs: Inputs) -> tuple[Conditioning, list[Activation]]:
    """The text is projected anew at each step: nodes may change it, and it is little work."""
    time = network.embed_time(inputs["timesteps"], inputs["added"])
    conditioning = network.condition(ops, time, inputs["text"].contiguous())
    return conditioning, network.encode(
        ops, conditioning, channels_last(inputs["latents"]), inputs.get("hint")
    )
