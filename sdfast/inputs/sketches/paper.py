"""The strokes in a photo or a scan of paper. Lengths are in pixels of a sheet about 512 on its short side."""

import math

import cv2
import numpy as np

from sdfast.inputs.pictures.raster import (
    brightest_channel,
    darkest_channel,
    disc,
    frame,
    grey,
    mask,
    parts_touching,
    quantile,
    remove_specks,
    resize_keeping_lines,
    sides_reached,
    square,
)
from sdfast.inputs.sketches.ruling import without_ruling
from sdfast.inputs.sketches.sheet import (
    DEEPEST_SHADOW,
    find_sheet,
    is_coloured,
    paper_colour,
    without_sheet_edges,
)

_WIDEST_STROKE = 1 / 12  # of the short side; anything wider and not near black is a shadow or a fill
_FAINTEST_INK = 16  # of 255, relative to the paper
_FAINTEST_PENCIL = 22  # beside darker ink; below it lie erased lines and what shows through from the back
_GRAIN_OF_CRAYON = 64  # how much darker than its usual tone it gets in places
_WIDEST_MARK = 1 / 4  # that is solid black, on crayon
_BLACK_MARK = 0.35  # of the light around it
_STROKE_EDGE = 0.4  # of the ink's full contrast
_SIDE = 512


