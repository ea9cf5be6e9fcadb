"""The noise that the stock pipeline would draw, drawn ahead while the host queues other work."""

from collections.abc import Sequence
from concurrent.futures import Executor, Future

import torch
from torch import Tensor

from sdfast.sampling.schedule import Schedule


def seeded_generator(seed: int) -> torch.Generator:
    """Noise comes from the CPU, one stream per image, so that a seed means the same in any batch."""
    return torch.Generator().manual_seed(seed)


class Noise:
    """In half precision a draw can take a millisecond, for which PyTorch releases the interpreter."""

    def __init__(
        self,
        seeds: Sequence[int],
        shape: Sequence[int],
        dtype: torch.dtype,
        schedule: Schedule,
        threads: Executor,
    ) -> None:
        self._generators = list(map(seeded_generator, seeds))
        self._shape, self._dtype, self._draws_left, self._threads = shape, dtype, schedule.draws, threads
        self._next = self._start()

    def take(self) -> Tensor:
        """The next draw, [seeds, *shape], on the CPU."""
        noise = torch.stack([draw.result() for draw in self._next])
        self._draws_left -= 1
        self._next = self._start() if self._draws_left else []
        return noise

    def _start(self) -> list[Future[Tensor]]:
        return [self._threads.submit(self._draw, generator) for generator in self._generators]

    def _draw(self, generator: torch.Generator) -> Tensor:
        return torch.randn(self._shape, generator=generator, dtype=self._dtype)
