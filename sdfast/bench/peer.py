"""The side `compile`: torch.compile at its best."""

import copy
import dataclasses
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from diffusers import ControlNetModel
from diffusers.models.attention_processor import Attention, FusedAttnProcessor2_0
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_unflatten

from sdfast.backends import recorder
from sdfast.backends.streams import Streams
from sdfast.engine import Engine
from sdfast.engine.card import Arrangement
from sdfast.engine.work import Work
from sdfast.models import Model
from sdfast.models.upcast import needs_upcast
from sdfast.sampling.noise import Noise
from sdfast.sampling.schedule import Sampling, make_schedule, noise_schedule
from sdfast.sampling.spec import Batch, Progress
from sdfast.sampling.stock import StockStages

_NOISE_THREADS = ThreadPoolExecutor(4)


class Peer(Engine):
    """Runs a compiled copy of the pipeline."""

    def __init__(self, model: Model) -> None:
        super().__init__(dataclasses.replace(model, pipe=copy.deepcopy(model.pipe)), backend="torch")
        self._compiled = _CompiledStages(_fused(self.model.pipe.to(model.device)), model.device)

    @contextmanager
    def _arranged(self, job: Any, work: Work, frugally: bool = False) -> Iterator[Arrangement]:
        with torch.no_grad():
            yield Arrangement(self._compiled, work.images, [])


def _fused(pipe: Any) -> Any:
    """With channels-last weights, fused QKV and no LoRA layers."""
    if pipe.get_list_adapters():
        pipe.fuse_lora()
        pipe.unload_lora_weights()
    for network in (pipe.unet, pipe.controlnet, pipe.vae):
        network.to(memory_format=torch.channels_last)
        for attention in [module for module in network.modules() if isinstance(module, Attention)]:
            attention.fuse_projections()
            attention.set_processor(FusedAttnProcessor2_0())
    return pipe