def read_paper(pixels: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """The strokes at `size`. They are found at one scale, so that the size changes nothing else."""
    scale = min(_SIDE / min(size), 4 * _SIDE / max(size))
    pixels = resize_keeping_lines(pixels, (max(32, round(size[0] * scale)), max(32, round(size[1] * scale))))
    pixels = cv2.GaussianBlur(pixels if pixels.ndim == 3 else cv2.merge([pixels] * 3), (3, 3), 0.5)
    paper = without_strokes(pixels)
    sheet, black = find_sheet(pixels, paper)
    darkness, grain = _darkness(pixels, paper, sheet)
    darkness = without_ruling(darkness, sheet & ~black)
    darkness *= (brightest_channel(darkness) > grain)[..., None]
    contrast, outlines = _without_colouring(darkness, pixels, paper)
    contrast &= sheet
    strokes = remove_specks(_without_dots(threshold(contrast, 255)), _SIDE / 64)
    shading = _solid_shading(grey(pixels), strokes)
    strokes |= shading & sheet if sides_reached(shading) == 4 else shading  # it has run into a dark table
    strokes = without_sheet_edges(strokes | _pencil(contrast, strokes), contrast, paper) | black
    strokes |= remove_specks(outlines & sheet & ~cv2.dilate(strokes, disc(15)), 60)
    return mask(resize_keeping_lines(~strokes, size) < 128)


def without_strokes(pixels: np.ndarray, widest: float = _WIDEST_STROKE) -> np.ndarray:
    """Closing fills in whatever is narrow and dark, and keeps the edges of shadows and of the sheet."""
    reach = max(3, math.ceil(min(pixels.shape[:2]) * widest)) | 1
    padded = cv2.copyMakeBorder(pixels, *[reach] * 4, cv2.BORDER_REPLICATE)  # a rim of table is not narrow
    return cv2.morphologyEx(padded, cv2.MORPH_CLOSE, square(reach))[reach:-reach, reach:-reach]


def threshold(contrast: np.ndarray, certain: int) -> np.ndarray:
    """Cut each stroke at its edge, however faint the ink. One above `certain` counts beside any other."""
    inked = contrast > _FAINTEST_INK
    if np.count_nonzero(contrast >= math.ceil(certain / _STROKE_EDGE)) > 0.1 * np.count_nonzero(inked):
        return _cut(contrast, certain)  # as below, without the histogram
    ink = quantile(contrast[inked], 0.9) if inked.any() else 0
    return _cut(contrast, max(_FAINTEST_INK, _STROKE_EDGE * ink))


def _cut(contrast: np.ndarray, floor: float) -> np.ndarray:
    edge = cv2.dilate(contrast, square(5))  # then in place: fresh memory costs more than these passes
    cv2.max(cv2.convertScaleAbs(edge, edge, alpha=_STROKE_EDGE), float(floor), edge)
    return cv2.compare(contrast, edge, cv2.CMP_GT, edge)


def _darkness(pixels: np.ndarray, paper: np.ndarray, sheet: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The share of the paper's light that each channel lacks, 0 to 255, and how much of that may be noise."""
    lack, light = cv2.subtract(paper, pixels), brightest_channel(paper)
    most = brightest_channel(lack)
    low, level = (quantile(most, share, sheet) for share in (0.1, 0.35))  # ruling may cover half the sheet
    light = cv2.max(light, max(DEEPEST_SHADOW * float(light.max()), 1.0))
    # Closing also shaves the bulges off a shadow, so what is faint has to be narrow too.
    narrow = cv2.morphologyEx(pixels, cv2.MORPH_BLACKHAT, square(15))
    np.copyto(lack, narrow, where=(most < light // 5)[..., None])
    darkness = cv2.divide(cv2.subtract(lack, (level,) * 3), cv2.merge([light] * 3), scale=255)
    # Sensor noise is as strong in a shadow as outside it, so the division magnifies it there.
    return darkness, 5 * max(level - low, 1) * np.float32(255) / light


def _without_colouring(
    darkness: np.ndarray, pixels: np.ndarray, paper: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The contrast of the ink, less that of areas coloured in with crayon, and the outlines of those."""
    contrast = brightest_channel(darkness)
    tint = cv2.subtract(contrast, darkest_channel(darkness))
    colour = paper_colour(paper)
    solid = is_coloured(cv2.blur(paper, (5, 5)), colour)
    crayon = mask((tint > 30) & (tint > 0.3 * contrast)) | is_coloured(cv2.blur(pixels, (3, 3)), colour)
    crayon = cv2.morphologyEx(crayon | solid, cv2.MORPH_CLOSE, disc(9))
    wide = cv2.morphologyEx(crayon, cv2.MORPH_OPEN, disc(25))
    outlines = np.zeros_like(wide)
    if not wide.any():
        return contrast, outlines

    # Little paper shows through crayon, so ink is measured against the crayon itself.
    light = grey(pixels)
    # A solid mark would be its own surroundings, so what is near black first takes the tone around it.
    around = without_strokes(pixels, _WIDEST_MARK)
    black = brightest_channel(pixels) < _BLACK_MARK * brightest_channel(around)
    fill = cv2.erode(cv2.medianBlur(np.where(black, grey(around), light), 31), square(15))
    ink = cv2.divide(cv2.subtract(fill, light), fill, scale=255)
    ink[ink <= _GRAIN_OF_CRAYON] = 0
    inked = cv2.dilate(ink, disc(11)) > 0
    table = parts_touching(solid, frame(solid.shape))
    _, labels = cv2.connectedComponents(crayon)
    for label in np.unique(labels[wide > 0]):
        part = labels == label
        if (wide[part] > 0).mean() < 0.6:  # a marker's strokes, which are wide only where they meet
            continue
        area = mask(cv2.blur(mask(part) & cv2.dilate(wide, disc(25)), (9, 9)) > 127)
        rim = area & ~cv2.erode(area, disc(7))
        dark = np.quantile(darkest_channel(darkness)[part], 0.75) > 60
        hatched = dark and (solid[part] > 0).mean() < 0.3
        if hatched and inked[rim > 0].mean() < 0.5:  # a ballpoint's shading, with no darker line around it
            continue
        np.copyto(contrast, ink, where=cv2.dilate(area, disc(7)) > 0)
        outlines |= rim & ~cv2.dilate(table, square(9))
    return contrast, outlines


def _without_dots(strokes: np.ndarray) -> np.ndarray:
    """Dotted paper has hundreds of dots, all over the sheet. Stippling gathers in places."""
    _, labels, stats, centres = cv2.connectedComponentsWithStats(strokes)
    dots = stats[:, [cv2.CC_STAT_WIDTH, cv2.CC_STAT_HEIGHT]].max(axis=1) <= 8
    if dots.sum() < 150 or (np.histogramdd(centres[dots], bins=6)[0] > dots.sum() / 144).mean() < 0.8:
        return strokes
    return strokes & ~mask(dots[labels])


def _solid_shading(light: np.ndarray, strokes: np.ndarray) -> np.ndarray:
    """Shading that hides the paper. Unlike a shadow, it joins dense strokes of its tone and ends sharply."""
    packed = cv2.morphologyEx(cv2.morphologyEx(strokes, cv2.MORPH_CLOSE, square(3)), cv2.MORPH_OPEN, disc(25))
    dense = remove_specks(packed, 3000) & strokes
    if not dense.any():
        return dense
    alike = mask(light <= 1.2 * quantile(light, 0.8, dense))
    joined = cv2.morphologyEx(alike, cv2.MORPH_CLOSE, square(7))  # across the gaps that it leaves
    shading = parts_touching(cv2.morphologyEx(joined, cv2.MORPH_OPEN, disc(9)), dense)
    edge = shading > (cv2.erode(shading, square(3)) | cv2.dilate(strokes, square(7)))
    soft = cv2.dilate(light, square(7))[edge] < 1.4 * cv2.erode(light, square(7))[edge]
    return shading & alike if np.count_nonzero(soft) < max(60, 0.3 * soft.size) else dense


def _pencil(contrast: np.ndarray, strokes: np.ndarray) -> np.ndarray:
    """Thin lines that are much paler than the strokes found so far, and longer than a stain or an echo."""
    thin = cv2.morphologyEx(contrast, cv2.MORPH_TOPHAT, square(9))
    faint = _cut(thin, _FAINTEST_INK)
    apart = faint & ~cv2.dilate(strokes, square(5))
    _, labels, stats, _ = cv2.connectedComponentsWithStats(cv2.dilate(apart, square(5)))
    long = stats[:, [cv2.CC_STAT_WIDTH, cv2.CC_STAT_HEIGHT]].max(axis=1) >= 24
    clear = np.bincount(labels[(thin > _FAINTEST_PENCIL) & (apart > 0)], minlength=len(stats)) >= 16
    return faint & cv2.dilate(apart & mask((long & clear)[labels]), square(7))
