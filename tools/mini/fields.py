"""Batches of scalar images, [count, SIZE, SIZE], from which outlines and pictures are made."""

import torch
from torch import Tensor

SIZE = 256


class Fields:
    """Random values and fields for `count` pictures. Lengths are in pixels."""

    def __init__(self, count: int, device: torch.device) -> None:
        self.count, self.device = count, device
        self._axis = torch.arange(SIZE, device=device) + 0.5
        self.x, self.y = self._axis.view(1, 1, SIZE), self._axis.view(1, SIZE, 1)

    def uniform(self, low: float = 0.0, high: float = 1.0) -> Tensor:
        """One value per picture, [count, 1, 1]."""
        return torch.empty(self.count, 1, 1, device=self.device).uniform_(low, high)

    def chance(self, probability: float) -> Tensor:
        return self.uniform() < probability

    def noise(self, across: float, down: float | None = None) -> Tensor:
        """Smooth noise of unit variance, whose features have about these sizes."""
        rows, columns = self._bumps(down or across), self._bumps(across)
        return rows @ torch.randn(self.count, rows.shape[1], columns.shape[1], device=self.device) @ columns.T

    def blur(self, field: Tensor, sigma: float, shift: tuple[float, float] = (0, 0)) -> Tensor:
        """A Gaussian blur, moved right and down by `shift`. As two products, any width costs the same."""
        columns, rows = (
            (-0.5 * ((self._axis[:, None] - offset - self._axis) / sigma) ** 2).clamp(min=-30).softmax(dim=1)
            for offset in shift
        )
        return rows @ field @ columns.T

    def _bumps(self, spacing: float) -> Tensor:
        centres = torch.arange(-spacing, SIZE + 2 * spacing, spacing, device=self.device)
        bumps = (-(((self._axis[:, None] - centres) / spacing) ** 2)).clamp(min=-30).exp()
        return bumps / bumps.norm(dim=1, keepdim=True)


def slope(field: Tensor) -> tuple[Tensor, Tensor]:
    """The change per pixel, rightwards and downwards."""
    across, down = torch.gradient(field, dim=(2, 1))
    return across, down


def cover(distance: Tensor, softness: float = 1.5) -> Tensor:
    """How much of each pixel lies where a signed distance is negative."""
    return (0.5 - distance / softness).clamp(0, 1)
