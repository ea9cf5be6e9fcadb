"""Telling a photographed sheet from what lies around and on it: a table, fingers, and its own edges.

Pixels are uint8 RGB, about 512 on the short side. `paper` is the same photo with its strokes closed over.
"""

import cv2
import numpy as np

from sdfast.inputs.pictures.raster import (
    brightest_channel,
    convex_hull,
    disc,
    frame,
    grey,
    mask,
    parts_touching,
    quantile,
    sides_reached,
    square,
)

DEEPEST_SHADOW = 0.3  # of the brightest paper
_OTHER_COLOUR = 0.27  # the spread of the channels' log ratios to the paper's; light from a window has less


def paper_colour(paper: np.ndarray) -> np.ndarray:
    """The usual colour of what is bright, away from the frame."""
    height, width = paper.shape[:2]
    middle = paper[height // 8 : -height // 8 : 4, width // 8 : -width // 8 : 4].reshape(-1, 3)
    light = middle.sum(axis=1)
    return np.median(middle[light >= np.quantile(light, 0.6)], axis=0)


def is_coloured(pixels: np.ndarray, colour: np.ndarray) -> np.ndarray:
    """Where the hue is not that of paper of this colour, in any light."""
    red, green, blue = _tint(pixels, colour)
    return mask(np.maximum(np.maximum(abs(red - green), abs(green - blue)), abs(red - blue)) > _OTHER_COLOUR)


def find_sheet(pixels: np.ndarray, paper: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Masks of the sheet less the fingers that hold it, and of the areas on it that are filled with black."""
    colour, rim = paper_colour(paper), frame(pixels.shape)
    light = brightest_channel(paper)
    deepest = DEEPEST_SHADOW * float(light.max())
    dark = mask(light < deepest)
    other = cv2.morphologyEx(is_coloured(cv2.blur(paper, (5, 5)), colour), cv2.MORPH_OPEN, square(5))
    around = parts_touching(dark | other, rim)

    # A sheet is convex. Between shading's strokes it still shows, which is how shading differs from a table.
    bare = mask(brightest_channel(pixels) > 1.3 * deepest) & ~is_coloured(pixels, colour)
    sheet = _hull(cv2.morphologyEx(~around, cv2.MORPH_OPEN, square(51)) | (bare & dark))
    if cv2.countNonZero(sheet) < 0.25 * sheet.size:
        sheet[:] = 255
    sheet = cv2.erode(sheet, square(7)) & ~cv2.dilate(_fingers(pixels, colour, ~sheet | rim), disc(27))

    # Wide and black is ink, but a deep shadow from the frame is not, and its edge is soft.
    filled = np.zeros_like(dark)
    _, areas = cv2.connectedComponents(dark)
    steep = cv2.morphologyEx(brightest_channel(pixels), cv2.MORPH_GRADIENT, square(7)) > 1.2 * deepest
    for label in np.unique(areas[light < 0.75 * deepest]):
        area = mask(areas == label)
        edge = (area & ~cv2.erode(area, square(3))) > 0
        sides = sides_reached(area)
        if not sides or (sides < 4 and (sheet[area > 0] > 0).mean() > 0.5 and steep[edge].mean() > 0.5):
            filled |= area
    return sheet, filled


def without_sheet_edges(strokes: np.ndarray, contrast: np.ndarray, paper: np.ndarray) -> np.ndarray:
    """On a pale table, a sheet's edge is a straight line near the frame with no drawing beyond it.

    A drawn line has the same paper on both sides. So may an edge, but then it is paler than the drawing.
    """
    height, width = strokes.shape
    short = min(height, width)
    found = cv2.HoughLinesP(strokes, 1, np.pi / 360, short // 6, None, short // 4, 32)
    light, edges, pale = grey(paper).astype(np.float32), np.zeros_like(strokes), []
    y, x = np.mgrid[:height, :width].astype(np.float32)
    inner = strokes[height // 6 : -height // 6, width // 6 : -width // 6]
    ink = quantile(contrast[height // 6 : -height // 6, width // 6 : -width // 6], 0.8, inner)
    for x0, y0, x1, y1 in [] if found is None else found.reshape(-1, 4)[:60]:
        normal = np.array([y1 - y0, x0 - x1], np.float32) / np.float32(np.hypot(y1 - y0, x1 - x0))
        reach = float(normal @ (x0 - width / 2, y0 - height / 2))
        if abs(reach) < 0.33 * (abs(normal) @ (width, height)) / abs(normal).sum() ** 2:
            continue
        outward = np.sign(reach) * (normal[0] * (x - width / 2) + normal[1] * (y - height / 2) - reach)
        on, inside = (abs(outward) <= 5) & (strokes > 0), (outward < -6) & (outward > -14)
        if (strokes[outward > 8] > 0).sum() > 0.3 * on.sum() or (strokes[inside] > 0).mean() > 0.2:
            continue
        along, shift = np.linspace((x0, y0), (x1, y1), 32), 8 * np.sign(reach) * normal
        beyond, within = (_levels_at(light, along + side) for side in (shift, -shift))
        step = np.median(np.log((within + 1) / (beyond + 1)))
        if step < -0.25:  # the outline of something that is coloured in
            continue
        if abs(step) > 0.04:
            edges[outward > -5] = 255
        elif np.quantile(contrast[on], 0.8) < 0.6 * ink:
            pale.append((np.sign(reach) * normal, outward > -5))
    if edges.any() or any(one @ other < 0.5 for one, _ in pale for other, _ in pale):
        for _, outside in pale:
            edges[outside] = 255
    return strokes & ~edges


def _levels_at(levels: np.ndarray, points: np.ndarray) -> np.ndarray:
    x, y = np.rint(points).astype(int).clip(0, np.array(levels.shape[::-1]) - 1).T
    return levels[y, x]


def _tint(pixels: np.ndarray, colour: np.ndarray) -> list[np.ndarray]:
    levels = np.arange(256, dtype=np.float32) + 12  # keeps the noise of dark pixels from counting as colour
    return [np.log(levels / np.float32(own + 12))[pixels[..., index]] for index, own in enumerate(colour)]


def _hull(area: np.ndarray) -> np.ndarray:
    """The convex hull of an area's largest part, and of whatever lies within a stroke's width of that."""
    count, labels, stats, _ = cv2.connectedComponentsWithStats(cv2.dilate(area, square(21)))
    return convex_hull(area & mask(labels == 1 + stats[1:, cv2.CC_STAT_AREA].argmax())) if count > 1 else area


def _fingers(pixels: np.ndarray, colour: np.ndarray, outside: np.ndarray) -> np.ndarray:
    """Smooth areas of the colours of skin that reach in from outside the sheet."""
    smooth = cv2.medianBlur(pixels, 5)
    red, green, blue = _tint(smooth, colour)
    warm = (abs(red - green - 0.36) < 0.28) & (abs(green - blue - 0.17) < 0.33) & (red - blue > 0.02)
    skin = cv2.morphologyEx(mask(warm), cv2.MORPH_OPEN, disc(15))
    return parts_touching(
        skin & ~cv2.erode(outside, square(5), borderValue=0), cv2.dilate(outside, square(5))
    )
