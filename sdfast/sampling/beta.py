"""The beta schedule: timesteps at even quantiles of Beta(0.6, 0.6), which crowd at both ends."""

from functools import cache
from typing import Any

import numpy as np

_SHAPE = 0.6


def beta_timesteps(steps: int, last: int) -> list[int]:
    """From `last` down."""
    # With x = sin²(angle) the density is finite at both ends, so a plain sum integrates it.
    angles = np.linspace(0, np.pi / 2, 10_001)
    density = np.sin(angles[:-1] + angles[1:]) ** (2 * _SHAPE - 1)
    shares = np.append(0, density.cumsum()) / density.sum()
    quantiles = np.sin(np.interp(1 - np.arange(steps) / steps, shares, angles)) ** 2
    return np.rint((last * quantiles).round(6)).astype(int).tolist()  # the median is a tie, on any machine


@cache
def on_beta_timesteps(kind: Any) -> Any:
    """Diffusers' own option spaces the sigmas instead, which leaves few steps at low noise."""

    def set_timesteps(self: Any, num_inference_steps: int, device: Any = None) -> None:
        timesteps = beta_timesteps(num_inference_steps, self.config.num_train_timesteps - 1)
        kind.set_timesteps(self, timesteps=timesteps, device=device)

    return type(kind.__name__, (kind,), {"set_timesteps": set_timesteps})
