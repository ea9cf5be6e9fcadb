"""What the denoising loops, ours and stock's, need to know about one image."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from PIL import Image

Progress = Callable[[int, int], None]  # steps done, steps in all


@dataclass(frozen=True)
class Shot:
    seed: int
    control: Image.Image  # mode L
    guidance: float
    strength: float
    guess_mode: bool
    control_start: float
    control_end: float

    def generator(self) -> torch.Generator:
        """Noise comes from the CPU, one stream per image, so that a seed means the same in any batch."""
        return torch.Generator().manual_seed(self.seed)

    def strength_at(self, step: int, steps: int) -> float:
        steered = step / steps >= self.control_start and (step + 1) / steps <= self.control_end
        return self.strength if steered else 0.0
