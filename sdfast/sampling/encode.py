"""From a batch's images to latents."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from sdfast.backends.layout import channels_first
from sdfast.backends.transfers import upload
from sdfast.models.upcast import overflows_in_half
from sdfast.sampling.decode import latent_moments
from sdfast.sampling.spec import Batch
from sdfast.sampling.stages import Stages


class Encoded(NamedTuple):
    """Images as scaled latents [images, channels, height, width], before they are sampled."""

    mean: Tensor
    deviation: Tensor | None  # TAESD has none


def encode_images(stages: Stages, images: Sequence[Any]) -> Encoded:
    """Of pixels [height, width, 3] from 0 to 255. Each distinct image is encoded once."""
    pipe, scale = stages.pipe, stages.pipe.vae.config.scaling_factor
    outputs = {
        key: stages.encode(_as_input(image, stages.device))
        for key, image in {id(each): each for each in images}.items()
    }
    latents = torch.cat([outputs[id(image)] for image in images])
    if latents.shape[1] == pipe.vae.config.latent_channels:  # TAESD gives no variance
        return Encoded(latents * scale, None)
    if overflows_in_half(pipe):  # stock samples it in float32, which draws other noise
        latents = latents.float()
    mean, log_variance = latents.chunk(2, dim=1)
    if moments := latent_moments(pipe, mean):
        mean, scale = mean - moments[0], scale / moments[1]
    return Encoded(mean * scale, (log_variance.clamp(-30, 20) / 2).exp() * scale)


def encode_holes(stages: Stages, batch: Batch) -> Tensor | None:
    """[images, 5, height, width], which an inpainting UNet reads after the latents. None for any other."""
    if not (holes := [spec.hole for spec in batch.specs if spec.hole]):
        return None
    cell = stages.pipe.vae_scale_factor
    masks = upload(
        torch.from_numpy(np.stack([hole.mask[None, ::cell, ::cell] for hole in holes])), stages.device
    )
    latents = encode_images(stages, [hole.surroundings for hole in holes]).mean
    return torch.cat([masks.to(latents), latents], dim=1).to(batch.text.tokens.dtype)


def _as_input(image: np.ndarray, device: torch.device) -> Tensor:
    levels = upload(torch.from_numpy(np.require(image, requirements="W")), device)
    return channels_first((levels / 127.5 - 1)[None])
