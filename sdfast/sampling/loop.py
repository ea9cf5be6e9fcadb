"""The fused denoising loop: what does not change between steps is computed once, and a step is a graph."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache, partial

import numpy as np
import torch
from torch import Tensor

from sdfast.backends.graphs import GraphCache, side_by_side
from sdfast.backends.reference import channels_first
from sdfast.blocks.forwards import embed_time, residual_fade
from sdfast.blocks.layers import Conditioning
from sdfast.blocks.networks import ControlNet, UNet
from sdfast.blocks.packing import require
from sdfast.sampling.noise import Noise
from sdfast.sampling.schedule import Schedule
from sdfast.sampling.spec import ImageSpec, Progress


class Denoiser:
    def __init__(self, unet: UNet, controlnet: ControlNet, graphs: GraphCache) -> None:
        model = unet.model
        extras = (model.class_embedding, model.encoder_hid_proj, model.time_embed_act)
        conditioned = model.config.addition_embed_type or model.config.time_cond_proj_dim
        require(not (any(extras) or conditioned), "the UNet takes more than a timestep and text")
        self.unet, self.controlnet, self.graphs = unet, controlnet, graphs
        self.device, self.dtype = unet.conv_in.weight.device, unet.conv_in.weight.dtype
        self._time_rows = lru_cache(maxsize=8)(self._embed_times)
        self._threads = ThreadPoolExecutor(4)

    @property
    def in_graphs(self) -> bool:
        return self.device.type == "cuda" and self.unet.capturable and self.controlnet.capturable

    def __call__(
        self, specs: Sequence[ImageSpec], text: Tensor, schedule: Schedule, progress: Progress | None
    ) -> Tensor:
        """Latents [specs, channels, height, width]. With guidance, `text` has all negative prompts first."""
        steps, times = len(schedule.timesteps), self._time_rows(schedule)
        width, height = (side // self.controlnet.reduction for side in specs[0].control.size)
        channels = self.unet.conv_in.weight.shape[-1]
        noise = Noise(
            [spec.seed for spec in specs], (channels, height, width), self.dtype, schedule, self._threads
        )
        hint = self._embed_controls(specs)
        texts = [text, *self.graphs.bind(self._project_text, self.in_graphs, text=text)()]
        scales = self._upload(self._control_scales(specs, steps, guided=len(text) > len(specs)))
        terms = torch.zeros(
            schedule.weights.shape[1], len(specs), height, width, channels, device=self.device
        )
        channels_first(terms[0]).copy_(self._upload(noise.take()))
        latents = (terms[0] * schedule.weights[0, 0]).to(self.dtype)
        predict = self.graphs.bind(
            self._predict,
            self.in_graphs,
            latents=latents,
            times=times[:1],
            scales=scales[0],
            hint=hint,
            texts=texts,
        )
        prediction = predict()  # the rest of the host's work hides behind the GPU's
        weights = self._upload(schedule.weights)
        guidance = self._upload(torch.tensor([spec.guidance for spec in specs]))
        pace = _Pace(self.device, steps, progress)
        for step in range(steps):
            if step > 0:
                prediction = predict(latents=latents, times=times[step, None], scales=scales[step])
            if step + 1 < schedule.draws:
                channels_first(terms[step + 1]).copy_(self._upload(noise.take()))
            known = schedule.draws + step + 1
            latents = self.unet.ops.sampler_step(
                prediction, guidance, terms[:known], weights[step + 1, :known]
            )
            pace.queued(step + 1)
        return channels_first(latents)

    def _predict(
        self, latents: Tensor, times: Tensor, scales: Tensor, hint: Tensor, texts: list[Tensor]
    ) -> Tensor:
        unet, controlnet, rows = self.unet, self.controlnet, times.split(self._time_widths, dim=1)
        for_unet = Conditioning(rows[0], rows[1], texts[0], texts[1])
        for_controlnet = Conditioning(rows[2], rows[3], texts[0], texts[2])
        features, control_features = side_by_side(
            self.device,
            lambda: unet.encode(for_unet, latents),
            lambda: controlnet.encode(for_controlnet, latents, hint),
        )
        steer = partial(controlnet.steer, control_features, scales, features)
        # The smallest images leave multiprocessors idle, and the other skip connections can wait for those.
        x, skips = side_by_side(
            self.device,
            lambda: unet.decode_bottom(for_unet, steer(slice(unet.bottom, None))),
            lambda: steer(slice(unet.bottom)),
            alike=False,
        )
        return unet.decode_rest(for_unet, x, skips)

    def _project_text(self, text: Tensor) -> list[Tensor]:
        return [self.unet.project_text(text), self.controlnet.project_text(text)]

    def _embed_times(self, schedule: Schedule) -> Tensor:
        """A row for each step: for each network, the time embedding and its projections."""
        parts = []
        for network in (self.unet, self.controlnet):
            time = embed_time(network.model, schedule.timesteps)
            parts += [time, network.project_time(time)]
        self._time_widths = [part.shape[1] for part in parts]
        return torch.cat(parts, dim=1)

    def _embed_controls(self, specs: Sequence[ImageSpec]) -> Tensor:
        controls = {id(spec.control): spec.control for spec in specs}
        hints = {}
        for key, control in controls.items():
            pixels = self._upload(torch.from_numpy(np.array(control)))
            hints[key] = self.graphs.bind(self._embed_control, self.controlnet.capturable, pixels=pixels)()
        return torch.cat([hints[id(spec.control)] for spec in specs])

    def _embed_control(self, pixels: Tensor) -> Tensor:
        grey = (pixels / 255).to(self.dtype)
        return self.controlnet.embed_hint(grey[None, :, :, None].repeat(1, 1, 1, 3))

    def _control_scales(self, specs: Sequence[ImageSpec], steps: int, guided: bool) -> Tensor:
        """[steps, residuals, batch]. In guess mode the unconditional half gets no residuals."""
        strengths = torch.tensor([[spec.strength_at(step, steps) for spec in specs] for step in range(steps)])
        fades = torch.stack(
            [residual_fade(len(self.controlnet.outputs), spec.guess_mode) for spec in specs], 1
        )
        scales = strengths[:, None] * fades
        if not guided:
            return scales
        return torch.cat([scales * torch.tensor([not spec.guess_mode for spec in specs]), scales], dim=-1)

    def _upload(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.device, non_blocking=self.device.type == "cuda")


class _Pace:
    """Reports steps as the GPU finishes them, while the next one is already queued."""

    def __init__(self, device: torch.device, steps: int, progress: Progress | None) -> None:
        self.device, self.steps, self.progress = device, steps, progress
        self.previous: torch.cuda.Event | None = None

    def queued(self, step: int) -> None:
        if self.progress is None:
            return
        if self.device.type == "cuda":
            previous, self.previous = self.previous, torch.cuda.current_stream(self.device).record_event()
            if previous is not None:
                previous.synchronize()
        self.progress(step, self.steps)
