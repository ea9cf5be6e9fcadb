"""Telling ink from paper. Pixels are uint8, grey or RGB; strokes come back as 255 on 0."""

import math
from collections.abc import Sequence
from functools import reduce

import cv2
import numpy as np

_WIDEST_STROKE = 1 / 12  # of the short side; in a photo, anything wider and not near black is a shadow
_DEEPEST_SHADOW = 0.3  # of the brightest paper
_FAINTEST_INK = 16  # of 255, relative to the paper
_PALEST_BESIDE_BLACK = 56  # above JPEG's ringing and most ruled lines, below pink and light grey
_STROKE_EDGE = 0.4  # of the ink's full contrast


def has_light_ink(pixels: np.ndarray) -> bool:
    paper = quantile(_grey(_sample(pixels)), 0.5)
    if not 16 < paper < 239:
        return paper < 128
    # On paper that is neither white nor black, ink is what is both narrow and unlike its surroundings.
    # Gaps between strokes are only the first, and the sheet's corners on a table only the second.
    small = resize(_grey(pixels), (256, 256))
    around, reach = cv2.medianBlur(small, 41), _square(15)
    light = cv2.min(cv2.subtract(small, around), cv2.morphologyEx(small, cv2.MORPH_TOPHAT, reach))
    dark = cv2.min(cv2.subtract(around, small), cv2.morphologyEx(small, cv2.MORPH_BLACKHAT, reach))
    return bool((light.astype(float) ** 3).sum() > (dark.astype(float) ** 3).sum())


def find_dark_strokes(pixels: np.ndarray, size: tuple[int, int], as_drawn: bool) -> np.ndarray:
    """The strokes at `size`. With `as_drawn`, line art is taken whole, pale hairlines too."""
    line_art = _is_line_art(_grey(pixels))
    fitted = resize_keeping_lines(pixels, size)
    if line_art and pixels.ndim == 2 and fitted is pixels and (as_drawn or _is_black_and_white(pixels)):
        return _threshold(cv2.bitwise_not(fitted), _PALEST_BESIDE_BLACK)
    rough = _without_strokes(_sample(fitted))
    flat = _is_flat(_grey(rough))
    if line_art and not (flat and quantile(_grey(rough), 0.1) == 255):  # so much ink that it hides the paper
        return _threshold(brightest_channel(cv2.bitwise_not(fitted)), _PALEST_BESIDE_BLACK)
    if flat:
        return _threshold(_drawing_contrast(fitted, rough), _PALEST_BESIDE_BLACK)
    return _remove_specks(_threshold(_photo_contrast(fitted), 255), min(size) / 64)


def trace(photo: np.ndarray) -> np.ndarray:
    """A photo's main outlines, as strokes about 3 pixels wide at 512."""
    scale = min(photo.shape[:2]) / 512
    smooth = cv2.GaussianBlur(photo, (0, 0), max(1.0, 2 * scale))
    dx, dy = (cv2.Sobel(smooth, cv2.CV_16S, *order) for order in ((1, 0), (0, 1)))
    strong = max(12.0, float(np.quantile(np.hypot(dx, dy), 0.93)))
    edges = cv2.Canny(dx, dy, 0.4 * strong, strong, L2gradient=True)
    return cv2.dilate(_remove_specks(edges, 30 * scale), _square(max(1, round(3 * scale))))


