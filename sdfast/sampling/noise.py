"""The noise that the stock pipeline would draw, drawn ahead while the host queues other work."""

from collections.abc import Sequence
from concurrent.futures import Executor, Future
from typing import NamedTuple

import torch
from torch import Tensor


def seeded_generator(seed: int) -> torch.Generator:
    """Noise comes from the CPU, one stream per image, so that a seed means the same in any batch.

    This generator reads only a seed's low 32 bits.
    """
    return torch.Generator().manual_seed(seed)


class Variation(NamedTuple):
    seed: int
    strength: float


def vary(noise: Tensor, other: Tensor, strength: float) -> Tensor:
    """Spherical interpolation of [..., height, width]. AUTOMATIC1111's turns each column by itself."""
    start, end = noise.float(), other.float()
    angle = torch.cosine_similarity(start, end, dim=-2).unsqueeze(-2).clamp(-1, 1).acos()
    turned = (((1 - strength) * angle).sin() * start + (strength * angle).sin() * end) / angle.sin()
    # Columns that are in line have no plane to turn in.
    return turned.where(angle.sin() > 1e-2, start.lerp(end, strength)).to(noise.dtype)


class Noise:
    """In half precision a draw can take a millisecond, for which PyTorch releases the interpreter."""

    def __init__(
        self, seeds: Sequence[int], shape: Sequence[int], draws: Sequence[torch.dtype], threads: Executor
    ) -> None:
        """`draws` has the precision of each in turn, since each precision gives other values."""
        self._generators = list(map(seeded_generator, seeds))
        self._shape, self._draws, self._threads = shape, iter(draws), threads
        self._next = self._start()

    def take(self) -> Tensor:
        """The next draw, [seeds, *shape], on the CPU."""
        noise = torch.stack([draw.result() for draw in self._next])
        self._next = self._start()
        return noise

    def _start(self) -> list[Future[Tensor]]:
        if (dtype := next(self._draws, None)) is None:
            return []
        return [self._threads.submit(self._draw, generator, dtype) for generator in self._generators]

    def _draw(self, generator: torch.Generator, dtype: torch.dtype) -> Tensor:
        return torch.randn(self._shape, generator=generator, dtype=dtype)
