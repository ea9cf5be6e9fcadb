"""Whether two VAEs mean the same by a latent. SD 1.5's and SDXL's have the same shapes, but do not."""

import copy
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

_PATCHES, _SIDE = 4, 64  # of the test picture, across
_ALIKE = 0.6  # a correlation


@torch.no_grad()
def disagree(vae: Any, own: Any) -> bool:
    """Whether some channel of their latents differs. A model's `own` VAE that is broken proves nothing."""
    picture = _colour_patches()
    vae, own = (copy.deepcopy(each).cpu().float() for each in (vae, own))  # SDXL's overflows fp16
    latents, expected = _encode(vae, picture), _encode(own, picture)
    if latents.shape == expected.shape and _alike(latents, expected):
        return False
    return _alike(own.decode(expected).sample, picture)


def _colour_patches() -> Tensor:
    """Colours, since the two families' latents have much the same channel for brightness."""
    colours = torch.rand(1, 3, _PATCHES, _PATCHES, generator=torch.Generator().manual_seed(0))
    return F.interpolate(2 * colours - 1, _SIDE)


def _encode(vae: Any, picture: Tensor) -> Tensor:
    encoded = vae.encode(picture)
    return encoded.latents if "latents" in encoded else encoded.latent_dist.mode()


def _alike(first: Tensor, second: Tensor) -> bool:
    """Channel by channel, at any scale: a TAESD's latents are scaled already."""
    first, second = (each[0].flatten(1) - each[0].mean((1, 2))[:, None] for each in (first, second))
    return bool((F.cosine_similarity(first, second) > _ALIKE).all())
