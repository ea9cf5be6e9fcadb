"""What a job runs, and how much memory that takes."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from sdfast import memory
from sdfast.engine.packs import Pack, Packs
from sdfast.models import Model
from sdfast.models.pipeline import controlnets, networks, own_controlnets
from sdfast.models.residence import weight_bytes
from sdfast.models.upcast import needs_upcast
from sdfast.precision import Precision


@dataclass(frozen=True)
class Work:
    """All of a job that decides what it needs on the device."""

    size: tuple[int, int]
    images: int = 1
    guided: bool = True
    places: tuple[int, ...] = (0,)  # of its ControlNets
    reads_image: bool = False
    adapter: Any = None
    precision: Precision = "exact"
    kernels: bool = True


class Parts(NamedTuple):
    denoiser: list[Pack]  # the UNet, and then the ControlNets
    coders: list[Pack]  # the VAE's decoder, and perhaps its encoder
    encoders: list[Any]  # stock modules that can work from host memory too
    stock: list[Any]  # and those that have to be on the device

    @classmethod
    def of(cls, model: Model, work: Work, packs: Packs) -> Self:
        """If any block stays on stock code, the whole pipeline has to be on the device."""
        pipe, adapter = model.pipe, [work.adapter] if work.adapter else []
        steering = [controlnets(pipe)[place] for place in work.places]
        denoiser, coders = [], []
        if work.kernels:
            denoiser = [packs.read(pipe, pipe.unet, model.shared.adapters.changes["unet"])]
            denoiser += [packs.read(pipe, network) for network in steering]
            coders = [packs.read(pipe, pipe.vae.decoder)]
            coders += [packs.read(pipe, pipe.vae.encoder)] if work.reads_image else []
        if work.kernels and not any(pack.fallbacks for pack in denoiser + coders):
            encoders = (getattr(pipe, name, None) for name in (*model.family.text_encoders, "safety_checker"))
            return cls(denoiser, coders, [*filter(None, encoders), *adapter], [])
        added = [each for each in steering if each not in own_controlnets(pipe)]
        return cls(denoiser, coders, [], networks(pipe) + added + adapter)

    def weights(self, precision: Precision) -> dict[str, int]:
        """Their fields of `memory.Needs`."""
        packed = sum(pack.size(precision) for pack in set(self.denoiser))
        return {
            "denoiser": packed + sum(map(weight_bytes, self.stock)),
            "vae": sum(pack.size("exact") for pack in self.coders),
            "encoders": sum(map(weight_bytes, self.encoders)),
        }


def working_memory(model: Model, work: Work, on_kernels: bool) -> memory.Needs:
    pipe, pixels = model.pipe, math.prod(work.size)
    latents = pixels // pipe.vae_scale_factor**2 * (1 + work.guided)
    step = memory.step_bytes(latents, pipe.unet.config.block_out_channels[0], model.dtype)
    coding = memory.vae_bytes(pixels, pipe.vae.config.block_out_channels[0], model.dtype, on_kernels)
    if not work.kernels:  # stock decodes a whole batch at once
        step, coding = max(step, coding * (1 + needs_upcast(pipe))), 0
    return memory.Needs(1 if model.low_memory else work.images, step, coding)
