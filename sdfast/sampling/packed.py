"""The stages of a picture on packed networks."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from sdfast.backends.graphs import GraphCache
from sdfast.backends.layout import channels_first
from sdfast.backends.transfers import upload
from sdfast.memory import VaeMode
from sdfast.networks.coding import code_images
from sdfast.networks.vae import Coder
from sdfast.sampling.encode import encode_holes, encode_images
from sdfast.sampling.encoders import TextEncoder
from sdfast.sampling.loop import Denoiser
from sdfast.sampling.schedule import make_schedule, noise_schedule
from sdfast.sampling.spec import Batch, Progress
from sdfast.sampling.stages import Stages
from sdfast.sampling.stock import StockStages
from sdfast.sampling.terms import Terms


@dataclass
class PackedStages(Stages):
    """A network is None where the pipeline's own has to run."""

    pipe: Any
    device: torch.device
    graphs: GraphCache
    text: Mapping[str, TextEncoder]
    denoiser: Denoiser | None
    encoder: Coder | None = None
    decoder: Coder | None = None
    vae_mode: VaeMode = "graph"

    def __post_init__(self) -> None:
        self.mixes_requests = self.denoiser is not None

    def encode_text(self, encoder: str, ids: Tensor, layer: int, normalised: bool) -> list[Tensor]:
        inputs = {"ids": upload(ids, self.device), "layer": layer, "normalised": normalised}
        return self.graphs.run(self.text[encoder].forward, **inputs)

    def denoise(self, batch: Batch, progress: Progress | None) -> Tensor:
        if self.denoiser is None or (batch.adapter and self.denoiser.unet.hosts_blocks):
            return StockStages(self.pipe, self.device).denoise(batch, progress)
        # These come first, to keep the GPU busy.
        images = [spec.image for spec in batch.specs]
        image = encode_images(self, images) if batch.sampling.reads_image else None
        holes, unet = encode_holes(self, batch), self.denoiser.unet
        width, height = (side // self.pipe.vae_scale_factor for side in batch.size)
        schedule = make_schedule(noise_schedule(self.pipe.scheduler), batch.sampling)
        shape = len(unet.head.conv.weight), height, width
        terms = Terms(batch, schedule, shape, self.device, unet.dtype, image)
        predict, steps = self.denoiser.start(batch, terms.timesteps, holes), len(terms.timesteps)
        latents, previous = terms.start(), None
        for step in range(steps):
            latents = terms.advance(unet.ops, step, predict(step, latents))
            if progress and self.device.type == "cuda":  # report the GPU's pace, with one step queued
                previous, waited = torch.cuda.current_stream(self.device).record_event(), previous
                if waited is not None:
                    waited.synchronize()
            if progress:
                progress(step + 1, steps)
        return channels_first(latents)

    def decode(self, latents: Tensor) -> Tensor:
        if self.decoder is None:
            return StockStages(self.pipe, self.device).decode(latents)
        return code_images(self.graphs, self.decoder, latents, self.vae_mode)

    def encode(self, pixels: Tensor) -> Tensor:
        if self.encoder is None:
            return StockStages(self.pipe, self.device).encode(pixels)
        return code_images(self.graphs, self.encoder, pixels, self.vae_mode)
