"""An ordinary `pipe(...)` on the engine's loop. The pipeline still checks and reads the arguments."""

import inspect
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import torch
from diffusers import AutoencoderKL, AutoencoderTiny, StableDiffusionXLPipeline
from diffusers.image_processor import VaeImageProcessor
from diffusers.pipelines.stable_diffusion import StableDiffusionPipelineOutput
from diffusers.pipelines.stable_diffusion.pipeline_stable_diffusion import retrieve_timesteps
from diffusers.pipelines.stable_diffusion_xl.pipeline_output import StableDiffusionXLPipelineOutput
from diffusers.utils.torch_utils import randn_tensor
from torch import Tensor

from sdfast.adapter.accelerator import Accelerator
from sdfast.blocks.packing import has_hooks, require
from sdfast.inputs.prompts.tokens import Prompts, Tokens
from sdfast.models.family import SDXL, Text, family_of
from sdfast.models.pipeline import own_controlnets
from sdfast.models.upcast import needs_upcast
from sdfast.sampling.decode import to_images, unscale_latents
from sdfast.sampling.loop import Denoiser
from sdfast.sampling.packed import Owner, PackedStages
from sdfast.sampling.schedule import Sampling
from sdfast.sampling.scheduler import SchedulerSampler
from sdfast.sampling.spec import Batch, Control, ImageSpec

# With one of these, the pipeline encodes the prompts itself.
_TEXT_OPTIONS = (
    *("prompt_2", "negative_prompt_2", "clip_skip"),
    *("prompt_embeds", "negative_prompt_embeds", "pooled_prompt_embeds", "negative_pooled_prompt_embeds"),
)
_CONTROL_OPTIONS = ("controlnet_conditioning_scale", "control_guidance_start", "control_guidance_end")
# Any other argument, unless it has its default, needs diffusers' loop.
_ORDINARY = {
    *("self", "prompt", "negative_prompt", "num_images_per_prompt", *_TEXT_OPTIONS),
    *("image", "guess_mode", *_CONTROL_OPTIONS),
    *("width", "height", "latents", "generator", "guidance_scale"),
    *("num_inference_steps", "timesteps", "sigmas", "eta", "output_type", "return_dict"),
}

# We skip these methods or call them otherwise than the pipeline does, so they must be its own.
_BYPASSED = {"check_inputs", "encode_prompt", "prepare_image", "prepare_latents", "_get_add_time_ids"}


