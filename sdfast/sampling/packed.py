"""A pipeline as packed networks, and the stages of a picture on them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from sdfast.backends.graphs import GraphCache
from sdfast.backends.reference import channels_first, channels_last
from sdfast.blocks.text import TextEncoder
from sdfast.blocks.vae import Coder
from sdfast.models.family import Family
from sdfast.sampling.loop import Denoiser
from sdfast.sampling.schedule import make_schedule
from sdfast.sampling.spec import Batch, Progress
from sdfast.sampling.stock import StockStages


@dataclass(frozen=True)
class PackedModel:
    """Other weights or LoRAs make another one, which shares the parts that are the same, and their graphs.

    A part is None where the pipeline's own code has to run.
    """

    family: Family
    text: Mapping[str, TextEncoder | None]
    denoiser: Denoiser | None  # the UNet and its conditioners
    encoder: Coder | None
    decoder: Coder | None


class PackedStages(StockStages):
    def __init__(self, pipe: Any, model: PackedModel, graphs: GraphCache) -> None:
        self.pipe, self.family, self.model, self.graphs = pipe, model.family, model, graphs

    @property
    def mixes_requests(self) -> bool:
        return self.model.denoiser is not None

    def encode_text(self, encoder: str, ids: Tensor, layer: int, normalised: bool) -> list[Tensor]:
        if (network := self.model.text[encoder]) is None:
            return super().encode_text(encoder, ids, layer, normalised)
        return self.graphs.run(
            network.forward, ids=ids.to(network.device), layer=layer, normalised=normalised
        )

    def denoise(self, batch: Batch, progress: Progress | None) -> Tensor:
        if self.model.denoiser is None:
            return super().denoise(batch, progress)
        width, height = (side // self.pipe.vae_scale_factor for side in batch.size)
        schedule = make_schedule(self.pipe.scheduler.config, batch.sampling)
        return self.model.denoiser(batch, schedule, (width, height), progress)

    def decode(self, latents: Tensor) -> Tensor:
        vae, decoder = self.pipe.vae, self.model.decoder
        if decoder is None:
            return super().decode(latents)
        latents = latents.to(next(vae.parameters()).dtype)  # a packed VAE is rescaled, not upcast
        if vae.use_tiling:
            return vae.decode(latents, return_dict=False)[0]
        if getattr(vae, "post_quant_conv", None) is not None:
            latents = vae.post_quant_conv(latents)
        return code_images(self.graphs, decoder, latents)


def code_images(graphs: GraphCache, coder: Coder, images: Tensor) -> Tensor:
    """Channels-first images through a VAE's encoder or decoder, in turn: one alone is the peak of memory."""
    return channels_first(torch.cat([graphs.run(coder.forward, x=channels_last(x)) for x in images.split(1)]))
