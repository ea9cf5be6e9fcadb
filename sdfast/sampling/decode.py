"""From finished latents to PIL images."""

import copy
from contextlib import nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from sdfast.backends.layout import channels_last
from sdfast.errors import SdfastError
from sdfast.models.family import family_of
from sdfast.models.upcast import needs_upcast
from sdfast.sampling.encoders import Fetching
from sdfast.sampling.stages import Stages


def decode_images(stages: Stages, latents: Tensor, notices: list[str]) -> list[Image.Image]:
    pipe = stages.pipe
    unscaled = unscale_latents(pipe, latents.contiguous())
    pixels = stages.decode(unscaled)
    total = _download(pixels.sum(dtype=torch.float32))
    images = to_images(pixels)
    if not total.isfinite():
        if not latents.isfinite().all():
            raise SdfastError("denoising overflowed: lower the guidance or LoRA weights, or use bfloat16")
        notices.append("The VAE overflowed, so the picture was decoded again in float32.")
        wide = copy.deepcopy(pipe.vae).to(stages.device, torch.float32)
        images = [
            image for part in unscaled.float().split(1) for image in to_images(wide.decode(part).sample)
        ]
    return images


def unscale_latents(pipe: Any, latents: Tensor) -> Tensor:
    """From the UNet's latents to the VAE's, in the precision in which the pipeline would decode them."""
    latents = latents.float() if needs_upcast(pipe) else latents
    if moments := latent_moments(pipe, latents):
        return latents * moments[1] / pipe.vae.config.scaling_factor + moments[0]
    return latents / pipe.vae.config.scaling_factor


def latent_moments(pipe: Any, like: Tensor) -> list[Tensor]:
    """Each channel's mean and spread, if the VAE gives them."""
    moments = [pipe.vae.config.get(name) for name in ("latents_mean", "latents_std")]
    if not family_of(pipe).heeds_vae_config or None in moments:
        return []
    return [torch.tensor(values).view(1, -1, 1, 1).to(like) for values in moments]


def to_images(pixels: Tensor) -> list[Image.Image]:
    """Rounds as diffusers does, but on the device, and in Pillow's own layout of four bytes to a pixel."""
    levels = (pixels * 0.5 + 0.5).clamp(0, 1).float().mul(255).round().to(torch.uint8)
    arriving = _download(F.pad(channels_last(levels), (0, 1)))
    # Fresh memory is slow to touch, so that happens before the wait for the device.
    images = [Image.new("RGB", (pixels.shape[3], pixels.shape[2])) for _ in range(len(pixels))]
    if pixels.is_cuda:
        torch.cuda.current_stream(pixels.device).synchronize()
    for image, values in zip(images, arriving.numpy(), strict=True):
        image.frombytes(values.data, "raw", "RGBX")
    return images


def _download(x: Tensor) -> Tensor:
    """From a CUDA device, it has arrived only once the stream has been waited for."""
    return x.to("cpu", non_blocking=x.is_cuda)


def find_unsafe(stages: Stages, images: list[Image.Image]) -> list[bool]:
    """For each image, whether the pipeline's safety checker withholds it."""
    if not getattr(stages.pipe, "safety_checker", None):
        return [False] * len(images)
    checker, views = stages.pipe.safety_checker, stages.pipe.feature_extractor(images, return_tensors="pt")
    # Diffusers' offloading moves it by itself. Ours leaves it in host memory.
    with nullcontext() if hasattr(checker, "_hf_hook") else Fetching(stages.device):
        pixels = views.pixel_values.to(stages.device, checker.dtype)
        _, flags = checker(images=torch.zeros(len(images), 1), clip_input=pixels)
    return list(map(bool, flags))
