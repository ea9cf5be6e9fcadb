"""Judges one picture: where its object is, and which colours it shows."""

from dataclasses import dataclass

import cv2
import numpy as np

from tools.mini.subjects import COLOURS

_PALETTE = {name: np.array(levels, np.float32) for name, levels in COLOURS.items()}


@dataclass(frozen=True)
class Marks:
    overlap: float  # intersection over union of the object and the outline's inside
    colours: tuple[str, str]  # the nearest names for what lies inside and outside


def mark(picture: np.ndarray, inside: np.ndarray) -> Marks:
    """`picture` is RGB bytes, and `inside` a boolean mask of the same height and width."""
    pixels = picture.astype(np.float32)
    colour, backdrop = np.median(pixels[inside], axis=0), np.median(pixels[~inside], axis=0)
    # A pixel goes to whichever explains it better: the object in shade or shine, or the backdrop in shadow.
    shine = colour + (255 - colour) * (0.2 + 0.45 * colour.max() / 255)
    to_object = np.minimum(_distance(pixels, 0.5 * colour, colour), _distance(pixels, colour, shine))
    to_backdrop = _distance(pixels, 0.65 * backdrop, 1.05 * backdrop)
    found = cv2.medianBlur((to_object < to_backdrop).astype(np.uint8), 7).astype(bool)
    overlap = float((found & inside).sum() / (found | inside).sum())
    return Marks(overlap, (colour_name(colour), colour_name(backdrop)))


def colour_name(colour: np.ndarray) -> str:
    """The known colour that comes nearest, in full light or in some shade."""
    return min(_PALETTE, key=lambda name: float(_distance(colour, 0.78 * _PALETTE[name], _PALETTE[name])))


def _distance(pixels: np.ndarray, start: np.ndarray, end: np.ndarray) -> np.ndarray:
    """From each pixel to the nearest blend of two colours."""
    span = end - start
    share = ((pixels - start) @ span / (span @ span + 1e-6)).clip(0, 1)
    return np.linalg.norm(pixels - start - share[..., None] * span, axis=-1)
