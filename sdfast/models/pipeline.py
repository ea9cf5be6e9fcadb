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
    else:
        union = isinstance(components["controlnet"], ControlNetUnionModel)
        kind = StableDiffusionXLControlNetUnionPipeline if union else StableDiffusionXLControlNetPipeline
        others = {name: part for name, part in components.items() if name != "safety_checker"}
        pipe = kind(**others, add_watermarker=False)
        pipe.safety_checker = components.get("safety_checker")  # which the engine runs, not the pipeline
    pipe.set_progress_bar_config(disable=True)
    return pipe
