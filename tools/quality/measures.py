"""How alike two pictures are, and weights that are as hard to round as trained ones."""

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn

OUTLIERS = 0.01  # the share of channels
OUTLIER_GAIN = 10
OUTLIER_BIAS = 50


def ssim(a: Image.Image, b: Image.Image) -> float:
    """Wang and others' index, with its Gaussian window of 11 pixels, as the mean of the three colours."""
    x, y = (torch.from_numpy(np.array(image, float)).permute(2, 0, 1)[:, None] for image in (a, b))
    window = torch.exp(-(torch.arange(-5, 6, dtype=x.dtype) ** 2) / (2 * 1.5**2))
    window /= window.sum()

    def mean(z: Tensor) -> Tensor:
        return F.conv2d(F.conv2d(z, window.view(1, 1, -1, 1)), window.view(1, 1, 1, -1))

    (mean_x, mean_y), (dark, flat) = (mean(x), mean(y)), ((0.01 * 255) ** 2, (0.03 * 255) ** 2)
    product, squares = mean_x * mean_y, mean_x**2 + mean_y**2
    structure = (2 * (mean(x * y) - product) + flat) / (mean(x * x + y * y) - squares + flat)
    return ((2 * product + dark) / (squares + dark) * structure).mean().item()


@torch.no_grad()
def plant_outliers(network: nn.Module) -> None:
    """Trained networks have a few channels that dwarf the others: in norms, in weights and between blocks."""
    generator = torch.Generator().manual_seed(0)

    def some(count: int) -> Tensor:
        return torch.randperm(count, generator=generator)[: max(round(OUTLIERS * count), 1)]

    for name, layer in network.named_modules():
        if name.endswith(("norm1", "norm2", "norm3", "conv1", "to_v", "ff.net.0.proj")):
            layer.weight[some(len(layer.weight))] *= OUTLIER_GAIN
        elif name.endswith("proj_in"):
            layer.bias[some(len(layer.bias))] += OUTLIER_BIAS
