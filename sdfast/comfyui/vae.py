"""A VAE on our networks. ComfyUI still crops, batches and tiles, and scales the pixels."""

import copy
from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
from comfy.sd import VAE
from torch import Tensor

from sdfast import memory
from sdfast.comfyui.card import KEPT_BETWEEN_RUNS
from sdfast.comfyui.notices import tell_fallback
from sdfast.comfyui.packed import Packed, packed_for
from sdfast.networks.coding import code_images
from sdfast.readers.support import Unsupported, require

METHODS = ("decode", "encode", "decode_tiled", "encode_tiled")
_WIDEST = 128  # channels of the features at the picture's size
_SCALED_ON_THE_GPU = 1 << 24  # pixels: the host takes milliseconds for each million


def accelerate_vae(vae: Any) -> Any:
    """A copy, unless it is of a kind that only ComfyUI runs."""
    if type(vae) not in (VAE, FastVAE):
        tell_fallback("VAE", f"it is a {type(vae).__name__}, which sdfast has no network for")
        return vae
    fast = copy.copy(vae)
    fast.__class__ = FastVAE
    return fast


def on_kernels(method: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """One of the VAE's `METHODS`, on our networks where they serve."""

    @wraps(method)
    def run(vae: Any, *args: Any, **kwargs: Any) -> Tensor:
        if vae.first_stage_model is not None and not isinstance(vae.first_stage_model, _Coders):
            try:
                twin = _twin(vae)
                if method.__name__ == "decode" and args and _pixels(vae, args[0]) <= _SCALED_ON_THE_GPU:
                    twin.output_device = vae.device
                return method(twin, *args, **kwargs).to(vae.output_device)
            except Unsupported as reason:
                tell_fallback("VAE", reason)
        return method(vae, *args, **kwargs)

    return run


class FastVAE(VAE):
    decode, encode, decode_tiled, encode_tiled = (on_kernels(getattr(VAE, name)) for name in METHODS)


def _pixels(vae: Any, latents: Tensor) -> int:
    return latents[:, 0].numel() * vae.upscale_ratio**2


def _twin(vae: Any) -> Any:
    """The VAE with our networks as its model, and their smaller need of memory."""
    require(vae.first_stage_model is vae.patcher.model, "a node has replaced its model")
    packed = packed_for(vae.patcher)
    packed.prepare(vae.patcher, vae.vae_dtype)
    twin = copy.copy(vae)
    twin.patcher, twin.first_stage_model = packed, _Coders(packed, vae.first_stage_model.regularization)
    twin.memory_used_encode = _working
    twin.memory_used_decode = lambda shape, dtype: _working(shape, dtype) * vae.upscale_ratio**2
    return twin


def _working(shape: torch.Size, dtype: torch.dtype) -> int:
    return memory.vae_bytes(shape[2] * shape[3], _WIDEST, dtype, on_kernels=True)


class _Coders:
    def __init__(self, packed: Packed, regularization: Callable[[Tensor], tuple[Tensor, Any]]) -> None:
        self._packed, self._regularization = packed, regularization

    def encode(self, pixels: Tensor) -> Tensor:
        return self._regularization(self._run(0, pixels))[0]

    def decode(self, latents: Tensor, **options: Any) -> Tensor:
        require(not options, f"it is called with {', '.join(options)}")
        return self._run(1, latents)

    def _run(self, coder: int, images: Tensor) -> Tensor:
        packed = self._packed
        network = packed.loaded()[coder]
        # A large picture keeps the GPU busy without a graph, which would hold gigabytes between runs.
        small = _working(images.shape, images.dtype) * network.scale**2 <= KEPT_BETWEEN_RUNS // 2
        with packed.guarded():
            return code_images(
                packed.card.graphs, network, images, "graph" if small else "direct"
            ).contiguous()
