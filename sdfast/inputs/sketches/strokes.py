"""Telling ink from paper. Pixels are uint8, grey or RGB; strokes come back as 255 on 0."""

from functools import reduce

import cv2
import numpy as np

from sdfast.inputs.pictures.raster import (
    brightest_channel,
    channels,
    darkest_channel,
    frame,
    grey,
    mask,
    quantile,
    remove_specks,
    resize,
    resize_keeping_lines,
    sample,
    square,
)
from sdfast.inputs.sketches.paper import read_paper, threshold, without_strokes
from sdfast.inputs.sketches.sheet import DEEPEST_SHADOW

_PALEST_BESIDE_BLACK = 56  # above JPEG's ringing, below pink and light grey


def has_light_ink(pixels: np.ndarray) -> bool:
    levels = grey(sample(pixels))
    paper = quantile(levels, 0.5)
    if paper >= 239 or (paper <= 16 and (levels[frame(levels.shape) > 0] >= 239).mean() < 0.3):
        return paper < 128
    # On paper that is neither white nor black, or under shading that covers most of it, ink is what is both
    # narrow and unlike its surroundings. Gaps between strokes are only the first, and the sheet's corners on
    # a table only the second.
    small = resize(grey(pixels), (256, 256))
    around, reach = cv2.medianBlur(small, 41), square(15)
    light = cv2.min(cv2.subtract(small, around), cv2.morphologyEx(small, cv2.MORPH_TOPHAT, reach))
    light = cv2.min(light, cv2.subtract(small, 0.9 * paper))  # between shading, the paper shows no lighter
    dark = cv2.min(cv2.subtract(around, small), cv2.morphologyEx(small, cv2.MORPH_BLACKHAT, reach))
    lighter, darker = ((marks.astype(float) ** 3).sum() for marks in (light, dark))
    return bool(2 * lighter >= darker if paper <= 16 else lighter > darker)


def find_dark_strokes(pixels: np.ndarray, size: tuple[int, int], as_drawn: bool) -> np.ndarray:
    """The strokes at `size`. With `as_drawn`, line art is taken whole, pale hairlines too."""
    fitted = resize_keeping_lines(pixels, size)
    grey_at_size = pixels.ndim == 2 and fitted is pixels
    if grey_at_size and not cv2.countNonZero(cv2.inRange(pixels, 1, 254)):
        return cv2.bitwise_not(pixels)  # black and white has no edges to cut
    line_art = _is_line_art(grey(pixels))
    if grey_at_size and line_art and as_drawn:
        return threshold(cv2.bitwise_not(pixels), _PALEST_BESIDE_BLACK)
    rough = without_strokes(sample(fitted))
    flat = _is_flat(grey(rough))
    if line_art and not (flat and quantile(grey(rough), 0.1) == 255):  # so much ink that it hides the paper
        return threshold(brightest_channel(cv2.bitwise_not(fitted)), _PALEST_BESIDE_BLACK)
    if not flat:
        return read_paper(pixels, size)
    drawn = threshold(_drawing_contrast(fitted, rough), _PALEST_BESIDE_BLACK)
    if (line_art and as_drawn) or not _may_be_scanned(pixels, rough):
        return drawn
    # A scanner's white is as flat as a canvas's. Ruling, crayon and light pencil are what give paper away.
    scanned = read_paper(pixels, size) | (drawn & _black(fitted))
    return scanned if _differ(drawn, scanned) else drawn


def trace(photo: np.ndarray) -> np.ndarray:
    """A photo's main outlines, as strokes about 3 pixels wide at 512."""
    scale = min(photo.shape[:2]) / 512
    smooth = cv2.GaussianBlur(photo, (0, 0), max(1.0, 2 * scale))
    dx, dy = (cv2.Sobel(smooth, cv2.CV_16S, *order) for order in ((1, 0), (0, 1)))
    strong = max(12.0, float(np.quantile(np.hypot(dx, dy), 0.93)))
    edges = cv2.Canny(dx, dy, 0.4 * strong, strong, L2gradient=True)
    return cv2.dilate(remove_specks(edges, 30 * scale), square(max(1, round(3 * scale))))


