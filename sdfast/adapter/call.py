"""An ordinary `pipe(...)` on the engine's loop. The pipeline still checks and reads the arguments."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import diffusers
import torch
from diffusers.callbacks import MultiPipelineCallbacks, PipelineCallback
from diffusers.image_processor import VaeImageProcessor
from diffusers.pipelines.stable_diffusion import StableDiffusionPipelineOutput
from diffusers.pipelines.stable_diffusion.pipeline_stable_diffusion import retrieve_timesteps
from diffusers.pipelines.stable_diffusion_xl.pipeline_output import StableDiffusionXLPipelineOutput
from torch import Tensor

from sdfast.adapter.accelerator import Accelerator
from sdfast.adapter.forwards import FusedForward, step_bytes
from sdfast.adapter.stepping import Stepping
from sdfast.adapter.tracker import Tracker, look_for_edits, tracker_of
from sdfast.inputs.prompts.tokens import Prompts, Tokens
from sdfast.models.family import FAMILIES, Text, family_of
from sdfast.models.pipeline import own_controlnets
from sdfast.models.upcast import needs_upcast
from sdfast.readers.modules import has_hooks, is_hooked
from sdfast.readers.support import require
from sdfast.sampling.decode import to_images, unscale_latents
from sdfast.sampling.loop import Denoiser
from sdfast.sampling.packed import PackedStages
from sdfast.sampling.schedule import Sampling
from sdfast.sampling.spec import Batch, Control, ImageSpec

_PIPELINES = {
    f"{family.pipeline}{kind}Pipeline" for family in FAMILIES.values() for kind in ("", "ControlNet")
}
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
    *("callback_on_step_end", "callback_on_step_end_tensor_inputs"),
}

# We skip these methods or call them otherwise than the pipeline does, so they must be its own.
_BYPASSED = {"check_inputs", "encode_prompt", "prepare_image", "prepare_latents", "_get_add_time_ids"}


class OrdinaryCall:
    """Raises Unsupported if the call is not ordinary, before it draws any noise."""

    def __init__(self, pipe: Any, given: inspect.BoundArguments, accelerator: Accelerator) -> None:
        require(type(pipe).__name__ in _PIPELINES, "only text-to-image pipelines have another")
        defaults = {name: each.default for name, each in given.signature.parameters.items()}
        unusual = [
            name
            for name, value in given.arguments.items()
            if name not in _ORDINARY and (type(value) is not type(defaults[name]) or value != defaults[name])
        ]
        require(not unusual, f"it passes {', '.join(unusual)}")
        self._pipe, self._accelerator = pipe, accelerator
        self._values = defaults | given.arguments
        self._family, self._controlnets = family_of(pipe), own_controlnets(pipe)
        self._guided = self._values["guidance_scale"] > 1

    @torch.no_grad()
    def run(self) -> Any:
        self._check_pipeline()
        self._check_arguments()
        pipe, accelerator, values = self._pipe, self._accelerator, self._values
        trackers, device = (
            list(map(self._tracker, (pipe.unet, *self._controlnets))),
            next(pipe.unet.parameters()).device,
        )
        others = (pipe.vae.decoder, *(getattr(pipe, name) for name in self._family.text_encoders))
        look_for_edits([*trackers, *filter(None, map(tracker_of, filter(None, others)))])
        steps = {name: values[name] for name in ("num_inference_steps", "timesteps", "sigmas")}
        retrieve_timesteps(pipe.scheduler, device=device, **steps)  # it waits for the GPU
        require(len(pipe.scheduler.timesteps), "it has no steps")
        with accelerator.graphs(device).streams.working():
            batch = self._batch(accelerator.guarded(lambda: self._encode_prompts(device)))
            denoisers = [accelerator.guarded(lambda: self._denoiser(trackers, batch))]
            latents = self._first_latents(batch, device)
            if isinstance(pipe, diffusers.StableDiffusionXLPipeline) and hasattr(
                pipe.scheduler, "set_begin_index"
            ):
                pipe.scheduler.set_begin_index(0)  # as that pipeline alone does
            # It is handed over, so that its memory is free if a callback makes it out of date.
            return self._output(
                Stepping(pipe, values, batch, accelerator, trackers).run(denoisers.pop, latents)
            )

    def _tracker(self, module: Any) -> Tracker:
        tracker, name = tracker_of(module), type(module).__name__
        require(tracker and tracker.accelerator is self._accelerator, f"{name} was not accelerated with it")
        require(
            isinstance(vars(module).get("forward"), FusedForward) and not has_hooks(module),
            f"{name} is hooked",
        )
        assert tracker is not None
        tracker.stock_reason = None
        return tracker

    def _denoiser(self, trackers: list[Tracker], batch: Batch) -> Denoiser:
        latents = len(batch.text.tokens) * batch.size[0] * batch.size[1] // self._pipe.vae_scale_factor**2
        unet, *others = networks = [
            tracker.network(working=step_bytes(tracker, latents)) for tracker in trackers
        ]
        require(not any(network.hosts_blocks for network in networks), "some layers stay on stock code")
        return self._accelerator.denoisers(unet.device).of(unet, dict(enumerate(others)))

    def _check_pipeline(self) -> None:
        pipe = self._pipe
        require(not any(map(torch.is_autocast_enabled, ("cuda", "cpu"))), "autocast is on")
        require(pipe.unet.encoder_hid_proj is None, "the UNet has an IP-Adapter")
        require(not pipe.unet.config.time_cond_proj_dim, "the UNet embeds its guidance")
        require(type(pipe.vae) in (diffusers.AutoencoderKL, diffusers.AutoencoderTiny), "an unknown VAE")
        require(not (needs_upcast(pipe) and pipe.vae.config.force_upcast), "the VAE has to be upcast")
        require(not (self._controlnets and has_hooks(pipe.controlnet)), "the ControlNet is hooked")
        require(hasattr(pipe.scheduler, "scale_model_input"), "an unknown kind of scheduler")
        replaced = vars(pipe).keys() & _BYPASSED
        require(not replaced, f"{', '.join(replaced)} has been replaced")

    def _check_arguments(self) -> None:
        """Fills them in as the pipeline does, and raises its own errors."""
        pipe, values = self._pipe, self._values
        if isinstance(callback := values["callback_on_step_end"], PipelineCallback | MultiPipelineCallbacks):
            values["callback_on_step_end_tensor_inputs"] = callback.tensor_inputs
        values["callback_on_step_end_tensor_inputs"] = read = (
            values["callback_on_step_end_tensor_inputs"] or []
        )
        require(not callback or set(read) <= {"latents"}, "its callback reads more than the latents")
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

    def _encode_prompts(self, device: torch.device) -> Text:
        pipe, count = self._pipe, self._values["num_images_per_prompt"]
        if (prompts := self._plain_prompts()) is None:
            known = {"device": device, "do_classifier_free_guidance": self._guided}
            parts = _call_by_name(self._pipe.encode_prompt, self._values | known)
            pairs = zip(parts[::2], parts[1::2], strict=True)
            return Text(*(torch.cat([negative] * self._guided + [positive]) for positive, negative in pairs))
        encoders = {name: getattr(pipe, name)._apply.text_encoder() for name in self._family.text_encoders}
        stages = PackedStages(pipe, device, self._accelerator.graphs(device), encoders, None)
        texts = [stages.encode_prompts(each, None) for each in prompts]
        return Text.join([text for text in texts for _ in range(count)])

    def _plain_prompts(self) -> list[Prompts] | None:
        """Each prompt with its negative one, if the text encoders' graphs can do all that is asked."""
        pipe, prompt, negative = self._pipe, self._values["prompt"], self._values["negative_prompt"]
        encoders = [getattr(pipe, name) for name in self._family.text_encoders]
        if (
            any(self._values.get(name) is not None for name in _TEXT_OPTIONS)
            or not (negative is None or type(negative) is type(prompt))
            or not all(each and tracker_of(each) and not is_hooked(each) for each in encoders)
            or any(getattr(each.config, "use_attention_mask", False) for each in encoders)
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

    def _first_latents(self, batch: Batch, device: torch.device) -> Tensor:
        pipe, noise, generator = self._pipe, self._values["latents"], self._values["generator"]
        (width, height), scale, dtype = batch.size, pipe.vae_scale_factor, batch.text.tokens.dtype
        count, channels = len(batch.specs), pipe.unet.config.in_channels
        shape = count, channels, height // scale, width // scale
        require(
            noise is None or (noise.shape, noise.dtype) == (shape, dtype), "latents of another shape or type"
        )
        return pipe.prepare_latents(count, channels, height, width, dtype, device, generator, noise)

    def _output(self, latents: Tensor) -> Any:
        pipe, kind, processor = self._pipe, self._values["output_type"], self._pipe.image_processor
        images: Any = latents
        flags, checks_safety = None, hasattr(pipe, "run_safety_checker")
        if kind != "latent":
            unscaled = unscale_latents(pipe, latents).to(next(pipe.vae.parameters()).dtype)
            pixels = pipe.vae.decode(unscaled, return_dict=False)[0]
            if checks_safety:
                pixels, flags = pipe.run_safety_checker(pixels, latents.device, latents.dtype)
            elif pipe.watermark is not None:
                pixels = pipe.watermark.apply_watermark(pixels)
            plain = type(processor) is VaeImageProcessor and processor.config.do_normalize
            if kind == "pil" and plain and flags is None:
                images = to_images(pixels)
            else:
                scaled = None if flags is None else [not flag for flag in flags]
                images = processor.postprocess(pixels, kind, scaled)
        if not checks_safety:
            return StableDiffusionXLPipelineOutput(images) if self._values["return_dict"] else (images,)
        return (
            StableDiffusionPipelineOutput(images, flags) if self._values["return_dict"] else (images, flags)
        )


def _call_by_name(method: Callable[..., Any], values: Mapping[str, Any]) -> Any:
    """Each pipeline's method takes other arguments, by the names that its call has for them."""
    return method(**{name: values[name] for name in inspect.signature(method).parameters if name in values})
