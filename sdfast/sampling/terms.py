"""A sampler's state: the noises, the image and the predictions of which every latent is a weighted sum."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from torch import Tensor

from sdfast.backends.layout import channels_first
from sdfast.backends.protocol import Backend
from sdfast.backends.transfers import upload
from sdfast.sampling.encode import Encoded
from sdfast.sampling.guidance import guide_and_rescale
from sdfast.sampling.noise import Noise, vary
from sdfast.sampling.schedule import Schedule
from sdfast.sampling.spec import Batch

_NOISE_THREADS = ThreadPoolExecutor(4)


class Terms:
    def __init__(
        self,
        batch: Batch,
        schedule: Schedule,
        shape: Sequence[int],
        device: torch.device,
        dtype: torch.dtype,
        image: Encoded | None,
    ) -> None:
        """Begins to draw noise of this shape, channels first."""
        self._batch, self._schedule, self._shape, self._image = batch, schedule, shape, image
        self.timesteps = tuple(schedule.timesteps.tolist())
        self._device, self._dtype = device, dtype
        # Diffusers samples the image before it draws the first noise, and the masked image after it.
        sample = [image.mean.dtype] if image and image.deviation is not None else []
        later = [schedule.step_noise_dtype or dtype] * (schedule.draws - 1)
        self._unused = sample if schedule.held and later else []
        seeds, draws = [spec.seed for spec in batch.specs], [*sample, dtype, *self._unused, *later]
        self._noise = Noise(seeds, shape, draws, _NOISE_THREADS)
        self._variations = {index: spec.variation for index, spec in enumerate(batch.specs) if spec.variation}
        self._other_noise = Noise(
            [each.seed for each in self._variations.values()], shape, [*sample, dtype], _NOISE_THREADS
        )

    def start(self) -> Tensor:
        """The first step's latents."""
        (channels, height, width), weights = self._shape, self._schedule.weights
        count, images = weights.shape[1], len(self._batch.specs)
        self._terms = terms = torch.zeros(count, images, height, width, channels, device=self._device)
        if self._image is None:
            channels_first(terms[0]).copy_(self._draw_varied())
            return (terms[0] * weights[0, 0]).to(self._dtype)
        (mean, deviation), place = self._image, self._schedule.draws
        channels_first(terms[place]).copy_(
            mean if deviation is None else mean.addcmul(deviation, self._draw_varied())
        )
        channels_first(terms[0]).copy_(self._draw_varied())
        return (terms[0] * weights[0, 0]).add_(terms[place], alpha=float(weights[0, place])).to(self._dtype)

    def advance(self, ops: Backend, step: int, prediction: Tensor) -> Tensor:
        """The latents that follow from a step's prediction."""
        if step == 0:
            self._upload()  # not before, so that it hides behind the GPU's work
        if step + 1 < self._schedule.draws:
            channels_first(self._terms[step + 1]).copy_(self._draw())
        known = len(self._terms) - len(self._schedule.timesteps) + step + 1
        if self._rescale is not None:
            prediction = guide_and_rescale(prediction, self._guidance.view(-1, 1, 1, 1), self._rescale)
        terms, weights = self._terms[:known], self._weights[step + 1, ..., :known]
        if self._rows is None:
            return ops.sampler_step(prediction, self._guidance, terms, weights, self._free)
        # The kernel blends only two sums, so here it just stores the prediction.
        ops.sampler_step(prediction, self._guidance, terms, weights[0])
        return (weights.T[:, self._rows, None] * terms).sum(0).to(self._dtype)

    def _upload(self) -> None:
        specs, weights, holds = self._batch.specs, self._schedule.weights, self._batch.sampling.holds
        self._guidance = upload(torch.tensor([spec.guidance for spec in specs]), self._device)
        self._rescale: Tensor | None = None
        self._free: Tensor | None = None  # with one hold, 1 for the latents that are not held
        self._rows: Tensor | None = None  # with more, each latent's row of weights
        if any(rescales := [spec.guidance_rescale for spec in specs]):
            self._rescale = upload(torch.tensor(rescales).view(-1, 1, 1, 1), self._device)
        if holds:
            weights = torch.stack([weights, *self._schedule.held], dim=1)
            rows = torch.from_numpy(np.searchsorted([0, *holds], np.array([spec.held for spec in specs])))
            if len(holds) == 1:
                self._free = upload((rows == 0).float(), self._device)
            else:
                self._rows = upload(rows, self._device)
        self._weights = upload(weights, self._device)
        for _ in self._unused:
            self._noise.take()

    def _draw(self) -> Tensor:
        return upload(self._noise.take(), self._device)

    def _draw_varied(self) -> Tensor:
        """Only what is drawn before the first step varies."""
        noise = self._noise.take()
        if self._variations:
            for (index, variation), other in zip(
                self._variations.items(), self._other_noise.take(), strict=True
            ):
                noise[index] = vary(noise[index], other, variation.strength)
        return upload(noise, self._device)
