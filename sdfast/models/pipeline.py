"""The stock pipeline that a set of components makes."""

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
    elif isinstance(components["controlnet"], ControlNetUnionModel):
        pipe = StableDiffusionXLControlNetUnionPipeline(**components, add_watermarker=False)
    else:
        pipe = StableDiffusionXLControlNetPipeline(**components, add_watermarker=False)
    pipe.set_progress_bar_config(disable=True)
    return pipe
