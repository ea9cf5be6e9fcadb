"""Sums that a GEMM leaves beside its output, so that the GroupNorm after it reads the image only once.

They are float32 [images, bands of 64 pixels, channel pairs, 2]: the sum, and the sum of squares.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

BAND = 64
# Smaller images are measured from registers anyway, and in larger ones a block would add up too many bands.
PIXELS = range(1024, 16384 + 1)


def pay_for(shape: Sequence[int], phases: int) -> bool:
    pixels = math.prod(shape[1:-1])
    return pixels in PIXELS and pixels % (BAND * phases) == 0 and shape[-1] % 8 == 0


def attach(image: Tensor) -> Tensor:
    """Room for an image's moments. They stay with this very tensor: no view or copy inherits them."""
    shape = len(image), image.shape[1:-1].numel() // BAND, image.shape[-1] // 2, 2
    return vars(image).setdefault("moments", image.new_empty(shape, dtype=torch.float32))


def of(image: Tensor) -> Tensor | None:
    return vars(image).get("moments")