class _CompiledStages(StockStages):
    """A scribble's steps are all one graph, with the guidance and the sampler compiled into each.

    Any other job runs on diffusers' loop, with a graph for each network.
    """

    def __init__(self, pipe: Any, device: torch.device) -> None:
        super().__init__(pipe, device)
        graphs = recorder.recorder_for(Streams(device))

        def replayed(function: Callable[..., Any]) -> Callable[..., Any]:
            return Replayed(function, graphs, device) if graphs else function

        self._encode_text = replayed(super().encode_text)
        self._step, self._loop = torch.compile(self._take_step, dynamic=False), replayed(self._take_steps)
        for network in (pipe.controlnet, pipe.unet):
            network.forward = replayed(torch.compile(network.forward, dynamic=False))
        vae = copy.deepcopy(pipe.vae).float() if needs_upcast(pipe) else pipe.vae  # once, for its graph
        self._decode = replayed(torch.compile(vae.decode, dynamic=False))

    def encode_text(self, encoder: str, ids: Tensor, layer: int, normalised: bool) -> list[Tensor]:
        return [x.clone() for x in self._encode_text(encoder, ids, layer, normalised)]

    def scheduler(self, sampling: Sampling) -> Any:
        """Its timesteps stay on the host. Otherwise a step looks one up, and so waits for the device."""
        scheduler = super().scheduler(sampling)
        set_timesteps = scheduler.set_timesteps
        scheduler.set_timesteps = lambda steps, device: set_timesteps(steps)
        return scheduler

    def denoise(self, batch: Batch, progress: Progress | None) -> Tensor:
        first, specs, dtype = batch.specs[0], batch.specs, self.pipe.unet.dtype
        extras = (
            first.guess_mode,
            first.image_prompt,
            first.hole,
            first.variation,
            first.guidance_rescale,
            batch.switches,
        )
        if (
            any(extras)
            or batch.sampling.reads_image
            or list(first.controls) != [0]
            or type(self.pipe.controlnet) is not ControlNetModel
        ):
            return super().denoise(batch, progress)
        schedule, control = (
            make_schedule(noise_schedule(self.pipe.scheduler), batch.sampling),
            first.controls[0],
        )
        steps, (width, height) = (
            len(schedule.timesteps),
            (side // self.pipe.vae_scale_factor for side in batch.size),
        )
        shape, dtypes = (
            (self.pipe.unet.config.in_channels, height, width),
            [dtype, *[schedule.step_noise_dtype or dtype] * (schedule.draws - 1)],
        )
        noise = Noise([spec.seed for spec in specs], shape, dtypes, _NOISE_THREADS)
        return self._loop(
            noises=torch.stack([noise.take().float() for _ in dtypes]),
            timesteps=schedule.timesteps.float(),
            weights=schedule.weights,
            strengths=torch.tensor([control.strength_at(step, steps) for step in range(steps)]),
            pixels=torch.from_numpy(np.array(control.map)),
            guidance=torch.tensor(float(first.guidance)),
            text=batch.text.tokens,
            added=batch.added,
        )

    def _take_steps(
        self,
        noises: Tensor,
        timesteps: Tensor,
        weights: Tensor,
        strengths: Tensor,
        pixels: Tensor,
        **fixed: Any,
    ) -> Tensor:
        """As in sampling/terms.py, each step's latents are a weighted sum of noises and predictions."""
        dtype = self.pipe.unet.dtype
        terms = torch.cat([noises, noises.new_zeros(len(timesteps), *noises.shape[1:])])
        hint = (pixels / 255).to(dtype).expand(1, 3, -1, -1).contiguous(memory_format=torch.channels_last)
        latents = (noises[0] * weights[0, 0]).to(dtype)
        for step, place in enumerate(range(len(noises), len(terms))):
            row = weights[step + 1]
            latents, terms[place] = self._step(
                latents, timesteps[step], strengths[step], hint, terms, row, row[place], **fixed
            )
        return latents

    def _take_step(
        self,
        latents: Tensor,
        timestep: Tensor,
        strength: Tensor,
        hint: Tensor,
        terms: Tensor,
        weights: Tensor,
        own_weight: Tensor,
        guidance: Tensor,
        text: Tensor,
        added: Any,
    ) -> tuple[Tensor, Tensor]:
        unet, controlnet, both = (
            self.pipe.unet,
            self.pipe.controlnet,
            torch.cat([latents] * (len(text) // len(latents))),
        )
        common = {"encoder_hidden_states": text, "added_cond_kwargs": added, "return_dict": False}
        down, middle = type(controlnet).forward(
            controlnet, both, timestep, controlnet_cond=hint, conditioning_scale=strength, **common
        )
        residuals = {"down_block_additional_residuals": down, "mid_block_additional_residual": middle}
        halves = (
            type(unet).forward(unet, both, timestep, **residuals, **common)[0].float().split(len(latents))
        )
        prediction = halves[0] + guidance * (halves[-1] - halves[0])
        return ((weights.view(-1, 1, 1, 1, 1) * terms).sum(0) + own_weight * prediction).to(
            latents.dtype
        ), prediction

    def decode(self, latents: Tensor) -> Tensor:
        return self._decode(latents, return_dict=False)[0]


class _Recording(NamedTuple):
    inputs: list[Any]
    replay: Callable[[], None]
    outputs: Any


class Replayed:
    """A function as one graph for each kind of call. Unlike `reduce-overhead`, a replay checks no guards."""

    def __init__(self, function: Callable[..., Any], graphs: recorder.Recorder, device: torch.device) -> None:
        self._function, self._graphs, self._device = function, graphs, device
        self._recordings: dict[Hashable, _Recording] = {}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        values, layout = tree_flatten((args, kwargs))
        kind = len(args), *kwargs, *(x.shape if isinstance(x, Tensor) else x for x in values)
        if kind not in self._recordings:
            inputs = [x.to(self._device, copy=True) if isinstance(x, Tensor) else x for x in values]
            args, kwargs = tree_unflatten(inputs, layout)
            self._function(*args, **kwargs)  # it compiles
            recorded = self._graphs.record(lambda: self._function(*args, **kwargs))
            self._recordings[kind] = _Recording(inputs, *recorded)
        inputs, replay, outputs = self._recordings[kind]
        for buffer, value in zip(inputs, values, strict=True):
            if isinstance(value, Tensor):
                buffer.copy_(value, non_blocking=True)
        replay()
        return outputs
