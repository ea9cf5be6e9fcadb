"""A pipeline as packed networks, and the stages of a picture on them."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from diffusers import AutoencoderTiny
from torch import Tensor

from sdfast.backends.graphs import GraphCache
from sdfast.backends.reference import channels_first, channels_last
from sdfast.backends.strips import Strips
from sdfast.blocks.text import TextEncoder
from sdfast.blocks.vae import Coder
from sdfast.models.family import Family
from sdfast.models.upcast import overflows_in_half
from sdfast.sampling.conditioners import upload
from sdfast.sampling.decode import latent_moments
from sdfast.sampling.loop import Denoiser
from sdfast.sampling.schedule import make_schedule
from sdfast.sampling.spec import Batch, Progress
from sdfast.sampling.stock import StockStages
from sdfast.sampling.terms import Encoded, Terms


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


class Owner(NamedTuple):
    """What a picture asks of whoever holds its packed model."""

    report: Callable[[str], None]
    make_room: Callable[[], None]  # after memory has run out
    verify: Callable[[], None] = lambda: None  # raises if the model is out of date. Free once it has passed


class PackedStages(StockStages):
    def __init__(self, pipe: Any, model: PackedModel, graphs: GraphCache, owner: Owner) -> None:
        self.pipe, self.family, self.model, self.graphs, self.owner = pipe, model.family, model, graphs, owner

    @property
    def mixes_requests(self) -> bool:
        return self.model.denoiser is not None

    def encode_text(self, encoder: str, ids: Tensor, layer: int, normalised: bool) -> list[Tensor]:
        if (network := self.model.text[encoder]) is None:
            return super().encode_text(encoder, ids, layer, normalised)
        inputs = {"ids": upload(ids, network.device), "layer": layer, "normalised": normalised}
        # An old graph would fail on a new token, and a new one is recorded from the stock modules.
        if ids.numpy().max() >= network.vocabulary_size or not self.graphs.holds(network.forward, **inputs):
            self.verify()
        return self.graphs.run(network.forward, **inputs)

    def denoise(self, batch: Batch, progress: Progress | None) -> Tensor:
        if self.model.denoiser is None or (batch.adapter and self.model.denoiser.unet.fallbacks):
            self.verify()
            return super().denoise(batch, progress)
        image = self._encode(batch) if batch.sampling.reads_image else None  # first, to keep the GPU busy
        width, height = (side // self.pipe.vae_scale_factor for side in batch.size)
        schedule = make_schedule(self.pipe.scheduler.config, batch.sampling)
        head = self.model.denoiser.unet.head.conv.weight
        terms = Terms(batch, schedule, (len(head), height, width), head, image)
        return self.model.denoiser(batch, terms, progress, self.verify)

    def _encode(self, batch: Batch) -> Encoded:
        """Each distinct image once."""
        vae, images = self.pipe.vae, [spec.image for spec in batch.specs]
        distinct = {id(image): image for image in images}
        outputs = {key: self._run_encoder(vae, image) for key, image in distinct.items()}
        latents, scale = torch.cat([outputs[id(image)] for image in images]), vae.config.scaling_factor
        if isinstance(vae, AutoencoderTiny):
            return Encoded(latents * scale, None)
        if overflows_in_half(self.pipe):  # stock samples it in float32, which draws other noise
            latents = latents.float()
        mean, log_variance = latents.chunk(2, dim=1)
        if moments := latent_moments(self.pipe, mean):
            mean, scale = mean - moments[0], scale / moments[1]
        return Encoded(mean * scale, (log_variance.clamp(-30, 20) / 2).exp() * scale)

    def _run_encoder(self, vae: Any, image: Any) -> Tensor:
        encoder, weight = self.model.encoder, next(vae.parameters())
        levels = upload(torch.from_numpy(np.require(image, requirements="W")), self.graphs.streams.device)
        pixels = channels_first((levels / 127.5 - 1).to(weight.dtype)[None])
        if encoder is None or vae.use_tiling:
            output = vae.encode(pixels, return_dict=False)[0]
            return getattr(output, "parameters", output)
        output = code_images(self.graphs, encoder, pixels, self.owner)
        return output if getattr(vae, "quant_conv", None) is None else vae.quant_conv(output)

    def verify(self) -> None:
        self.owner.verify()

    def decode(self, latents: Tensor) -> Tensor:
        vae, decoder = self.pipe.vae, self.model.decoder
        if decoder is None:
            return super().decode(latents)
        latents = latents.to(next(vae.parameters()).dtype)  # a packed VAE is rescaled, not upcast
        if vae.use_tiling:
            return vae.decode(latents, return_dict=False)[0]
        if getattr(vae, "post_quant_conv", None) is not None:
            latents = vae.post_quant_conv(latents)
        return code_images(self.graphs, decoder, latents, self.owner)


def code_images(graphs: GraphCache, coder: Coder, images: Tensor, owner: Owner) -> Tensor:
    """Channels-first images through a VAE's encoder or decoder, in turn: one alone is the peak of memory."""
    return channels_first(torch.cat([_code(graphs, coder, channels_last(x), owner) for x in images.split(1)]))


def _code(graphs: GraphCache, coder: Coder, x: Tensor, owner: Owner) -> Tensor:
    """As a graph; or directly, which takes half of the memory; or in strips, which take next to none."""
    if x.shape not in coder.too_large_to_record:
        with suppress(torch.OutOfMemoryError):
            return graphs.run(coder.forward, x=x)
        coder.too_large_to_record.add(x.shape)
        owner.make_room()
    try:
        return coder.forward(coder.ops, x)
    except torch.OutOfMemoryError:  # its traceback holds tensors until this block ends
        if coder.fallbacks:
            raise
    owner.report("Memory is short, so the VAE worked in strips, with PyTorch's operations for its norms.")
    return coder.forward(Strips(coder.ops, coder.device), x).to(coder.device)
