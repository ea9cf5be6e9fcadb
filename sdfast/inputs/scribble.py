"""From a user's drawing to the control map that the ControlNet was trained on: white strokes on black."""

import math
from functools import reduce

import cv2
import numpy as np
from PIL import Image

from sdfast.errors import SdfastError
from sdfast.inputs.images import read_pixels
from sdfast.inputs.request import MAX_SIDE, MIN_SIDE, Request, format_size

_WIDEST_STROKE = 1 / 12  # of the short side; anything wider and not near black is taken for shadow
_DEEPEST_SHADOW = 0.3  # of the brightest paper
_FAINTEST_INK = 16  # of 255, relative to the paper
_STROKE_EDGE = 0.4  # of the ink's full contrast


def control_map(request: Request) -> Image.Image:
    """The request's scribble as white strokes on black, in mode L, at the size of the output."""
    pixels, opacity = read_pixels(request.scribble)
    if opacity is not None:
        pixels = _put_on_paper(pixels, opacity, request.ink)
    height, width = pixels.shape[:2]
    canvas = output_size(request.size, width, height)
    size = canvas if isinstance(request.size, int) else _fit((width, height), canvas)

    if request.ink == "photo":
        strokes = _trace(_resize(pixels, size))
    else:
        if request.ink == "light" or (request.ink == "auto" and _has_light_ink(pixels)):
            pixels = cv2.bitwise_not(pixels)
        strokes = _strokes(_contrast(_resize_keeping_lines(pixels, size)))

    top, left = (canvas[1] - size[1]) // 2, (canvas[0] - size[0]) // 2
    bottom, right = canvas[1] - size[1] - top, canvas[0] - size[0] - left
    return Image.fromarray(
        cv2.copyMakeBorder(strokes, top, bottom, left, right, cv2.BORDER_CONSTANT, value=0)
    )


def scribble_notices(request: Request, control: Image.Image) -> list[str]:
    """What a user should know about the control map that their request gave."""
    notices = []
    if control.getbbox() is None:
        notices.append("The scribble is blank, so only the prompt shapes the picture.")
    if request.size not in (control.size, min(control.size)):
        notices.append(
            f"Sides are multiples of 8: size {format_size(request.size)} gives {format_size(control.size)}."
        )
    return notices


def output_size(size: int | tuple[int, int], width: int, height: int) -> tuple[int, int]:
    """The picture's width and height, each a multiple of 8, for a scribble of `width` by `height`."""
    short = min(width, height)
    sides = (width * size / short, height * size / short) if isinstance(size, int) else size
    out_width, out_height = (max(MIN_SIDE, int(side / 8 + 0.5) * 8) for side in sides)
    if max(out_width, out_height) > MAX_SIDE:
        raise SdfastError(
            f"a {width}x{height} scribble at size {size} gives {out_width}x{out_height}, past the limit of "
            f"{MAX_SIDE} pixels a side: lower the size, or give both sides"
        )
    return out_width, out_height


def _fit(size: tuple[int, int], canvas: tuple[int, int]) -> tuple[int, int]:
    """The largest size of the same shape inside `canvas`, or all of it if only rounding keeps them apart."""
    scale = min(canvas[0] / size[0], canvas[1] / size[1])
    width, height = (max(1, round(side * scale)) for side in size)
    return canvas if max(canvas[0] - width, canvas[1] - height) <= 8 else (width, height)