def resize(pixels: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    if size == pixels.shape[1::-1]:
        return pixels
    shrinking = size[0] < pixels.shape[1]
    return cv2.resize(pixels, size, interpolation=cv2.INTER_AREA if shrinking else cv2.INTER_LINEAR)


def resize_keeping_lines(pixels: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Resize dark ink, first widening it to a pixel of the output so that averaging cannot fade it."""
    reach = round(pixels.shape[1] / size[0])
    return resize(cv2.erode(pixels, _square(reach)) if reach > 1 else pixels, size)


def brightest_channel(pixels: np.ndarray) -> np.ndarray:
    return reduce(cv2.max, _channels(pixels))


def quantile(grey: np.ndarray, share: float, mask: np.ndarray | None = None) -> int:
    counts = cv2.calcHist([grey], [0], mask, [256], [0, 256]).ravel().cumsum(dtype=np.float64)
    return int(np.searchsorted(counts, share * counts[-1]))


def _is_line_art(grey: np.ndarray) -> bool:
    """Whether it is dark ink on pure white, as a canvas gives: other tones lie only along edges."""
    ink, paper = int(grey.min()), int(grey.max())
    if ink >= _DEEPEST_SHADOW * 255 or paper < 255:
        return paper == 0
    step = max(1, min(grey.shape) // 64) | 1  # odd, so as not to fall in step with hatching
    tones, below, right = grey[:-1:step, :-1:step], grey[1::step, :-1:step], grey[:-1:step, 1::step]
    between = (tones > ink + 8) & (tones < paper)
    level = tones[between].astype(np.int16)
    smooth = (abs(level - below[between]) < 8) & (abs(level - right[between]) < 8)
    return bool(np.count_nonzero(smooth) <= 0.005 * tones.size)


def _is_black_and_white(grey: np.ndarray) -> bool:
    return not ((grey > 0) & (grey < 255)).any()


def _is_flat(grey: np.ndarray) -> bool:
    """Whether it is a few flat colours, as the ground of a digital drawing is. Shading has close levels."""
    counts = np.bincount(grey.ravel())
    levels = [level for level in np.argsort(-counts, kind="stable")[:8].tolist() if counts[level]]
    return int(counts[levels].sum()) >= 0.97 * grey.size and sum(level + 1 in levels for level in levels) <= 3


def _drawing_contrast(pixels: np.ndarray, rough: np.ndarray) -> np.ndarray:
    """Black areas stay filled. Coloured ones count by their outlines, so that strokes on them still show."""
    white = max(int(rough.max()), 1)
    lit = cv2.compare(brightest_channel(rough), _DEEPEST_SHADOW * white, cv2.CMP_GE)
    colour, spread = cv2.meanStdDev(rough, mask=lit)
    if spread.max() <= 2:
        channels = zip(colour.flat, _channels(pixels), strict=True)  # OpenCV is slow with three at once
        darkness = reduce(cv2.max, (cv2.subtract(round(level), channel) for level, channel in channels))
    else:
        paper = _without_strokes(pixels)
        outlines = cv2.morphologyEx(paper, cv2.MORPH_GRADIENT, _square(3))
        darkness = brightest_channel(cv2.max(cv2.subtract(paper, pixels), outlines))
        darkness[brightest_channel(paper) < _DEEPEST_SHADOW * white] = white
    return cv2.convertScaleAbs(darkness, darkness, alpha=255 / white)


def _photo_contrast(pixels: np.ndarray) -> np.ndarray:
    """How much darker than the paper around it each pixel is, as a share of that paper, 0 to 255."""
    pixels = cv2.GaussianBlur(pixels, (3, 3), 0.5)
    paper = _without_strokes(pixels)
    darkness, light = brightest_channel(cv2.subtract(paper, pixels)), brightest_channel(paper)
    # Sensor noise is as strong in a shadow as outside it, so it has to go before the division magnifies it.
    level = quantile(darkness, 0.5)
    grain = 5 * max(level - quantile(darkness, 0.16), 1)
    _, darkness = cv2.threshold(cv2.subtract(darkness, level), grain, 0, cv2.THRESH_TOZERO)
    deepest = _DEEPEST_SHADOW * float(light.max())
    contrast = cv2.divide(darkness, cv2.max(light, deepest), scale=255)

    # A wide black area is filled with ink, unless it reaches the frame: then it is the table or a shadow.
    _, areas = cv2.connectedComponents(cv2.compare(light, deepest, cv2.CMP_LT))
    outside = np.concatenate([[0], areas[0], areas[-1], areas[:, 0], areas[:, -1]])
    filled = np.setdiff1d(areas[light < 0.75 * deepest], outside)
    contrast[np.isin(areas, filled)] = quantile(contrast, 0.9, contrast) or 255
    return contrast


def _without_strokes(pixels: np.ndarray) -> np.ndarray:
    """Closing fills in whatever is narrow and dark, and keeps the edges of shadows and of the sheet."""
    reach = max(3, math.ceil(min(pixels.shape[:2]) * _WIDEST_STROKE)) | 1
    padded = cv2.copyMakeBorder(pixels, *[reach] * 4, cv2.BORDER_REPLICATE)  # a rim of table is not narrow
    return cv2.morphologyEx(padded, cv2.MORPH_CLOSE, _square(reach))[reach:-reach, reach:-reach]


def _threshold(contrast: np.ndarray, certain: int) -> np.ndarray:
    """Cut each stroke at its edge, however faint the ink. One above `certain` counts beside any other."""
    inked = contrast > _FAINTEST_INK
    if np.count_nonzero(contrast >= math.ceil(certain / _STROKE_EDGE)) > 0.1 * np.count_nonzero(inked):
        floor = float(certain)
    else:
        floor = max(_FAINTEST_INK, _STROKE_EDGE * quantile(contrast[inked], 0.9) if inked.any() else 0)
    edge = cv2.dilate(contrast, _square(5))  # then in place: fresh memory costs more than these passes
    cv2.max(cv2.convertScaleAbs(edge, edge, alpha=_STROKE_EDGE), floor, edge)
    return cv2.compare(contrast, edge, cv2.CMP_GT, edge)


def _remove_specks(strokes: np.ndarray, smallest: float) -> np.ndarray:
    _, labels, stats, _ = cv2.connectedComponentsWithStats(strokes)
    strokes[(stats[:, cv2.CC_STAT_AREA] < smallest)[labels]] = 0
    return strokes


def _channels(pixels: np.ndarray) -> Sequence[np.ndarray]:
    return cv2.split(pixels) if pixels.ndim == 3 else [pixels]


def _grey(pixels: np.ndarray) -> np.ndarray:
    return cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY) if pixels.ndim == 3 else pixels


def _sample(pixels: np.ndarray) -> np.ndarray:
    """Evenly spaced pixels, for statistics that need not read them all."""
    return cv2.resize(pixels, (64, 64), interpolation=cv2.INTER_NEAREST)


def _square(side: int) -> np.ndarray:
    return np.ones((side, side), np.uint8)
