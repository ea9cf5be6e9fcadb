"""The stages of a picture on diffusers' own code: the reference, and side A of every comparison."""

from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from diffusers import ControlNetUnionModel
from PIL import Image
from torch import Tensor

from sdfast.blocks.controlnet import SCRIBBLE_MODE
from sdfast.blocks.text import encode_text
from sdfast.inputs.prompt import Prompts
from sdfast.models.family import Text, family_of
from sdfast.models.upcast import in_float32, needs_upcast
from sdfast.sampling.noise import seeded_generator
from sdfast.sampling.schedule import make_scheduler
from sdfast.sampling.spec import Batch, Control, Progress


class StockStages:
    def __init__(self, pipe: Any) -> None:
        self.pipe, self.family = pipe, family_of(pipe)

    @property
    def mixes_requests(self) -> bool:
        """Whether one batch may hold images that differ in more than their seeds."""
        return False

    def encode_prompts(self, prompts: Prompts, clip_skip: int | None) -> Text:
        encoders = [partial(self.encode_text, name) for name in self.family.text_encoders]
        return self.family.encode_prompts(encoders, prompts, clip_skip)

    def encode_text(self, encoder: str, ids: Tensor, layer: int, normalised: bool) -> list[Tensor]:
        """One row at a time, as the pipeline does it."""
        model, rows = getattr(self.pipe, encoder), ids.to(self.pipe._execution_device).split(1)
        return [
            torch.cat(parts)
            for parts in zip(*(encode_text(model, row, layer, normalised) for row in rows), strict=True)
        ]

    def denoise(self, batch: Batch, progress: Progress | None) -> Tensor:
        def report(pipe: Any, step: int, timestep: Any, tensors: dict[str, Any]) -> dict[str, Any]:
            if progress is not None:
                progress(step + 1, batch.sampling.steps)
            return tensors

        pipe, first = self.pipe, batch.specs[0]
        original, pipe.scheduler = pipe.scheduler, make_scheduler(pipe.scheduler.config, batch.sampling)
        try:
            return pipe(
                num_inference_steps=batch.sampling.steps,
                eta=batch.sampling.eta,
                guidance_scale=first.guidance,
                generator=[seeded_generator(spec.seed) for spec in batch.specs],
                guess_mode=first.guess_mode,
                callback_on_step_end=report,
                output_type="latent",
                **_text_arguments(batch),
                **self._control_arguments(batch),
            ).images
        finally:
            pipe.scheduler = original

    def decode(self, latents: Tensor) -> Tensor:
        """Unscaled latents to pixels from -1 to 1, both channels-first."""
        with in_float32(self.pipe.vae) if needs_upcast(self.pipe) else nullcontext():
            return self.pipe.vae.decode(latents, return_dict=False)[0]

    def _control_arguments(self, batch: Batch) -> dict[str, Any]:
        """The pipeline runs all its ControlNets, so an idle one gets a blank map and no strength."""
        several, idle = hasattr(self.pipe.controlnet, "nets"), Control(Image.new("L", batch.size), 0, 0, 1)
        controls = [batch.specs[0].controls.get(place, idle) for place in range(len(controlnets(self.pipe)))]
        arguments: dict[str, list[Any]] = {
            "image": [control.map for control in controls],
            "controlnet_conditioning_scale": [float(control.strength) for control in controls],
            "control_guidance_start": [control.start for control in controls],
            "control_guidance_end": [control.end for control in controls],
        }
        if isinstance(self.pipe.controlnet, ControlNetUnionModel):
            several, arguments["control_image"] = True, arguments.pop("image")
            arguments["control_mode"] = [SCRIBBLE_MODE]
        return {name: values if several else values[0] for name, values in arguments.items()}


def _text_arguments(batch: Batch) -> dict[str, Tensor]:
    arguments: dict[str, Tensor] = {}
    count = len(batch.specs)
    for name, rows in (("prompt_embeds", batch.text.tokens), ("pooled_prompt_embeds", batch.text.pooled)):
        if rows is not None:
            arguments |= {name: rows[-count:], f"negative_{name}": rows[:count]}
    return arguments


def controlnets(pipe: Any) -> list[Any]:
    controlnet = getattr(pipe, "controlnet", None)
    return [] if controlnet is None else list(getattr(controlnet, "nets", [controlnet]))
