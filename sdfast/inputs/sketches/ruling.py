"""Finding the printed lines of ruled and squared paper, and taking them out from under a drawing.

Darkness is uint8 RGB: the share of the paper's light that each channel lacks. Lengths are in pixels of a
sheet whose short side is about 512.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise

import cv2
import numpy as np

from sdfast.inputs.pictures.raster import brightest_channel, mask, quantile, square

_STRIP = 16  # short enough that a line is straight and level within one
_FAINTEST = 6
_DARKEST = 170
_FEWEST = 6
_THROUGH = 0.8  # the most of a line's darkness that shows on the sheet's other side
_SLOPES = np.linspace(-0.16, 0.16, 81)  # perspective fans the lines out
_BOWS = (0, -4, 4, -8, 8)  # and a notebook's page curls


@dataclass(frozen=True)
class _Line:
    points: np.ndarray  # x and y in the image, for each strip of the sheet
    colours: np.ndarray  # its darkness at each of them
    width: float
    offset: float  # from the image's centre, across the lines
    coverage: float  # the share of the sheet's width over which it shows

    @cached_property
    def level(self) -> float:
        return float(self.colours.max(axis=1).mean())


def without_ruling(darkness: np.ndarray, sheet: np.ndarray) -> np.ndarray:
    """The same darkness if the paper is plain. Ink that is darker than a line in any channel stays."""
    contrast = brightest_channel(darkness)
    angle = _main_direction(contrast)
    along, across = (_find_lines(darkness, sheet, angle + turn) for turn in (0, 90))
    rules = [_front_ruling(along), _front_ruling(across)]
    rules = [lines if _is_printed(lines, [*along, *across], contrast) else [] for lines in rules]
    if not any(rules):
        return darkness
    margins = [line for line in (across if rules[0] else along) if _is_margin(line)]
    layers = [
        _draw(_both_sides(front, found) if front else margins, darkness.shape)
        for front, found in zip(rules, (along, across), strict=True)
    ]
    limit = cv2.addWeighted(cv2.max(*layers), 1.3, cv2.min(*layers), 0.9, 0)  # crossings are darker
    band = brightest_channel(limit) > 0
    ink = brightest_channel(cv2.subtract(darkness, limit)) > 14
    hidden = band & ~ink
    darkness = darkness * ~hidden[..., None]
    return np.where(hidden[..., None], _bridge(darkness), darkness)


def _main_direction(contrast: np.ndarray) -> float:
    """In degrees, up to a right angle. Faint lines count as much as dark ones."""
    power = abs(np.fft.rfft2(np.minimum(contrast, 40).astype(np.float32))) ** 2
    waves = np.fft.rfftfreq(contrast.shape[1]) + 1j * np.fft.fftfreq(contrast.shape[0])[:, None]
    pitched = (abs(waves) > 1 / 70) & (abs(waves) < 1 / 4)
    waves, power = waves[pitched], power[pitched].astype(float)
    return float(np.degrees(np.angle((waves**4 / abs(waves) ** 2 * power**2).sum())) / 4)


def _find_lines(darkness: np.ndarray, sheet: np.ndarray, angle: float) -> list[_Line]:
    """Long, thin lines that run in about this direction, by a Hough transform of each strip's ridges."""
    height, width = sheet.shape
    cos, sin = abs(np.cos(np.radians(angle))), abs(np.sin(np.radians(angle)))
    strips, rows = int((width * cos + height * sin) / _STRIP) + 1, int(width * sin + height * cos) + 2
    size = (strips * _STRIP, rows)
    turn = cv2.getRotationMatrix2D((width / 2, height / 2), angle, 1)
    turn[:, 2] += (size[0] - width) / 2, (rows - height) / 2
    level = cv2.warpAffine(darkness, turn, size).reshape(rows, strips, _STRIP, 3)
    colours = np.sort(level[:, :, ::2], axis=2, kind="stable")[:, :, 3]  # about the median: crossings vanish
    inside = cv2.warpAffine(sheet, turn, size, flags=cv2.INTER_NEAREST)[:, _STRIP // 2 :: _STRIP] > 0

    profile = colours.max(axis=2)
    relief = cv2.morphologyEx(profile, cv2.MORPH_TOPHAT, np.ones((9, 1), np.uint8))
    smooth = cv2.GaussianBlur(relief.astype(np.float32), (1, 5), 1)
    ridges = (relief >= _FAINTEST) & (smooth >= cv2.dilate(smooth, np.ones((5, 1), np.uint8))) & inside
    ridge_y, ridge_strip = np.nonzero(ridges)
    x = (np.arange(strips) - (strips - 1) / 2) * _STRIP
    shapes = np.array([slope * x + bow * (x / x[-1]) ** 2 for bow in _BOWS for slope in _SLOPES])
    starts = np.rint(ridge_y - shapes[:, ridge_strip]).astype(int).clip(-1, rows) + 1
    starts += (rows + 2) * np.arange(len(shapes))[:, None]
    votes = np.bincount(starts.ravel(), minlength=len(shapes) * (rows + 2)).reshape(len(shapes), -1)[:, 1:-1]
    votes = cv2.filter2D(votes.astype(np.float32), -1, np.array([[0.7, 1, 0.7]]))
    best = votes.max(axis=0)

    lines, free, back = [], np.ones(len(ridge_y), bool), cv2.invertAffineTransform(turn)
    for start in np.argsort(-best, kind="stable")[: np.count_nonzero(best >= 7)]:
        y = start + shapes[votes[:, start].argmax()]
        near = free & (abs(ridge_y - y[ridge_strip]) <= 1.6)
        if len(set(ridge_strip[near])) < 8:
            continue
        for _ in range(2):
            y = np.polyval(np.polyfit(x[ridge_strip[near]], ridge_y[near], 2), x)
            near |= free & (abs(ridge_y - y[ridge_strip]) <= 1.6)
        at_y, at_strip = ridge_y[near], ridge_strip[near]
        chord = inside[np.rint(y).astype(int).clip(0, rows - 1), np.arange(strips)]
        coverage = len(set(at_strip)) / max(chord.sum(), 1)
        if coverage < 0.45:
            continue
        free &= abs(ridge_y - y[ridge_strip]) > 3
        # The colour of its nearest ridges: light and focus vary along a line, and ink covers parts of it.
        nearest = np.argsort(abs(at_strip - np.arange(strips)[:, None]), axis=1, kind="stable")[:, :9]
        own = colours[at_y, at_strip]
        local = np.minimum(np.quantile(own[nearest], 0.7, axis=1), 1.4 * np.median(own, axis=0))
        around = relief[(at_y[:, None] + np.arange(-4, 5)).clip(0, rows - 1), at_strip[:, None]]
        thickness = float(np.median(around.sum(axis=1) / around.max(axis=1)))
        points = np.stack([x + (size[0] - 1) / 2, y, np.ones(strips)], axis=1) @ back.T
        lines.append(_Line(points, local, thickness, float(y[strips // 2]) - rows / 2, coverage))
    return sorted(lines, key=lambda line: line.offset)


def _front_ruling(lines: list[_Line]) -> list[_Line]:
    """The ruling of the sheet's back may show through between these lines, paler and out of step."""
    levels = sorted(line.level for line in lines)
    floors = [level for n, level in enumerate(levels) if not n or np.median(levels[:n]) < _THROUGH * level]
    candidates = (_evenly_spaced([line for line in lines if line.level >= floor]) for floor in floors)
    return max(candidates, key=len, default=[])


def _both_sides(front: list[_Line], found: list[_Line]) -> list[_Line]:
    """The whole ruling, after that of the back: paler lines that keep the same pitch among themselves."""
    pitch = float(np.median(np.diff([line.offset for line in front])))
    palest, taken = _THROUGH * np.median([line.level for line in front]), {line.offset for line in front}
    pale = [line for line in found if line.level < palest and line.offset not in taken]
    offsets = np.array([line.offset for line in pale])
    gaps = abs(offsets[:, None] - offsets) / pitch
    partners = ((gaps > 0.5) & (gaps < 3.5) & (abs(gaps - gaps.round()) < 0.15)).sum(axis=1)
    back = [line for line, count in zip(pale, partners, strict=True) if count]
    return (_completed(back, pitch) if len(back) > 2 else []) + _completed(front, pitch)


def _evenly_spaced(lines: list[_Line]) -> list[_Line]:
    """Those that are in step with two others, more exactly than a hand draws. A horizon is not."""
    offsets = np.array([line.offset for line in lines])
    if len(lines) < _FEWEST:
        return []
    pitch = np.median(np.diff(offsets))
    gaps = abs(offsets[:, None] - offsets)
    kept = set()
    for middle, gap in enumerate(gaps):
        close = np.flatnonzero((gap > 0.7 * pitch) & (gap < 2.4 * pitch))
        for before in close[close < middle]:
            for after in close[close > middle]:
                if abs(gap[before] - gap[after]) <= 1 + 0.03 * gap[after]:
                    kept |= {before, middle, after}
    # Among many lines, a hand puts some in step by chance, but it does not keep one pitch from line to line.
    if len(kept) < max(_FEWEST, 0.7 * len(lines)) or np.median(abs(np.diff(offsets, 2))) > 2:
        return []
    return [lines[index] for index in sorted(kept)]


def _completed(lines: list[_Line], pitch: float) -> list[_Line]:
    """With the lines that must be there too: under ink, or too short to be found in a corner."""
    usual = np.median([line.colours.mean(axis=0) for line in lines], axis=0)
    lines = [replace(line, colours=np.minimum(line.colours, 1.4 * usual)) for line in lines]
    missing = []
    for index, (one, other) in enumerate(pairwise(lines)):
        steps = max(1, round((other.offset - one.offset) / pitch))
        before, after = 4 * (index == 0), 4 * (index == len(lines) - 2)
        for step in (*range(-before, 0), *range(1, steps), *range(steps + 1, steps + 1 + after)):
            points = one.points + (other.points - one.points) * step / steps
            missing.append(replace(one, points=points, width=one.width + 2))
    return missing + lines


def _is_printed(lines: list[_Line], found: list[_Line], contrast: np.ndarray) -> bool:
    """Ruling is thin and pale, and fills the sheet. If it fills only much of it, the drawing is darker."""
    if not lines:
        return False
    level = np.median([line.level for line in lines])
    extent = (lines[-1].offset - lines[0].offset) / min(contrast.shape)
    if level > _DARKEST or np.median([line.width for line in lines]) > 5 or extent < 0.45:
        return False
    if np.median([line.coverage for line in lines]) > 0.8 and extent > 0.6:
        return True
    rest = mask(contrast > 0.5 * level) & ~brightest_channel(mask(_draw(found, (*contrast.shape, 3)) > 0))
    return quantile(contrast, 0.8, rest) > 1.5 * level


def _is_margin(line: _Line) -> bool:
    """A pink line from edge to edge, across the ruling and well off the middle."""
    length = len(line.points) * _STRIP
    red, green, _ = line.colours.mean(axis=0)
    pink = red < 0.6 * green and green < _DARKEST
    return bool(pink and line.coverage > 0.8 and abs(line.offset) > 0.12 * length and line.width <= 5)


def _draw(lines: list[_Line], shape: tuple[int, ...]) -> np.ndarray:
    """Each line as a band of its own darkness, wide enough to cover its blur."""
    bands = np.zeros(shape, np.uint8)
    for line in lines:
        points = np.rint(line.points * 16).astype(int)
        points = np.concatenate([2 * points[:1] - points[1:2], points, 2 * points[-1:] - points[-2:-1]])
        colours = np.concatenate([line.colours, line.colours[-1:]]).clip(min=1)
        for start, end, colour in zip(points.tolist(), points[1:].tolist(), colours.tolist(), strict=False):
            cv2.line(bands, start, end, colour, round(min(line.width, 6)) + 2, shift=4)
    return bands


def _bridge(darkness: np.ndarray) -> np.ndarray:
    """Join strokes across the gaps that the lines leave, by closing along each of several directions."""
    joined = darkness
    for angle in np.linspace(0, np.pi, 8, endpoint=False):
        x, y = round(6 * np.cos(angle)), round(6 * np.sin(angle))
        dash = cv2.line(0 * square(13), (6 - x, 6 - y), (6 + x, 6 + y), 1)
        dash |= dash[::-1, ::-1]
        joined = cv2.max(joined, cv2.morphologyEx(darkness, cv2.MORPH_CLOSE, dash))
    return joined
