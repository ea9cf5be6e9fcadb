"""The stages of a picture on packed networks."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sdfast.backends.graphs import GraphCache
from sdfast.backends.layout import channels_first
from sdfast.backends.transfers import upload
from sdfast.memory import VaeMode
from sdfast.models.upcast import overflows_in_half
from sdfast.networks.coding import code_images
from sdfast.networks.vae import Coder
from sdfast.sampling.decode import latent_moments
from sdfast.sampling.encoders import TextEncoder
from sdfast.sampling.loop import Denoiser
from sdfast.sampling.schedule import make_schedule, noise_schedule
from sdfast.sampling.spec import Batch, Progress
from sdfast.sampling.stages import Stages
from sdfast.sampling.stock import StockStages
from sdfast.sampling.terms import Encoded, Terms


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
        image = self._encode(batch) if batch.sampling.reads_image else None  # first, to keep the GPU busy
        unet, (width, height) = (
            self.denoiser.unet,
            (side // self.pipe.vae_scale_factor for side in batch.size),
        )
        schedule = make_schedule(noise_schedule(self.pipe.scheduler), batch.sampling)
        terms = Terms(
            batch, schedule, (len(unet.head.conv.weight), height, width), self.device, unet.dtype, image
        )
        predict, steps = self.denoiser.start(batch, terms.timesteps), len(terms.timesteps)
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

    def _encode(self, batch: Batch) -> Encoded:
        """Each distinct image once."""
        images, scale = [spec.image for spec in batch.specs], self.pipe.vae.config.scaling_factor
        outputs = {
            key: self._run_encoder(image) for key, image in {id(each): each for each in images}.items()
        }
        latents = torch.cat([outputs[id(image)] for image in images])
        if latents.shape[1] == self.pipe.vae.config.latent_channels:  # TAESD gives no variance
            return Encoded(latents * scale, None)
        if overflows_in_half(self.pipe):  # stock samples it in float32, which draws other noise
            latents = latents.float()
        mean, log_variance = latents.chunk(2, dim=1)
        if moments := latent_moments(self.pipe, mean):
            mean, scale = mean - moments[0], scale / moments[1]
        return Encoded(mean * scale, (log_variance.clamp(-30, 20) / 2).exp() * scale)

    def _run_encoder(self, image: Any) -> Tensor:
        levels = upload(torch.from_numpy(np.require(image, requirements="W")), self.device)
        pixels = channels_first((levels / 127.5 - 1)[None])
        if self.encoder is None:
            return StockStages(self.pipe, self.device).encode(pixels)
        return code_images(self.graphs, self.encoder, pixels, self.vae_mode)
