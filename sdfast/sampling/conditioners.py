"""What steers a denoising step: the time and the text, ControlNets, and an image prompt."""

from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from sdfast.backends.graphs import GraphCache, Recordable
from sdfast.backends.operands import Activation
from sdfast.backends.protocol import Backend
from sdfast.backends.transfers import upload
from sdfast.networks.controlnet import ControlNet, UnionControlNet
from sdfast.networks.image_prompt import ImagePromptProjection
from sdfast.networks.layers import Conditioning
from sdfast.networks.unet import UNet, UNetEncoder
from sdfast.sampling.encoders import ImageEncoder
from sdfast.sampling.spec import Batch, Timesteps

Tensors = dict[str, Tensor]
# Takes a backend, a part of the UNet's features and which part that is, and adds its residuals to them.
Steer = Callable[[Backend, Sequence[Activation], slice], list[Activation]]


class Inputs(NamedTuple):
    """What is computed once for a batch, for the steps to read."""

    fixed: Tensors
    by_step: Tensors  # each has a row for every step

    def updated(self, other: "Inputs") -> "Inputs":
        return Inputs(self.fixed | other.fixed, self.by_step | other.by_step)


class Conditioner(Recordable):
    """In a step, inside the graph, it gets its fixed inputs and that step's rows as one dict."""

    def prepare(self, graphs: GraphCache, batch: Batch, timesteps: Timesteps) -> Inputs | None:
        """None if the batch does not use it."""
        raise NotImplementedError

    def read_text(self, graphs: GraphCache, batch: Batch, timesteps: Timesteps) -> Inputs:
        """Those of its inputs that change when the prompts switch."""
        return Inputs({}, {})

    def condition(self, inputs: Tensors) -> Tensors:
        """Its fields of the UNet's `Conditioning`."""
        return {}

    def steer(self, ops: Backend, latents: Tensor, inputs: Tensors) -> Steer | None:
        """Runs beside the UNet's encoder."""
        return None


class TimeAndText(Conditioner):
    """Of a UNet's or a ControlNet's own layers."""

    def __init__(self, network: UNetEncoder) -> None:
        self._network = network
        self._plain_times = lru_cache(maxsize=8)(partial(_embed_times, network, None))

    def prepare(self, graphs: GraphCache, batch: Batch, timesteps: Timesteps) -> Inputs:
        return self.read_text(graphs, batch, timesteps)

    def read_text(
        self, graphs: GraphCache, batch: Batch, timesteps: Timesteps, more: Tensors | None = None
    ) -> Inputs:
        network, text, added = self._network, batch.text.tokens, (batch.added or {}) | (more or {})
        times = _embed_times(network, added, timesteps) if added else self._plain_times(timesteps)
        return Inputs({"text": text, "keys_values": graphs.run(network.project_text, text=text)}, times)

    def condition(self, inputs: Tensors) -> Tensors:
        return {name: inputs[name] for name in ("time", "shifts", "text", "keys_values")}


def _embed_times(network: UNetEncoder, added: Mapping[str, Tensor] | None, timesteps: Timesteps) -> Tensors:
    time = network.embed_time(upload(torch.tensor(timesteps)[:, None], network.device), added)
    return {"time": time, "shifts": network.project_time(time)}


