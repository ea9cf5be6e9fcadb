"""Small operations on uint8 pixels, grey or RGB, and on masks of 255 on 0."""

from collections.abc import Sequence
from functools import reduce

import cv2
import numpy as np


def resize(pixels: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    if size == pixels.shape[1::-1]:
        return pixels
    shrinking = size[0] < pixels.shape[1]
    return cv2.resize(pixels, size, interpolation=cv2.INTER_AREA if shrinking else cv2.INTER_LINEAR)


def resize_keeping_lines(pixels: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Resize dark ink, first widening it to a pixel of the output so that averaging cannot fade it."""
    reach = round(pixels.shape[1] / size[0])
    return resize(cv2.erode(pixels, square(reach)) if reach > 1 else pixels, size)


def sample(pixels: np.ndarray) -> np.ndarray:
    """Evenly spaced pixels, for statistics that need not read them all."""
    return cv2.resize(pixels, (64, 64), interpolation=cv2.INTER_NEAREST)


def quantile(levels: np.ndarray, share: float, mask: np.ndarray | None = None) -> int:
    counts = cv2.calcHist([levels], [0], mask, [256], [0, 256]).ravel().cumsum(dtype=np.float64)
    return int(np.searchsorted(counts, share * counts[-1]))


def channels(pixels: np.ndarray) -> Sequence[np.ndarray]:
    return cv2.split(pixels) if pixels.ndim == 3 else [pixels]


def brightest_channel(pixels: np.ndarray) -> np.ndarray:
    return reduce(cv2.max, channels(pixels))


def darkest_channel(pixels: np.ndarray) -> np.ndarray:
    return reduce(cv2.min, channels(pixels))


def grey(pixels: np.ndarray) -> np.ndarray:
    return cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY) if pixels.ndim == 3 else pixels


def mask(where: np.ndarray) -> np.ndarray:
    return where * np.uint8(255)


def square(side: int) -> np.ndarray:
    return np.ones((side, side), np.uint8)


def disc(diameter: int) -> np.ndarray:
    return cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (diameter, diameter))


def remove_specks(strokes: np.ndarray, smallest: float) -> np.ndarray:
    _, labels, stats, _ = cv2.connectedComponentsWithStats(strokes)
    strokes[(stats[:, cv2.CC_STAT_AREA] < smallest)[labels]] = 0
    return strokes


def parts_touching(areas: np.ndarray, seeds: np.ndarray) -> np.ndarray:
    """The connected parts of a mask that hold any of the seeds."""
    count, labels = cv2.connectedComponents(areas)
    touched = np.zeros(count, bool)
    touched[labels[seeds > 0]] = True
    return mask(touched[labels]) & areas


def convex_hull(areas: np.ndarray) -> np.ndarray:
    """One mask around all the parts of another, which must not be empty."""
    outlines, _ = cv2.findContours(areas, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
    return cv2.fillConvexPoly(np.zeros_like(areas), cv2.convexHull(np.concatenate(outlines)), 255)


def frame(shape: tuple[int, ...]) -> np.ndarray:
    """The mask of an image's outermost pixels."""
    rim = np.full(shape[:2], 255, np.uint8)
    rim[1:-1, 1:-1] = 0
    return rim


def sides_reached(area: np.ndarray) -> int:
    return sum(bool(side.any()) for side in (area[0], area[-1], area[:, 0], area[:, -1]))
