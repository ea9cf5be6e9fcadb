"""The stock pipeline that a set of components makes, and the ControlNets that it runs with."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from diffusers import (
    ControlNetUnionModel,
    StableDiffusionControlNetPipeline,
    StableDiffusionXLControlNetPipeline,
    StableDiffusionXLControlNetUnionPipeline,
)

from sdfast.models.family import SD15, family_of_unet


def make_pipeline(components: dict[str, Any]) -> Any:
    pipe: Any
    if family_of_unet(components["unet"].config) is SD15:
        absent: dict[str, Any] = {"safety_checker": None, "feature_extractor": None}
        pipe = StableDiffusionControlNetPipeline(**absent | components, requires_safety_checker=False)
    else:
        union = isinstance(components["controlnet"], ControlNetUnionModel)
        kind = StableDiffusionXLControlNetUnionPipeline if union else StableDiffusionXLControlNetPipeline
        others = {name: part for name, part in components.items() if name != "safety_checker"}
        pipe = kind(**others, add_watermarker=False)
        pipe.safety_checker = components.get("safety_checker")  # which the engine runs, not the pipeline
    pipe.set_progress_bar_config(disable=True)
    return pipe


def own_controlnets(pipe: Any) -> list[Any]:
    controlnet = getattr(pipe, "controlnet", None)
    return [] if controlnet is None else list(getattr(controlnet, "nets", [controlnet]))


def controlnets(pipe: Any) -> list[Any]:
    """Its own, and then those that requests have added."""
    return own_controlnets(pipe) + getattr(pipe, "_added_controlnets", [])


def add_controlnet(pipe: Any, network: Any) -> int:
    """Returns its place. It is none of the pipeline's components, so `pipe(...)` works as before."""
    vars(pipe).setdefault("_added_controlnets", []).append(network)
    return len(controlnets(pipe)) - 1


def share_added_controlnets(pipe: Any, other: Any) -> None:
    other._added_controlnets = vars(pipe).setdefault("_added_controlnets", [])


@contextmanager
def configured(model: Any, **values: Any) -> Iterator[None]:
    """A model whose config has these values for a while."""
    config = model.config
    model.register_to_config(**values)
    try:
        yield
    finally:
        model._internal_dict = config
