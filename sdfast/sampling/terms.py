"""A sampler's state: the noises, the image and the predictions of which every latent is a weighted sum."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from sdfast.backends.layout import channels_first
from sdfast.backends.protocol import Backend
from sdfast.backends.transfers import upload
from sdfast.sampling.noise import Noise
from sdfast.sampling.schedule import Schedule
from sdfast.sampling.spec import Batch

_NOISE_THREADS = ThreadPoolExecutor(4)


class Encoded(NamedTuple):
    """A batch's images as scaled latents [images, channels, height, width], before they are sampled."""

    mean: Tensor
    deviation: Tensor | None  # TAESD has none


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

    def start(self) -> Tensor:
        """The first step's latents."""
        (channels, height, width), weights = self._shape, self._schedule.weights
        count, images = weights.shape[1], len(self._batch.specs)
        self._terms = terms = torch.zeros(count, images, height, width, channels, device=self._device)
        if self._image is None:
            channels_first(terms[0]).copy_(self._draw())
            return (terms[0] * weights[0, 0]).to(self._dtype)
        (mean, deviation), place = self._image, self._schedule.draws
        channels_first(terms[place]).copy_(
            mean if deviation is None else mean.addcmul(deviation, self._draw())
        )
        channels_first(terms[0]).copy_(self._draw())
        return (terms[0] * weights[0, 0]).add_(terms[place], alpha=float(weights[0, place])).to(self._dtype)

    def advance(self, ops: Backend, step: int, prediction: Tensor) -> Tensor:
        """The latents that follow from a step's prediction."""
        if step == 0:
            self._upload()  # not before, so that it hides behind the GPU's work
        if step + 1 < self._schedule.draws:
            channels_first(self._terms[step + 1]).copy_(self._draw())
        known = len(self._terms) - len(self._schedule.timesteps) + step + 1
        operands, weights = (prediction, self._guidance, self._terms[:known]), self._weights
        if self._areas is None:
            return ops.sampler_step(*operands, weights[step + 1, :known])
        latents = ops.sampler_step(*operands, weights[step + 1, :2, :known], self._areas[0])
        for row, area in enumerate(self._areas[1:], 2):  # the kernel blends only two sums
            held = ops.sampler_step(*operands, weights[step + 1, row, :known])
            latents = held.where(area[..., None] > 0, latents)
        return latents

    def _upload(self) -> None:
        specs, weights, held = self._batch.specs, self._schedule.weights, self._schedule.held
        self._guidance = upload(torch.tensor([spec.guidance for spec in specs]), self._device)
        self._areas: Tensor | None = None
        if held:
            weights = torch.stack([held[0], weights, *held[1:]], dim=1)
            areas = np.stack([spec.held for spec in specs], axis=1, dtype=np.float32)
            self._areas = upload(torch.from_numpy(areas), self._device)
        self._weights = upload(weights, self._device)
        for _ in self._unused:
            self._noise.take()

    def _draw(self) -> Tensor:
        return upload(self._noise.take(), self._device)