class ControlNetConditioner(Conditioner):
    def __init__(self, network: ControlNet, place: int) -> None:
        self.network, self.ops, self.architecture, self._place = (
            network,
            network.ops,
            network.architecture,
            place,
        )
        self._time_and_text = TimeAndText(network)
        self._scales = lru_cache(maxsize=8)(partial(_scale_residuals, network))

    @property
    def capturable(self) -> bool:
        return self.network.capturable

    def prepare(self, graphs: GraphCache, batch: Batch, timesteps: Timesteps) -> Inputs | None:
        if self._place not in batch.specs[0].controls:
            return None
        controls, steps = [spec.controls[self._place] for spec in batch.specs], len(timesteps)
        network, maps, mode = self.network, [each.map for each in controls], controls[0].mode
        hints = {
            key: graphs.run(self.embed_map, pixels=upload(_as_tensor(each), network.device), mode=mode)
            for key, each in {id(each): each for each in maps}.items()
        }
        strengths = tuple(tuple(each.strength_at(step, steps) for each in controls) for step in range(steps))
        scales = self._scales(strengths, tuple(bool(spec.guess_mode) for spec in batch.specs), batch.guided)
        own = Inputs({"hint": torch.cat([hints[id(each)] for each in maps])}, {"scales": scales})
        return self.read_text(graphs, batch, timesteps).updated(own)

    def read_text(self, graphs: GraphCache, batch: Batch, timesteps: Timesteps) -> Inputs:
        network, mode, more = self.network, batch.specs[0].controls[self._place].mode, {}
        if isinstance(network, UnionControlNet) and mode is not None:
            more["control_type"] = network.control_types[mode]
        return self._time_and_text.read_text(graphs, batch, timesteps, more)

    def steer(self, ops: Backend, latents: Tensor, inputs: Tensors) -> Steer:
        conditioning = Conditioning(**self._time_and_text.condition(inputs))
        features = self.network.encode(ops, conditioning, latents, inputs["hint"])
        return lambda ops, targets, part: self.network.steer(ops, features, inputs["scales"], targets, part)

    def embed_map(self, ops: Backend, pixels: Tensor, mode: int | None) -> Tensor:
        levels = pixels if pixels.is_floating_point() else pixels / 255
        levels = levels.to(self.network.dtype).view(1, *pixels.shape[:2], -1)
        modes: dict[str, Any] = {} if mode is None else {"modes": (mode,)}
        return self.network.embed_hint(ops, levels.expand(-1, -1, -1, 3).contiguous(), **modes)


def _scale_residuals(
    network: ControlNet, strengths: tuple[tuple[float, ...], ...], guessing: tuple[bool, ...], guided: bool
) -> Tensor:
    """[steps, residuals, texts] from [steps, images]. In guess mode the unconditional half gets none."""
    scales = torch.tensor(strengths)[:, None] * torch.stack(list(map(network.fade, guessing)), 1)
    if guided:
        scales = torch.cat([scales * ~torch.tensor(guessing), scales], dim=-1)
    return upload(scales, network.device)


def _as_tensor(picture: Image.Image | Tensor) -> Tensor:
    return picture if isinstance(picture, Tensor) else torch.from_numpy(np.array(picture))


class ImagePromptConditioner(Conditioner):
    def __init__(self, unet: UNet, encoder: ImageEncoder) -> None:
        self.ops, self._encoder = unet.ops, encoder
        self._projection = ImagePromptProjection(unet, encoder.adapter.weights)

    @property
    def capturable(self) -> bool:
        return self._encoder.capturable

    def prepare(self, graphs: GraphCache, batch: Batch, timesteps: Timesteps) -> Inputs | None:
        if not (prompts := [spec.image_prompt for spec in batch.specs if spec.image_prompt]):
            return None
        encoder = self._encoder
        embeddings = {
            key: graphs.run(encoder.forward, pixels=encoder.adapter.pixels(picture, encoder.device))
            for key, picture in {id(each.picture): each.picture for each in prompts}.items()
        }
        keys_values = graphs.run(
            self.project,
            embeddings=[embeddings[id(each.picture)] for each in prompts],
            strengths=upload(torch.tensor([each.strength for each in prompts]), encoder.device),
            guided=batch.guided,
        )
        return Inputs({"image_prompt": keys_values}, {})

    def condition(self, inputs: Tensors) -> Tensors:
        return inputs

    def project(self, ops: Backend, embeddings: list[Tensor], strengths: Tensor, guided: bool) -> Tensor:
        """The unconditional half reads an embedding of zeros."""
        rows = torch.cat([*map(torch.zeros_like, embeddings * guided), *embeddings])
        with self._encoder.fetching():
            tokens = self._encoder.adapter.projection(rows)
            return self._projection.forward(ops, tokens, strengths.repeat(1 + guided)[None])
