"""A pipeline's own scheduler as the loop's sampler.

It takes a few more launches than a table of weights, and in return may be any scheduler, with any generator.
"""

from typing import Any

from torch import Tensor

from sdfast.backends.reference import Backend, channels_first, channels_last


class SchedulerSampler:
    def __init__(self, scheduler: Any, latents: Tensor, guidance: float, options: dict[str, Any]) -> None:
        """The scheduler has its timesteps. `latents` are channels-first, and `options` go to each step."""
        self._scheduler, self._guidance, self._options = scheduler, guidance, options
        self.latents, self._dtype = latents, latents.dtype
        self._timesteps = scheduler.timesteps.cpu()  # on a GPU, each look-up by one would wait for the step
        self.timesteps = tuple(self._timesteps.tolist())

    def start(self) -> Tensor:
        return self._input(0)

    def advance(self, ops: Backend, step: int, prediction: Tensor) -> Tensor:
        prediction = channels_first(prediction)
        if len(prediction) > len(self.latents):
            negative, positive = prediction.chunk(2)
            prediction = negative + self._guidance * (positive - negative)
        self.latents = self._scheduler.step(
            prediction, self._timesteps[step], self.latents, **self._options, return_dict=False
        )[0]
        return self._input(step + 1) if step + 1 < len(self.timesteps) else channels_last(self.latents)

    def _input(self, step: int) -> Tensor:
        scaled = self._scheduler.scale_model_input(self.latents, self._timesteps[step])
        return channels_last(scaled.to(self._dtype))
