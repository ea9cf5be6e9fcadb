"""Growing a picture: its margins are a hole to fill, and its rim is redone a little, to leave no seam."""

import cv2
import numpy as np

from sdfast.errors import SdfastError
from sdfast.inputs.margins import Margins
from sdfast.inputs.pictures.images import MAX_PIXELS

_RIM = 1 / 8  # of the picture's short side


def extend(pixels: np.ndarray, mask: np.ndarray | None, margins: Margins) -> tuple[np.ndarray, np.ndarray]:
    """From RGBA pixels and any mask of the user's, both on the larger canvas."""
    height, width = pixels.shape[:2]
    size = margins.around((width, height))
    if size[0] * size[1] > MAX_PIXELS:
        raise SdfastError(f"the extended image would have more than {MAX_PIXELS // 10**6} million pixels")
    rim = max(_RIM * min(width, height), 1)

    def fade(before: int, length: int, after: int) -> np.ndarray:
        places = np.arange(-before, length + after) + 0.5
        depth = np.minimum(places if before else rim, length - places if after else rim)
        return np.broadcast_to(255 * (1 - depth / rim).clip(0, 1), places.shape).astype(np.uint8)

    rows, columns = fade(margins.top, height, margins.bottom), fade(margins.left, width, margins.right)
    levels = np.maximum(rows[:, None], columns)
    return pad(pixels, margins), levels if mask is None else cv2.max(levels, pad(mask, margins))


def pad(pixels: np.ndarray, margins: Margins) -> np.ndarray:
    """With margins of zeros."""
    left, top, right, bottom = margins
    return (
        cv2.copyMakeBorder(pixels, top, bottom, left, right, cv2.BORDER_CONSTANT, value=0)
        if any(margins)
        else pixels
    )
