"""What the denoising loops, ours and stock's, need to know about one image."""

from collections.abc import Callable
from dataclasses import dataclass

from PIL import Image

Progress = Callable[[int, int], None]  # steps done, steps in all


@dataclass(frozen=True)
class ImageSpec:
    seed: int
    control: Image.Image  # mode L
    guidance: float
    strength: float
    guess_mode: bool
    control_start: float
    control_end: float

    def strength_at(self, step: int, steps: int) -> float:
        steered = step / steps >= self.control_start and (step + 1) / steps <= self.control_end
        return self.strength if steered else 0.0
