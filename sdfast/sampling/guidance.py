"""Guidance with its rescale, for the steps that ask for one. The sampler's kernel does plain guidance."""

from diffusers.pipelines.stable_diffusion.pipeline_stable_diffusion import rescale_noise_cfg
from torch import Tensor


def guide_and_rescale(prediction: Tensor, guidance: Tensor | float, rescale: Tensor | float) -> Tensor:
    """One prediction from the unconditional half and the conditional, in either order of channels."""
    negative, positive = prediction.float().chunk(2)
    guided = negative + guidance * (positive - negative)
    return rescale_noise_cfg(guided, positive, rescale).to(prediction.dtype)
