"""Diffusers' other pipelines on one pipeline's own networks: for an image, a mask, or other ControlNets."""

import copy
from collections.abc import Sequence
from typing import Any, Literal

from sdfast.models.pipeline import make_pipeline, own_controlnets
from sdfast.models.upcast import needs_upcast

Task = Literal["", "Img2Img", "Inpaint"]


def pipeline_for(pipe: Any, task: Task, networks: Sequence[Any]) -> Any:
    """The pipeline of the same family for a task with these ControlNets."""
    if not task and list(networks) == own_controlnets(pipe):
        return pipe
    parts = pipe.components | {
        "controlnet": networks[0] if len(networks) == 1 else list(networks),
        "vae": _encoding_vae(pipe) if task else pipe.vae,
        "scheduler": None,  # some pipelines edit the config of the one that they are made with
        "safety_checker": None,
    }
    other = make_pipeline(parts, task)
    other.scheduler = pipe.scheduler
    other.set_progress_bar_config(**getattr(pipe, "_progress_bar_config", {}))
    return other


def _encoding_vae(pipe: Any) -> Any:
    """The pipeline converts a VAE that overflows, and back. A copy spares the original's weights that."""
    return copy.deepcopy(pipe.vae) if needs_upcast(pipe) and not hasattr(pipe.vae, "_hf_hook") else pipe.vae
