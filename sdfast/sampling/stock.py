"""The stages of a picture on diffusers' own code: the reference, and side A of every comparison."""

from contextlib import ExitStack, nullcontext
from typing import Any

import numpy as np
import torch
from diffusers import ControlNetUnionModel
from PIL import Image
from torch import Tensor

from sdfast.models.pipeline import configured, controlnets
from sdfast.models.upcast import in_float32, needs_upcast
from sdfast.networks.controlnet import SCRIBBLE_MODE
from sdfast.sampling.encode import encode_holes
from sdfast.sampling.encoders import encode_text
from sdfast.sampling.noise import seeded_generator
from sdfast.sampling.pipelines import Task, pipeline_for
from sdfast.sampling.schedule import Sampling, make_scheduler, noise_schedule
from sdfast.sampling.spec import Batch, Progress
from sdfast.sampling.stages import Stages
from sdfast.sampling.stock_hooks import reading_holes, rescaling_guidance, switching_text, varying_noise


class StockStages(Stages):
    def __init__(self, pipe: Any, device: torch.device) -> None:
        self.pipe, self.device, self.mixes_requests = pipe, device, False

    def encode_text(self, encoder: str, ids: Tensor, layer: int, normalised: bool) -> list[Tensor]:
        """One row at a time, as the pipeline does it."""
        model, rows = getattr(self.pipe, encoder), ids.to(self.device).split(1)
        return [
            torch.cat(parts)
            for parts in zip(*(encode_text(model, row, layer, normalised) for row in rows), strict=True)
        ]

    def scheduler(self, sampling: Sampling) -> Any:
        return make_scheduler(noise_schedule(self.pipe.scheduler), sampling)

    def denoise(self, batch: Batch, progress: Progress | None) -> Tensor:
        sampling, first, current = batch.sampling, batch.specs[0], batch
        generators, holes = [seeded_generator(spec.seed) for spec in batch.specs], encode_holes(self, batch)

        def after_step(pipe: Any, step: int, timestep: Any, tensors: dict[str, Any]) -> dict[str, Any]:
            nonlocal current
            current = batch.switches.get(step + 1, current)
            if any(step < hold < step + 2 for hold in sampling.holds):  # an area is let go
                tensors["mask"].copy_(torch.from_numpy(_free_shares(batch, step + 1)))
            if progress is not None:
                progress(step + 1, sampling.steps - sampling.first)
            return {}

        task: Task = "Inpaint" if sampling.holds else "Img2Img" if sampling.first else ""
        pipe = pipeline_for(self.pipe, task, [controlnets(self.pipe)[place] for place in first.controls])
        with ExitStack() as undo:
            undo.callback(setattr, pipe, "scheduler", pipe.scheduler)
            pipe.scheduler = self.scheduler(sampling)
            # Diffusers tells a UNet that takes no mask by SD's count of channels.
            if sampling.holds or first.hole:
                undo.enter_context(configured(pipe.unet, in_channels=4))
            for network in controlnets(pipe):
                if isinstance(network, ControlNetUnionModel):
                    undo.enter_context(network.register_forward_pre_hook(_fit_control_type, with_kwargs=True))
            if pipe is not self.pipe:  # which alone knows what is offloaded
                undo.callback(self.pipe.maybe_free_model_hooks)
            if batch.adapter and first.image_prompt:
                undo.enter_context(batch.adapter.installed(pipe.unet, first.image_prompt.strength))
            for network in [pipe.unet, *controlnets(pipe)] if batch.switches else ():
                undo.enter_context(switching_text(network, lambda: current))
            if holes is not None:
                undo.enter_context(reading_holes(pipe.unet, holes))
            if first.guidance_rescale:
                undo.enter_context(rescaling_guidance(pipe.unet, first))
            if variations := [spec.variation for spec in batch.specs if spec.variation]:
                undo.enter_context(varying_noise(pipe, generators, variations))
            return pipe(
                num_inference_steps=sampling.steps,
                eta=sampling.eta,
                guidance_scale=first.guidance,
                generator=generators,
                callback_on_step_end=after_step,
                callback_on_step_end_tensor_inputs=["mask"] if sampling.holds else [],
                output_type="latent",
                **_text_arguments(batch),
                **_image_arguments(batch),
                **_control_arguments(pipe, batch),
                **_image_prompt_arguments(batch),
            ).images

    def encode(self, pixels: Tensor) -> Tensor:
        with self._vae() as vae:
            output = vae.encode(pixels.to(vae.dtype), return_dict=False)[0]
        return getattr(output, "parameters", output)

    def decode(self, latents: Tensor) -> Tensor:
        with self._vae() as vae:
            return vae.decode(latents, return_dict=False)[0]

    def _vae(self) -> Any:
        return (in_float32 if needs_upcast(self.pipe) else nullcontext)(self.pipe.vae)


