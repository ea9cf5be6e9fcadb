"""Reading a mask: how much of each pixel to redo, from 0 to 255."""

from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from sdfast.errors import SdfastError
from sdfast.inputs.pictures.images import read_colours
from sdfast.inputs.pictures.raster import brightest_channel, darkest_channel
from sdfast.inputs.request import format_size
from sdfast.inputs.sketches.scribble import fit

_NOISE = 24  # how far a JPEG strays from black and white, or a brush from its colour
_WITHOUT_NOISE = np.array([0] * _NOISE + [*range(_NOISE, 256 - _NOISE)] + [255] * _NOISE, np.uint8)


def read_mask(source: Path | Image.Image, image: np.ndarray, legacy: bool = False) -> np.ndarray:
    """At the size of `image`, which is as `read_colours` gives it."""
    pixels = read_colours(source, as_data=True, legacy=legacy)
    size, (height, width) = (image.shape[1], image.shape[0]), pixels.shape[:2]
    if fit((width, height), size) != size:
        raise SdfastError(
            f"the mask is {width}x{height} and the image {format_size(size)}: give them one shape"
        )
    levels = brightest_channel(pixels[..., :3])
    coloured = cv2.compare(levels - darkest_channel(pixels[..., :3]), _NOISE, cv2.CMP_GT)
    # A bright colour is no grey.
    levels = cv2.max(levels, cv2.min(coloured, cv2.compare(levels, 127, cv2.CMP_GT)))
    if pixels.shape[2] == 4:
        opacity = cv2.extractChannel(pixels, 3)
        is_hole = not legacy and _has_hole(read_colours(source), image)
        levels = cv2.bitwise_not(opacity) if is_hole else cv2.min(levels, opacity)
    if (width, height) != size:
        levels = cv2.resize(levels, size, interpolation=cv2.INTER_NEAREST_EXACT)
    levels = cv2.compare(levels, 127, cv2.CMP_GT) if legacy else cv2.LUT(levels, _WITHOUT_NOISE)
    if not cv2.countNonZero(levels):
        raise SdfastError("the mask marks nothing: it has no white or grey, which say what is redone")
    return levels


def fade_greys(mask: np.ndarray) -> np.ndarray:
    """The opacity of the model's work. One step can change a colour, so a darker grey also shows less of it.

    It rises quickly, since the old and the new differ more as the grey gets lighter, and would both show.
    """
    shares = np.interp(np.arange(256), (_NOISE - 1, mask.max()), (0, 1))
    return cv2.LUT(mask, np.rint(255 * (1 - (1 - shares) ** 2)).astype(np.uint8))


def _has_hole(layer: np.ndarray, image: np.ndarray) -> bool:
    """Whether what is transparent was erased from a picture, as in ComfyUI, or lies around strokes."""
    layer, image = (cv2.resize(each, (256, 256), interpolation=cv2.INTER_NEAREST) for each in (layer, image))
    visible = layer[..., 3] > layer[..., 3].max() // 2
    if not visible.any():
        return False
    colours, beneath = layer[None, visible, :3], image[None, visible, :3]
    brightest, darkest = brightest_channel(colours), darkest_channel(colours)
    if darkest.min() >= 255 - _NOISE:  # white strokes
        return False
    if cv2.absdiff(colours, beneath).mean() < _NOISE / 4:  # the image itself
        return True
    if visible.mean() <= 0.5:
        return False
    if brightest.max() <= _NOISE:  # a black sheet, which has no other way to mark anything
        return True
    black_or_white = (brightest <= _NOISE) | (darkest >= 255 - _NOISE)
    if black_or_white.mean() > 0.9 or np.ptp(colours, axis=1).max() <= _NOISE:
        return False
    if (brightest - darkest).max() > _NOISE:  # another picture, such as an earlier state of the image
        return True
    raise SdfastError(
        "the mask has both shades of grey and transparent parts, and either could mark what is redone: "
        "save it as white on black"
    )