class OrdinaryCall:
    """Raises Unsupported before the first step if the call is not ordinary, and leaves `given` fit to use."""

    def __init__(self, pipe: Any, given: inspect.BoundArguments, accelerator: Accelerator) -> None:
        defaults = {name: each.default for name, each in given.signature.parameters.items()}
        unusual = [
            name
            for name, value in given.arguments.items()
            if name not in _ORDINARY and (type(value) is not type(defaults[name]) or value != defaults[name])
        ]
        require(not unusual, f"it passes {', '.join(unusual)}")
        self._pipe, self._given, self._accelerator = pipe, given, accelerator
        self._values = defaults | given.arguments
        self._family, self._controlnets = family_of(pipe), own_controlnets(pipe)
        self._guided = self._values["guidance_scale"] > 1

    @torch.no_grad()
    def run(self) -> Any:
        self._check_pipeline()
        self._check_arguments()
        pipe, accelerator = self._pipe, self._accelerator
        model = accelerator.packed_model(pipe)
        require(model.denoiser, "a network stays on stock code")
        assert model.denoiser is not None
        require(not model.denoiser.fallbacks, "some layers stay on stock code")
        graphs = accelerator.graphs_for(model.denoiser.device)
        stages = PackedStages(pipe, model, graphs, Owner(accelerator.report, accelerator.make_room))
        steps = {name: self._values[name] for name in ("num_inference_steps", "timesteps", "sigmas")}
        retrieve_timesteps(pipe.scheduler, device=model.denoiser.device, **steps)  # it waits for the GPU
        require(len(pipe.scheduler.timesteps), "it has no steps")
        with graphs.streams.working():
            batch = self._batch(self._encode_prompts(stages))
            return self._output(self._denoise(model.denoiser, batch))

    def _check_pipeline(self) -> None:
        pipe = self._pipe
        require(not any(map(torch.is_autocast_enabled, ("cuda", "cpu"))), "autocast is on")
        require(pipe.unet.encoder_hid_proj is None, "the UNet has an IP-Adapter")
        require(type(pipe.vae) in (AutoencoderKL, AutoencoderTiny), "an unknown VAE")
        require(not (needs_upcast(pipe) and pipe.vae.config.force_upcast), "the VAE has to be upcast")
        require(not (self._controlnets and has_hooks(pipe.controlnet)), "the ControlNet is hooked")
        require(hasattr(pipe.scheduler, "scale_model_input"), "an unknown kind of scheduler")
        replaced = vars(pipe).keys() & _BYPASSED
        require(not replaced, f"{', '.join(replaced)} has been replaced")

    def _check_arguments(self) -> None:
        """Fills them in as the pipeline does, and raises its own errors."""
        pipe, values = self._pipe, self._values
        if self._controlnets:
            several = hasattr(pipe.controlnet, "nets")
            for name in _CONTROL_OPTIONS[0 if several else 1 :]:
                if isinstance(values[name], int | float):
                    values[name] = [values[name]] * len(self._controlnets)
        else:
            require(bool(values["width"]) == bool(values["height"]), "it gives only one side")
            if not values["width"]:
                require(isinstance(pipe.unet.config.sample_size, int), "the UNet has no square size")
                values["width"] = values["height"] = pipe.unet.config.sample_size * pipe.vae_scale_factor
        _call_by_name(pipe.check_inputs, values | {"callback_steps": None})
        # The pipeline's properties read these.
        pipe._guidance_scale, pipe._clip_skip = values["guidance_scale"], values["clip_skip"]
        pipe._cross_attention_kwargs, pipe._interrupt = None, False

    def _encode_prompts(self, stages: PackedStages) -> Text:
        count = self._values["num_images_per_prompt"]
        if (prompts := self._plain_prompts(stages)) is None:
            known = {"device": stages.graphs.streams.device, "do_classifier_free_guidance": self._guided}
            parts = _call_by_name(self._pipe.encode_prompt, self._values | known)
            pairs = zip(parts[::2], parts[1::2], strict=True)
            return Text(*(torch.cat([negative] * self._guided + [positive]) for positive, negative in pairs))
        texts = [stages.encode_prompts(each, None) for each in prompts]
        return Text.join([text for text in texts for _ in range(count)])

    def _plain_prompts(self, stages: PackedStages) -> list[Prompts] | None:
        """Each prompt with its negative one, if the text encoders' graphs can do all that is asked."""
        pipe, prompt, negative = self._pipe, self._values["prompt"], self._values["negative_prompt"]
        encoders = stages.model.text.values()
        if (
            any(self._values.get(name) is not None for name in _TEXT_OPTIONS)
            or not (negative is None or type(negative) is type(prompt))
            or any(not each or getattr(each.model.config, "use_attention_mask", False) for each in encoders)
        ):
            return None
        positives = [prompt] if isinstance(prompt, str) else prompt
        negatives = [negative] if isinstance(negative, str) else negative
        negatives = [""] * len(positives) if negative is None else negatives
        if len(negatives) != len(positives):
            return None
        zeros = self._guided and negative is None and pipe.config.get("force_zeros_for_empty_prompt", False)
        prompts = []
        for pair in zip(negatives, positives, strict=True):
            texts, tokens = list(pair[not self._guided :]), []
            for tokenizer in (getattr(pipe, name) for name in self._family.tokenizers):
                ids = tokenizer(pipe.maybe_convert_prompt(texts, tokenizer), padding="max_length").input_ids
                if max(map(len, ids)) > tokenizer.model_max_length:  # the pipeline cuts it, and says so
                    return None
                tokens.append(Tokens(torch.tensor(ids)[:, None], None))
            prompts.append(Prompts(tokens[0], (), (), tokens[1] if tokens[1:] else None, zeros))
        return prompts

    def _batch(self, text: Text) -> Batch:
        values, count = self._values, len(text.tokens) // (1 + self._guided)
        size, controls = (values["width"], values["height"]), self._controls(count)
        if controls:
            height, width, _ = controls[0][0].map.shape
            size = width, height
        specs = [  # the seeds are in the call's generators
            ImageSpec(0, values["guidance_scale"], values.get("guess_mode", False), dict(enumerate(each)))
            for each in (zip(*controls, strict=True) if controls else [()] * count)
        ]
        scheduler = self._pipe.scheduler
        sampling = Sampling(type(scheduler).__name__, len(scheduler.timesteps))
        return Batch(specs, size, sampling, text, self._family.added_conditioning(text, size))

    def _controls(self, count: int) -> list[list[Control]]:
        """For each ControlNet, what it reads for each of `count` images."""
        if not self._controlnets:
            return []
        pipe, values, controls = self._pipe, self._values, []
        images, (scales, starts, ends) = values["image"], (values[name] for name in _CONTROL_OPTIONS)
        if hasattr(pipe.controlnet, "nets"):
            require(not any(isinstance(image, list) for image in images), "it passes nested lists of maps")
        else:
            images, scales = [images], [scales]
        for image, *settings in zip(images, scales, starts, ends, strict=True):
            maps = pipe.control_image_processor.preprocess(image, values["height"], values["width"])
            require(maps.shape[1] == 3 and count % len(maps) == 0, "its maps have an unusual shape")
            each = [Control(levels, *settings) for levels in maps.float().permute(0, 2, 3, 1).contiguous()]
            controls.append([control for control in each for _ in range(count // len(each))])
        return controls

    def _denoise(self, denoiser: Denoiser, batch: Batch) -> Tensor:
        pipe, values = self._pipe, self._values
        options = pipe.prepare_extra_step_kwargs(values["generator"], values["eta"])
        sampler = SchedulerSampler(
            pipe.scheduler, self._first_latents(denoiser, batch), values["guidance_scale"], options
        )
        if isinstance(pipe, StableDiffusionXLPipeline) and hasattr(pipe.scheduler, "set_begin_index"):
            pipe.scheduler.set_begin_index(0)  # as that pipeline alone does
        pipe._num_timesteps = len(sampler.timesteps)

        def progress(done: int, total: int) -> None:
            bar.update()
            if pipe.interrupt:
                raise _Interrupted

        with pipe.progress_bar(total=len(sampler.timesteps)) as bar, suppress(_Interrupted):
            denoiser(batch, sampler, progress)
        return sampler.latents.contiguous()

    def _first_latents(self, denoiser: Denoiser, batch: Batch) -> Tensor:
        pipe, noise, generator = self._pipe, self._values["latents"], self._values["generator"]
        (width, height), scale = batch.size, pipe.vae_scale_factor
        count, channels = len(batch.specs), pipe.unet.config.in_channels
        shape, place = (count, channels, height // scale, width // scale), (denoiser.dtype, denoiser.device)
        require(not isinstance(generator, list) or len(generator) == count, "another number of generators")
        if noise is None:  # should the kernels fail, diffusers' loop starts from this same draw
            noise = randn_tensor(shape, generator, denoiser.device, denoiser.dtype)
            self._given.arguments["latents"] = noise
        require((noise.shape, noise.dtype) == (shape, denoiser.dtype), "latents of another shape or type")
        return pipe.prepare_latents(count, channels, height, width, *place, generator, noise)

    def _output(self, latents: Tensor) -> Any:
        pipe, kind, processor = self._pipe, self._values["output_type"], self._pipe.image_processor
        images: Any = latents
        flags = None
        if kind != "latent":
            unscaled = unscale_latents(pipe, latents).to(next(pipe.vae.parameters()).dtype)
            pixels = pipe.vae.decode(unscaled, return_dict=False)[0]
            if self._family is not SDXL:
                pixels, flags = pipe.run_safety_checker(pixels, latents.device, latents.dtype)
            elif pipe.watermark is not None:
                pixels = pipe.watermark.apply_watermark(pixels)
            plain = type(processor) is VaeImageProcessor and processor.config.do_normalize
            if kind == "pil" and plain and flags is None:
                images = to_images(pixels)
            else:
                scaled = None if flags is None else [not flag for flag in flags]
                images = processor.postprocess(pixels, kind, scaled)
        if self._family is SDXL:
            return StableDiffusionXLPipelineOutput(images) if self._values["return_dict"] else (images,)
        return (
            StableDiffusionPipelineOutput(images, flags) if self._values["return_dict"] else (images, flags)
        )


class _Interrupted(Exception):
    """Someone set the pipeline's `_interrupt`, so the latents are decoded as they are."""


def _call_by_name(method: Callable[..., Any], values: Mapping[str, Any]) -> Any:
    """Each pipeline's method takes other arguments, by the names that its call has for them."""
    return method(**{name: values[name] for name in inspect.signature(method).parameters if name in values})
