"""The stages of a picture, which stock code and our networks each have a way to run."""

from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor

from sdfast.inputs.prompts.tokens import Prompts
from sdfast.models.family import Text, family_of
from sdfast.sampling.spec import Batch, Progress


class Stages(Protocol):
    pipe: Any  # for its configs
    device: torch.device
    mixes_requests: bool  # whether one batch may hold images that differ in more than their seeds

    def encode_text(self, encoder: str, ids: Tensor, layer: int, normalised: bool) -> list[Tensor]:
        """As `encoders.encode_text`, by the encoder's name in a pipeline and from ids on the host."""

    def denoise(self, batch: Batch, progress: Progress | None) -> Tensor:
        """Latents [images, channels, height, width]."""

    def encode(self, pixels: Tensor) -> Tensor:
        """The means and then the logarithms of the variances; from TAESD, the latents."""

    def decode(self, latents: Tensor) -> Tensor:
        """Unscaled latents to pixels from -1 to 1, both channels-first."""

    def encode_prompts(self, prompts: Prompts, clip_skip: int | None) -> Text:
        family = family_of(self.pipe)
        encoders = [partial(self.encode_text, name) for name in family.text_encoders]
        return family.encode_prompts(encoders, prompts, clip_skip)
