"""The loop of an ordinary call: our graph for each step, with the pipeline's scheduler and callback."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from sdfast.adapter.accelerator import Accelerator, logger
from sdfast.adapter.tracker import Tracker, look_for_edits
from sdfast.backends.layout import channels_first, channels_last
from sdfast.models.pipeline import own_controlnets
from sdfast.readers.modules import has_hooks
from sdfast.readers.support import Unsupported
from sdfast.sampling.loop import Denoiser, Predict
from sdfast.sampling.spec import Batch


class Stepping:
    """Once a callback has changed anything, the other steps call the networks as diffusers does."""

    def __init__(
        self,
        pipe: Any,
        arguments: Mapping[str, Any],
        batch: Batch,
        accelerator: Accelerator,
        trackers: list[Tracker],
    ) -> None:
        self._pipe, self._arguments, self._batch = pipe, arguments, batch
        self._accelerator, self._trackers = accelerator, trackers
        self._setup = self._read_setup()
        self._replaced: dict[str, Any] = {}  # the tensors that a callback has returned, by diffusers' names
        self._predict: Predict | None = None

    def run(self, denoiser: Callable[[], Denoiser], latents: Tensor) -> Tensor:
        pipe, callback = self._pipe, self._arguments["callback_on_step_end"]
        options = pipe.prepare_extra_step_kwargs(self._arguments["generator"], self._arguments["eta"])
        timesteps = pipe.scheduler.timesteps
        on_host = timesteps.cpu()  # on a GPU, each look-up by one would wait for the step
        pipe._num_timesteps = len(timesteps)
        self._predict = self._fast(lambda: denoiser().start(self._batch, tuple(on_host.tolist())))
        with pipe.progress_bar(total=len(timesteps)) as bar:
            for step, timestep in enumerate(on_host):
                if pipe.interrupt:
                    break
                scaled = pipe.scheduler.scale_model_input(latents, timestep)
                prediction = self._prediction(step, timesteps[step], scaled)
                if pipe.do_classifier_free_guidance:
                    negative, positive = prediction.chunk(2)
                    prediction = negative + pipe.guidance_scale * (positive - negative)
                latents = pipe.scheduler.step(prediction, timestep, latents, **options, return_dict=False)[0]
                if callback:
                    latents = self._call_back(callback, step, timesteps[step], latents.contiguous())
                bar.update()
        return latents.contiguous()

    def _prediction(self, step: int, timestep: Tensor, latents: Tensor) -> Tensor:
        x = latents.to(self._batch.text.tokens.dtype)
        predict = self._predict
        if predict and (output := self._fast(lambda: predict(step, channels_last(x)))) is not None:
            return channels_first(output)
        return self._through_forwards(step, timestep, x)

    def _fast(self, work: Callable[[], Any]) -> Any:
        """None if it cannot be done on our loop, which then ends."""
        try:
            return self._accelerator.guarded(work)
        except Unsupported as reason:
            self._leave_our_loop(str(reason))
            return None

    def _call_back(
        self, callback: Callable[..., Any], step: int, timestep: Tensor, latents: Tensor
    ) -> Tensor:
        """Returns the latents to go on with. Any other change ends our loop."""
        shown = dict.fromkeys(self._arguments["callback_on_step_end_tensor_inputs"], latents)
        self._replaced |= callback(self._pipe, step, timestep, shown)
        latents = self._replaced.pop("latents", latents)
        self._accelerator.checked = set()
        if self._predict and (
            self._replaced or self._read_setup() != self._setup or look_for_edits(self._trackers)
        ):
            self._leave_our_loop("its callback changed the pipeline")
        return latents

    def _leave_our_loop(self, reason: str) -> None:
        self._predict, self._accelerator.slower_loop = None, reason
        logger.info("the rest of this call runs as on diffusers' loop: %s", reason)

    def _read_setup(self) -> list[Any]:
        pipe = self._pipe
        modules = [pipe.unet, *filter(None, [getattr(pipe, "controlnet", None)]), *own_controlnets(pipe)]
        calls = [(module, has_hooks(module), vars(module).get("forward")) for module in modules]
        return [calls, pipe.do_classifier_free_guidance, pipe.cross_attention_kwargs]

    def _through_forwards(self, step: int, timestep: Tensor, latents: Tensor) -> Tensor:
        pipe, batch, given, own = self._pipe, self._batch, self._replaced, self._batch.added
        guided, text = pipe.do_classifier_free_guidance, given.get("prompt_embeds", batch.text.tokens)
        added = own and {name: given.get(f"add_{name}", x) for name, x in own.items()}
        both, residuals = torch.cat([latents] * (1 + guided)), {}
        if batch.specs[0].controls:
            guessing = batch.specs[0].guess_mode
            # Guess mode steers only the prompt's half.
            half = slice(len(both) // 2 * (guessing and guided), None)
            controls = list(zip(*(spec.controls.values() for spec in batch.specs), strict=True))
            copies = 1 + (batch.guided and not guessing)
            maps = [
                channels_first(torch.stack([each.map for each in row] * copies)).to(latents)
                for row in controls
            ]
            scales = [float(row[0].strength_at(step, pipe.num_timesteps)) for row in controls]
            several = hasattr(pipe.controlnet, "nets")
            down, middle = pipe.controlnet(
                both[half],
                timestep,
                encoder_hidden_states=text[half],
                controlnet_cond=given.get("image", maps if several else maps[0]),
                conditioning_scale=scales if several else scales[0],
                guess_mode=guessing,
                added_cond_kwargs=added and {name: x[half] for name, x in added.items()},
                return_dict=False,
            )
            *down, middle = (
                torch.cat([torch.zeros_like(x), x]) if half.start else x for x in (*down, middle)
            )
            residuals = {"down_block_additional_residuals": down, "mid_block_additional_residual": middle}
        options = {"cross_attention_kwargs": pipe.cross_attention_kwargs, "added_cond_kwargs": added}
        return pipe.unet(both, timestep, text, **options, **residuals, return_dict=False)[0]
