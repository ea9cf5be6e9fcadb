"""Reading the pictures that guide a result and are no part of it: a reference, and more ControlNets' maps."""

from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from sdfast.inputs.margins import Margins
from sdfast.inputs.pictures.extending import pad
from sdfast.inputs.pictures.images import read_colours
from sdfast.inputs.sketches.scribble import centre, fit, margins_of
from sdfast.inputs.sketches.strokes import resize

_REFERENCE_SIDE = 1024  # several times what an image encoder reads


def read_reference(source: Path | Image.Image, legacy: bool = False) -> np.ndarray:
    """uint8 [height, width, 3], on white. The encoder reads only the middle square, so long ends are cut."""
    pixels = _flatten(read_colours(source, legacy=legacy), "white")
    short = min(pixels.shape[:2])
    top, left = (max(length - 3 * short, 0) // 2 for length in pixels.shape[:2])
    pixels = pixels[top : top + 3 * short, left : left + 3 * short]
    if short > _REFERENCE_SIDE:
        scale = _REFERENCE_SIDE / short
        pixels = cv2.resize(pixels, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)
    return np.require(pixels, requirements=["C", "W"])


def read_map(source: Path | Image.Image, legacy: bool = False) -> np.ndarray:
    """uint8 [height, width, 3], on black."""
    return _flatten(read_colours(source, as_data=True, legacy=legacy), "black")


def fit_map(pixels: np.ndarray, canvas: tuple[int, int], extension: Margins) -> Image.Image:
    """Placed as a scribble of its shape would be."""
    size = pixels.shape[1], pixels.shape[0]
    margins = margins_of(size, canvas, extension)
    room = margins.within(canvas)
    return Image.fromarray(pad(centre(resize(pixels, fit(size, room)), room), margins))


def _flatten(pixels: np.ndarray, colour: str) -> np.ndarray:
    if pixels.shape[2] == 3:
        return pixels
    layer = Image.fromarray(pixels)
    ground = Image.new("RGB", layer.size, colour)
    ground.paste(layer, mask=layer)
    return np.asarray(ground)
