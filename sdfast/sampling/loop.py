"""The fused denoising loop: what does not change between steps is computed once, and a step is a graph."""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Protocol

import torch
from torch import Tensor

from sdfast.backends.graphs import GraphCache, Recordable
from sdfast.backends.operands import Activation
from sdfast.backends.reference import Backend, channels_first
from sdfast.blocks.packing import require
from sdfast.blocks.unet import UNet
from sdfast.sampling.conditioners import Conditioner, TimeAndText
from sdfast.sampling.image_prompt import ImagePrompt
from sdfast.sampling.spec import Batch, Progress, Timesteps


class Sampler(Protocol):
    """What leads from one step's prediction to the next step's latents, both channels-last."""

    timesteps: Timesteps

    def start(self) -> Tensor: ...

    def advance(self, ops: Backend, step: int, prediction: Tensor) -> Tensor: ...


class Denoiser(Recordable):
    def __init__(self, unet: UNet, conditioners: Sequence[Conditioner], graphs: GraphCache) -> None:
        require(not unet.model.config.time_cond_proj_dim, "the UNet takes its guidance as an embedding")
        self.unet, self.conditioners, self.ops, self._graphs = unet, tuple(conditioners), unet.ops, graphs
        self.device, self.dtype, self.fast = unet.device, unet.conv_in.weight.dtype, unet.fast
        self._time_and_text = TimeAndText(unet)
        self._image_prompt = lru_cache(maxsize=1)(partial(ImagePrompt, unet))

    @property
    def capturable(self) -> bool:
        return self.unet.capturable and all(conditioner.capturable for conditioner in self.conditioners)

    @property
    def fallbacks(self) -> list[str]:
        """Why some layers run on stock code."""
        return [*self.unet.fallbacks, *(reason for each in self.conditioners for reason in each.fallbacks)]

    def __call__(
        self,
        batch: Batch,
        sampler: Sampler,
        progress: Progress | None,
        verify: Callable[[], None] = lambda: None,
    ) -> Tensor:
        """Latents [images, channels, height, width]."""
        timesteps, steps = sampler.timesteps, len(sampler.timesteps)
        reference = [self._image_prompt(batch.adapter).prepare(self._graphs, batch)] if batch.adapter else []
        inputs = [self._time_and_text.prepare(self._graphs, batch, timesteps)]
        inputs[0].fixed.extend(reference)
        inputs += [conditioner.prepare(self._graphs, batch, timesteps) for conditioner in self.conditioners]

        def rows(step: int) -> list[list[Tensor]]:
            return [[table[step] for table in each.by_step] for each in inputs]

        latents, pace = sampler.start(), _Pace(self.device, steps, progress)
        predict = self._graphs.bind(
            self.predict, latents=latents, fixed=[each.fixed for each in inputs], rows=rows(0)
        )
        for step in range(steps):
            prediction = predict(latents=latents, rows=rows(step)) if step else predict()
            latents = sampler.advance(self.ops, step, prediction)
            if step == 4:
                verify()  # it takes milliseconds, so the GPU gets some steps to go on with first
            pace.queued(step + 1)
        return channels_first(latents)

    def predict(
        self, ops: Backend, latents: Tensor, fixed: list[list[Tensor]], rows: list[list[Tensor]]
    ) -> Tensor:
        """One step. The first of `fixed` and of `rows` are the UNet's, and the rest its conditioners'."""
        unet, side_by_side = self.unet, self._graphs.streams.side_by_side
        conditioning = self._time_and_text.conditioning(fixed[0], rows[0])
        in_use = [each for each in zip(self.conditioners, fixed[1:], rows[1:], strict=True) if each[1]]
        shared = ops.paired() if in_use else ops
        features, steers = side_by_side(
            lambda: unet.encode(shared, conditioning, latents),
            lambda: [conditioner.apply(shared, latents, *inputs) for conditioner, *inputs in in_use],
        )

        def steered(part: slice) -> list[Activation]:
            targets = features[part]
            for steer in steers:
                targets = steer(ops, targets, part)
            return targets

        # The smallest images leave multiprocessors idle, and the other skip connections can wait for those.
        x, skips = side_by_side(
            lambda: unet.decode_bottom(ops, conditioning, steered(slice(unet.bottom, None))),
            lambda: steered(slice(unet.bottom)),
        )
        return unet.decode_rest(ops, conditioning, x, skips)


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
