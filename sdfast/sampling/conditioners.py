"""What steers a denoising step besides its latents: the time and the prompt, and any ControlNets."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from sdfast.backends.graphs import GraphCache, Recordable
from sdfast.backends.operands import Activation
from sdfast.backends.reference import Backend
from sdfast.blocks.controlnet import ControlNet
from sdfast.blocks.layers import Conditioning
from sdfast.blocks.unet import UNetEncoder
from sdfast.sampling.spec import Batch, Timesteps

# Takes a backend, a part of the UNet's features and which part that is, and adds its residuals to them.
Steer = Callable[[Backend, Sequence[Activation], slice], list[Activation]]


class Inputs(NamedTuple):
    """What is computed once for a batch, for the steps to read."""

    fixed: list[Tensor]
    by_step: list[Tensor]  # each has a row for every step


class Conditioner(Protocol):
    @property
    def capturable(self) -> bool: ...

    @property
    def fallbacks(self) -> list[str]: ...

    def prepare(self, graphs: GraphCache, batch: Batch, timesteps: Timesteps) -> Inputs:
        """Once for a batch. Empty if the batch does not use it, and then the steps leave it out."""

    def apply(self, ops: Backend, latents: Tensor, fixed: list[Tensor], rows: list[Tensor]) -> Steer:
        """In each step, inside the graph and beside the UNet's encoder."""


class TimeAndText:
    """The conditioning of a UNet's or a ControlNet's own layers."""

    def __init__(self, network: UNetEncoder) -> None:
        self._network = network
        self._plain_times = lru_cache(maxsize=8)(partial(_embed_times, network, None))

    def prepare(self, graphs: GraphCache, batch: Batch, timesteps: Timesteps) -> Inputs:
        network, text = self._network, batch.text.tokens
        times = _embed_times(network, batch.added, timesteps) if batch.added else self._plain_times(timesteps)
        return Inputs([text, graphs.run(network.project_text, text=text)], [times])

    def conditioning(self, fixed: list[Tensor], rows: list[Tensor]) -> Conditioning:
        """`fixed` is what `prepare` gave, and may go on with a reference's keys and values."""
        projection = self._network.time_projection
        shifts, time = rows[0].tensor_split(
            [len(projection.weight) if projection else rows[0].shape[1] // 2], dim=1
        )
        return Conditioning(time, shifts, *fixed)


def _embed_times(network: UNetEncoder, added: dict[str, Tensor] | None, timesteps: Timesteps) -> Tensor:
    """[steps, texts or 1, width]: the time embedding's projections, and then itself."""
    time = network.add_to_time(network.embed_time(torch.tensor(timesteps))[:, None], added)
    return torch.cat([network.project_time(time), time], dim=-1)


class ControlNetConditioner(Recordable):
    def __init__(self, network: ControlNet, place: int) -> None:
        self.network, self.ops, self.fast, self._place = network, network.ops, network.fast, place
        self._time_and_text = TimeAndText(network)
        self._scales = lru_cache(maxsize=8)(partial(_scale_residuals, network))

    @property
    def capturable(self) -> bool:
        return self.network.capturable

    @property
    def fallbacks(self) -> list[str]:
        return self.network.fallbacks

    def prepare(self, graphs: GraphCache, batch: Batch, timesteps: Timesteps) -> Inputs:
        if self._place not in batch.specs[0].controls:
            return Inputs([], [])
        controls, steps = [spec.controls[self._place] for spec in batch.specs], len(timesteps)
        device, maps, mode = self.network.device, [each.map for each in controls], controls[0].mode
        if mode is not None:
            batch = replace(
                batch, added=(batch.added or {}) | {"control_type": upload(self._type(mode), device)}
            )
        hints = {
            key: graphs.run(self.embed_map, pixels=upload(_as_tensor(each), device), mode=mode)
            for key, each in {id(each): each for each in maps}.items()
        }
        hint = torch.cat([hints[id(each)] for each in maps])
        fixed, by_step = self._time_and_text.prepare(graphs, batch, timesteps)
        strengths = tuple(tuple(each.strength_at(step, steps) for each in controls) for step in range(steps))
        scales = self._scales(strengths, tuple(bool(spec.guess_mode) for spec in batch.specs), batch.guided)
        return Inputs([*fixed, hint], [*by_step, scales])

    def apply(self, ops: Backend, latents: Tensor, fixed: list[Tensor], rows: list[Tensor]) -> Steer:
        features = self.network.encode(
            ops, self._time_and_text.conditioning(fixed[:-1], rows), latents, fixed[-1]
        )
        return lambda ops, targets, part: self.network.steer(ops, features, rows[-1], targets, part)

    def embed_map(self, ops: Backend, pixels: Tensor, mode: int | None) -> Tensor:
        levels = pixels if pixels.is_floating_point() else pixels / 255
        levels = levels.to(self.network.conv_in.weight.dtype).view(1, *pixels.shape[:2], -1)
        modes: dict[str, Any] = {} if mode is None else {"modes": (mode,)}
        return self.network.embed_hint(ops, levels.expand(-1, -1, -1, 3).contiguous(), **modes)

    def _type(self, mode: int) -> Tensor:
        return torch.eye(len(self.network.model.task_embedding))[None, mode]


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


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    return tensor.to(device, non_blocking=device.type == "cuda")
