"""What the denoising loops, ours and stock's, need to know about a batch of images."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch import Tensor

from sdfast.models.family import Text
from sdfast.models.parts.ip_adapter import IpAdapter
from sdfast.sampling.noise import Variation
from sdfast.sampling.schedule import Sampling

Progress = Callable[[int, int], None]  # steps done, steps in all
Timesteps = tuple[float, ...]


@dataclass(frozen=True)
class Control:
    """What one ControlNet reads for one image."""

    map: Any  # at the image's size: a PIL image in mode L or RGB, or a tensor [height, width, 3] from 0 to 1
    strength: float
    start: float  # the shares of the steps between which it steers
    end: float
    mode: int | None = None  # of a Union ControlNet, if not the scribble's

    def strength_at(self, step: int, steps: int) -> float:
        return self.strength if step / steps >= self.start and (step + 1) / steps <= self.end else 0.0


@dataclass(frozen=True)
class ImagePrompt:
    picture: np.ndarray  # uint8 [height, width, 3]
    strength: float


@dataclass(frozen=True)
class Hole:
    """What an inpainting UNet is told to fill."""

    mask: np.ndarray  # a flag for each pixel
    surroundings: np.ndarray  # float32 [height, width, 3] from 0 to 255, and middle grey in the hole

    @classmethod
    def cut(cls, mask: np.ndarray, pixels: np.ndarray | float) -> "Hole":
        return cls(mask, np.where(mask[..., None], np.full(3, 127.5, np.float32), pixels).astype(np.float32))


@dataclass(frozen=True)
class ImageSpec:
    seed: int
    guidance: float
    guess_mode: bool
    controls: dict[int, Control]  # by the ControlNet's place in the pipeline. The scribble's is the first
    image: np.ndarray | None = None  # uint8 [height, width, 3], if the sampling reads one
    held: np.ndarray | None = None  # for each latent, the steps after which the image takes its place
    image_prompt: ImagePrompt | None = None
    hole: Hole | None = None
    variation: Variation | None = None
    guidance_rescale: float = 0.0


@dataclass(frozen=True)
class Batch:
    """Images that are denoised together. They use the same ControlNets, in the same modes."""

    specs: Sequence[ImageSpec]
    size: tuple[int, int]  # width and height, in pixels
    sampling: Sampling
    text: Text
    added: dict[str, Tensor] | None  # the family's added conditioning
    adapter: IpAdapter | None = None  # if the images have image prompts
    switches: Mapping[int, "Batch"] = field(default_factory=dict)  # with the new text, by its first step

    @property
    def guided(self) -> bool:
        return len(self.text.tokens) > len(self.specs)
