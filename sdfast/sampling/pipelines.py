"""Diffusers' other pipelines on one pipeline's own networks: for an image, a mask, or other ControlNets."""

import copy
import inspect
from collections.abc import Sequence
from typing import Any, Literal

import diffusers
import torch

from sdfast.models.family import SDXL, family_of
from sdfast.models.pipeline import own_controlnets
from sdfast.models.upcast import overflows_in_half

Task = Literal["", "Img2Img", "Inpaint"]


def pipeline_for(pipe: Any, task: Task, networks: Sequence[Any]) -> Any:
    """The pipeline of the same family for a task with these ControlNets."""
    if not task and list(networks) == own_controlnets(pipe):
        return pipe
    union = any(isinstance(network, diffusers.ControlNetUnionModel) for network in networks)
    words = "XL" * (family_of(pipe) is SDXL) + "ControlNet" * bool(networks) + "Union" * union
    kind = getattr(diffusers, f"StableDiffusion{words}{task}Pipeline")
    parts = pipe.components | {
        "controlnet": networks[0] if len(networks) == 1 else list(networks),
        "vae": _encoding_vae(pipe) if task else pipe.vae,
        "scheduler": None,  # some pipelines edit the config of the one that they are made with
        "safety_checker": None,
        "requires_safety_checker": False,
        "add_watermarker": False,
    }
    accepted = inspect.signature(kind.__init__).parameters
    other = kind(**{name: part for name, part in parts.items() if name in accepted})
    other.scheduler = pipe.scheduler
    other.set_progress_bar_config(**getattr(pipe, "_progress_bar_config", {}))
    return other


def _encoding_vae(pipe: Any) -> Any:
    """The pipeline converts a VAE that overflows. That must be a copy, since graphs point at the weights."""
    vae = pipe.vae
    if not overflows_in_half(pipe) or vae.dtype == torch.float32 or hasattr(vae, "_hf_hook"):
        return vae
    spare = copy.deepcopy(vae)
    spare.register_to_config(force_upcast=True)
    vars(spare.encoder).pop("forward", None)
    return spare