def _fit_control_type(union: Any, arguments: Any, options: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """In guess mode diffusers gives a Union ControlNet half of the batch, but the modes of all, and fails."""
    latents = arguments[0] if arguments else options["sample"]
    return arguments, options | {"control_type": options["control_type"][: len(latents)]}


def _control_arguments(pipe: Any, batch: Batch) -> dict[str, Any]:
    if not (controls := batch.specs[0].controls.values()):
        return {}
    union = isinstance(controlnets(pipe)[0], ControlNetUnionModel)
    maps = "control_image" if union or batch.sampling.reads_image else "image"
    arguments: dict[str, list[Any]] = {
        maps: [control.map for control in controls],
        "controlnet_conditioning_scale": [float(control.strength) for control in controls],
        "control_guidance_start": [control.start for control in controls],
        "control_guidance_end": [control.end for control in controls],
    }
    if union:
        arguments["control_mode"] = [SCRIBBLE_MODE if each.mode is None else each.mode for each in controls]
    several = union or hasattr(pipe.controlnet, "nets")
    given = {name: values if several else values[0] for name, values in arguments.items()}
    return given | {"guess_mode": batch.specs[0].guess_mode}


def _image_arguments(batch: Batch) -> dict[str, Any]:
    sampling, image = batch.sampling, batch.specs[0].image
    size = {"width": batch.size[0], "height": batch.size[1]}
    if image is None:
        return size
    # The pipeline rounds its count of steps down. One image for each seed has it sample each by its own.
    strength = (sampling.steps - sampling.first + 0.5) / sampling.steps if sampling.first else 1.0
    arguments: dict[str, Any] = {"image": [Image.fromarray(image)] * len(batch.specs), "strength": strength}
    if not sampling.holds:
        return arguments
    mask = Image.fromarray(_free_shares(batch, 0) > 0).resize(batch.size, Image.Resampling.NEAREST)
    return arguments | size | {"mask_image": mask}


def _image_prompt_arguments(batch: Batch) -> dict[str, Any]:
    if not (batch.adapter and (prompt := batch.specs[0].image_prompt)):
        return {}
    text = batch.text.tokens
    embedding = batch.adapter.embed(batch.adapter.pixels(prompt.picture, text.device))[None].to(text)
    return {
        "ip_adapter_image_embeds": [torch.cat([torch.zeros_like(embedding)] * batch.guided + [embedding])]
    }


def _free_shares(batch: Batch, step: int) -> np.ndarray:
    """How much each latent keeps of what a step makes of it."""
    return (step + 1 - np.asarray(batch.specs[0].held)).clip(0, 1)


def _text_arguments(batch: Batch) -> dict[str, Tensor]:
    arguments: dict[str, Tensor] = {}
    count = len(batch.specs)
    for name, rows in (("prompt_embeds", batch.text.tokens), ("pooled_prompt_embeds", batch.text.pooled)):
        if rows is not None:
            arguments |= {name: rows[-count:], f"negative_{name}": rows[:count]}
    return arguments