def _is_line_art(levels: np.ndarray) -> bool:
    """Whether it is dark ink on pure white, as a canvas gives: other tones lie only along edges."""
    ink, paper = int(levels.min()), int(levels.max())
    if ink >= DEEPEST_SHADOW * 255 or paper < 255:
        return paper == 0
    step = max(1, min(levels.shape) // 64) | 1  # odd, so as not to fall in step with hatching
    tones, below, right = levels[:-1:step, :-1:step], levels[1::step, :-1:step], levels[:-1:step, 1::step]
    between = (tones > ink + 8) & (tones < paper)
    level = tones[between].astype(np.int16)
    smooth = (abs(level - below[between]) < 8) & (abs(level - right[between]) < 8)
    return bool(np.count_nonzero(smooth) <= 0.005 * tones.size)


def _is_flat(levels: np.ndarray) -> bool:
    """Whether it is a few flat colours, as the ground of a digital drawing is. Shading has close levels."""
    counts = np.bincount(levels.ravel())
    usual = [level for level in np.argsort(-counts, kind="stable")[:8].tolist() if counts[level]]
    return int(counts[usual].sum()) >= 0.97 * levels.size and sum(level + 1 in usual for level in usual) <= 3


def _may_be_scanned(pixels: np.ndarray, rough: np.ndarray) -> bool:
    """Whether it has pale or coloured marks whose tones are spread out. A digital pen has one exact tone."""
    marks = mask(darkest_channel(pixels) < max(0, int(darkest_channel(rough).max()) - 20))
    black = _black(pixels)
    cv2.subtract(marks, cv2.dilate(black, square(7), black), marks)
    if cv2.countNonZero(marks) <= 0.001 * marks.size:
        return False
    counts = cv2.calcHist([grey(pixels)], [0], marks, [256], [0, 256]).reshape(1, -1)
    peaks = counts - cv2.dilate(counts, np.array([[1, 1, 0, 1, 1]], np.uint8))
    return bool(peaks.clip(min=0).sum() < 0.15 * counts.sum())


def _black(pixels: np.ndarray) -> np.ndarray:
    return mask(brightest_channel(pixels) <= int(DEEPEST_SHADOW * 255))


def _differ(one: np.ndarray, other: np.ndarray) -> bool:
    """Whether a tenth of the strokes of two maps have no match in the other."""
    alone = (one & ~cv2.dilate(other, square(5))) | (other & ~cv2.dilate(one, square(5)))
    return bool(cv2.countNonZero(alone) > 0.1 * cv2.countNonZero(one | other))


def _drawing_contrast(pixels: np.ndarray, rough: np.ndarray) -> np.ndarray:
    """Black areas stay filled. Coloured ones count by their outlines, so that strokes on them still show."""
    white = max(int(rough.max()), 1)
    lit = cv2.compare(brightest_channel(rough), DEEPEST_SHADOW * white, cv2.CMP_GE)
    colour, spread = cv2.meanStdDev(rough, mask=lit)
    if spread.max() <= 2:
        pairs = zip(colour.flat, channels(pixels), strict=True)  # OpenCV is slow with three at once
        darkness = reduce(cv2.max, (cv2.subtract(round(level), channel) for level, channel in pairs))
    else:
        paper = without_strokes(pixels)
        outlines = cv2.morphologyEx(paper, cv2.MORPH_GRADIENT, square(3))
        darkness = brightest_channel(cv2.max(cv2.subtract(paper, pixels), outlines))
        darkness[brightest_channel(paper) < DEEPEST_SHADOW * white] = white
    return cv2.convertScaleAbs(darkness, darkness, alpha=255 / white)