def _resize(pixels: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    shrinking = size[0] < pixels.shape[1]
    return cv2.resize(pixels, size, interpolation=cv2.INTER_AREA if shrinking else cv2.INTER_LINEAR)


def _resize_keeping_lines(pixels: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Resize dark ink, first widening it to a pixel of the output so that averaging cannot fade it."""
    reach = round(pixels.shape[1] / size[0])
    return _resize(cv2.erode(pixels, np.ones((reach, reach), np.uint8)) if reach > 1 else pixels, size)


def _grey(pixels: np.ndarray) -> np.ndarray:
    return cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY) if pixels.ndim == 3 else pixels


def _brightest_channel(pixels: np.ndarray) -> np.ndarray:
    return reduce(cv2.max, cv2.split(pixels))


def _quantile(grey: np.ndarray, share: float, mask: np.ndarray | None = None) -> int:
    counts = cv2.calcHist([grey], [0], mask, [256], [0, 256]).ravel().cumsum(dtype=np.float64)
    return int(np.searchsorted(counts, share * counts[-1]))


def _sample(pixels: np.ndarray, side: int = 64) -> np.ndarray:
    """Evenly spaced pixels, for statistics that need not read them all."""
    return cv2.resize(pixels, (side, side), interpolation=cv2.INTER_NEAREST)


def _put_on_paper(pixels: np.ndarray, opacity: np.ndarray, ink: str) -> np.ndarray:
    """Fill what is transparent with a colour against which the strokes show."""
    if opacity.min() == 255:
        return pixels
    visible = cv2.compare(opacity, int(opacity.max()) // 2, cv2.CMP_GT)
    if cv2.countNonZero(visible) > visible.size / 2:  # the drawing has paper of its own
        paper = [_quantile(channel, 0.5, visible) for channel in cv2.split(pixels)]
    else:
        white_ink = _quantile(_brightest_channel(cv2.bitwise_not(pixels)), 0.995, visible) < 100
        paper = [0 if ink == "light" or (ink == "auto" and white_ink) else 255] * 3
    backdrop = Image.new("RGB", opacity.shape[::-1], tuple(paper))
    backdrop.paste(Image.fromarray(pixels), mask=Image.fromarray(opacity))
    return np.asarray(backdrop)


def _has_light_ink(pixels: np.ndarray) -> bool:
    paper = _quantile(_grey(_sample(pixels)), 0.5)
    if not 16 < paper < 239:
        return paper < 128
    # On paper that is neither white nor black, ink is whatever stands out most from its surroundings.
    small = _resize(_grey(pixels), (256, 256))
    detail = small.astype(np.float32) - cv2.medianBlur(small, 41)
    return bool((detail * detail * detail).sum() > 0)


def _contrast(pixels: np.ndarray) -> np.ndarray:
    """How much darker than the paper around it each pixel is, 0 to 255, in the channel that shows most."""
    rough = _paper(_sample(pixels))
    if np.ptp(_grey(rough)) <= 2:  # even paper, as on every digital drawing
        colour = cv2.mean(rough)
        darkness = _brightest_channel(cv2.subtract(colour, pixels))
        return cv2.convertScaleAbs(darkness, alpha=255 / max(*colour, 1))
    pixels = cv2.GaussianBlur(pixels, (3, 3), 0.5)
    paper = _paper(pixels)
    darkness = _brightest_channel(cv2.subtract(paper, pixels))
    return cv2.divide(darkness, _brightest_channel(paper), scale=255)


def _paper(pixels: np.ndarray) -> np.ndarray:
    """The sheet without its strokes. Closing fills in whatever is narrow, and keeps the edges of shadows."""
    reach = max(3, math.ceil(min(pixels.shape[:2]) * _WIDEST_STROKE)) | 1
    paper = cv2.morphologyEx(pixels, cv2.MORPH_CLOSE, np.ones((reach, reach), np.uint8))
    return cv2.max(paper, (_DEEPEST_SHADOW * float(paper.max()),) * 4)


def _strokes(contrast: np.ndarray) -> np.ndarray:
    """Threshold between the paper's grain and the ink, however faint the ink is."""
    sample = _sample(contrast)
    level = _quantile(sample, 0.5)
    floor = level + max(_FAINTEST_INK, 5 * (level - _quantile(sample, 0.16)))
    ink = _quantile(contrast, 0.9, cv2.compare(contrast, floor, cv2.CMP_GT))
    return cv2.compare(contrast, max(floor, level + _STROKE_EDGE * (ink - level)), cv2.CMP_GT)


def _trace(photo: np.ndarray) -> np.ndarray:
    """A photo's main outlines, as strokes about 3 pixels wide at 512."""
    scale = min(photo.shape[:2]) / 512
    smooth = cv2.GaussianBlur(photo, (0, 0), max(1.0, 2 * scale))
    dx, dy = (cv2.Sobel(smooth, cv2.CV_16S, *order) for order in ((1, 0), (0, 1)))
    strong = max(12.0, float(np.quantile(np.hypot(dx, dy), 0.93)))
    edges = cv2.Canny(dx, dy, 0.4 * strong, strong, L2gradient=True)
    _, labels, stats, _ = cv2.connectedComponentsWithStats(edges)
    edges[stats[labels, cv2.CC_STAT_AREA] < 30 * scale] = 0
    width = max(1, round(3 * scale))
    return cv2.dilate(edges, np.ones((width, width), np.uint8))
