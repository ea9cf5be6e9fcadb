"""Random doodles: a body with limbs and patches, loose shapes, inner strokes, stray lines and gaps."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from tools.mini.fields import SIZE, Fields, cover, slope

_FAR = 1e3


@dataclass(frozen=True)
class Doodles:
    strokes: Tensor  # what was drawn, as booleans
    body: Tensor  # from 0 to 1: the object that the drawing means
    grooves: Tensor  # from 0 to 1: the strokes that lie on the object


@dataclass(frozen=True)
class _Part:
    """Where a shape lies: its centre, its half sizes, and the direction of its length."""

    x: Tensor
    y: Tensor
    length: Tensor
    width: Tensor
    angle: Tensor


def random_doodles(f: Fields) -> Doodles:
    wobble, tremor = f.uniform(0, 2.2) ** 2, f.uniform() ** 3
    x, y = (axis + wobble * f.noise(44) + tremor * f.noise(8) for axis in (f.x, f.y))
    body, lines = _shapes(f, x, y)

    pen = 0.55 + 4.5 * f.uniform() ** 2  # half a stroke's width
    pen = (pen * (1 + f.uniform(0, 0.2) * f.noise(20))).clamp(min=0.55)
    gaps = f.noise(11) > torch.where(f.chance(0.55), f.uniform(0.9, 2.2), _FAR)
    lines = torch.minimum(lines.masked_fill(gaps, _FAR), _inner_strokes(f, body, pen))
    strays = _curves(f, 70, torch.where(f.chance(0.22), f.uniform(0.0, 1.2), _FAR))
    lines = torch.minimum(lines, strays)

    # The object ends just outside the middle of its outline. A line that encloses nothing becomes a wire.
    silhouette = torch.minimum(body - 0.8, strays - pen.clamp(min=1.8))
    grooves = cover(lines - (0.55 * pen + 0.6)) * cover(body + pen + 1.5, softness=3)
    return Doodles(lines < pen, cover(silhouette), grooves)


def _shapes(f: Fields, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """The signed distance to a pile of shapes, and the distance to the lines that draw it."""
    upright = f.chance(0.45)
    length = f.uniform(36, 104) + 26 * f.chance(0.12)
    roam = (SIZE / 2 - length).clamp(min=14) + 44 * f.chance(0.15)  # some run off the page
    centre = [SIZE / 2 + roam * f.uniform(-0.9, 0.9) for _ in range(2)]
    trunk = _Part(centre[0], centre[1], length, length * f.uniform(0.5, 1.1), _angle(f, upright))
    body = _distance(f, trunk, x, y)
    lines = body.abs()

    busy = f.uniform(-0.15, 0.95)
    for place in (_limb, _limb, _limb, _limb, _limb, _patch, _patch, _loose, _loose):
        absent = f.uniform() > (0.3 if place is _loose else busy)
        part = _distance(f, place(f, trunk, upright), x, y).masked_fill(absent, _FAR)
        # A part lies in front of the pile, behind it or joins it; some hands draw through.
        order = f.uniform(0, 0.3 if place is _patch else 1)
        hides, hidden = (order > 0.08) & (order < 0.7), order > 0.35
        lines = torch.minimum(
            torch.where(hides & (part < 0), torch.maximum(lines, -part), lines),
            torch.where(hidden & (body < 0), torch.maximum(part.abs(), -body), part.abs()),
        )
        body = torch.minimum(body, part)
    return body, lines


def _angle(f: Fields, upright: Tensor) -> Tensor:
    turns = f.uniform(0, 4)
    return math.pi / 2 * torch.where(upright, turns.round(), turns)


def _limb(f: Fields, trunk: _Part, upright: Tensor) -> _Part:
    bearing, reach = f.uniform(0, 2 * math.pi), f.uniform(0.85, 1.15)
    along, across = reach * trunk.length * bearing.cos(), reach * trunk.width * bearing.sin()
    x = trunk.x + along * trunk.angle.cos() - across * trunk.angle.sin()
    y = trunk.y + along * trunk.angle.sin() + across * trunk.angle.cos()
    length = trunk.length * f.uniform(0.25, 0.7)
    width = (length * f.uniform(0.2, 0.9)).clamp(min=6)
    return _Part(x, y, length, width, trunk.angle + bearing + f.uniform(-0.6, 0.6))


def _patch(f: Fields, trunk: _Part, upright: Tensor) -> _Part:
    """An eye, a window, a pocket."""
    x, y = (centre + trunk.width * f.uniform(-0.55, 0.55) for centre in (trunk.x, trunk.y))
    length = 2 + trunk.width * f.uniform(0, 0.7) ** 2
    return _Part(x, y, length, length * f.uniform(0.6, 1), _angle(f, upright))


def _loose(f: Fields, trunk: _Part, upright: Tensor) -> _Part:
    length = f.uniform(14, 46)
    x, y = f.uniform(24, SIZE - 24), f.uniform(24, SIZE - 24)
    return _Part(x, y, length, length * f.uniform(0.6, 1), _angle(f, upright))


def _distance(f: Fields, part: _Part, x: Tensor, y: Tensor) -> Tensor:
    """The signed distance, right near the edge, to an ellipse, box, triangle, star, flower or crescent."""
    cos, sin, x, y = part.angle.cos(), part.angle.sin(), x - part.x, y - part.y
    u, v = (x * cos + y * sin) / part.length, (y * cos - x * sin) / part.width
    radius, bearing = torch.hypot(u, v), torch.atan2(v, u)

    power = torch.where(f.chance(0.55), 2.0, 2 + 10 * f.uniform() ** 2)
    rounded = (u.abs() ** power + v.abs() ** power) ** (1 / power) - 1
    sides = f.uniform(2.6, 7).floor().clamp(min=3)
    from_corner = ((bearing + math.pi / sides) % (2 * math.pi / sides) - math.pi / sides).abs()
    facing = math.pi / sides + f.chance(0.4) * (sides > 4) * f.uniform(0.4, 0.7)  # past a polygon's: a star
    pointed = radius * (from_corner - facing).cos() / facing.cos() - 1.2
    lobed = radius - 1 + f.uniform(0.08, 0.3) * (bearing * sides).cos()
    bitten = torch.maximum(rounded, 0.8 - torch.hypot(u - 0.75, v))

    kind = f.uniform()
    level = torch.where(kind < 0.6, rounded, torch.where(kind < 0.82, pointed, lobed))
    level = torch.where(kind > 0.94, bitten, level)
    return level / torch.hypot(*slope(level)).clamp(min=0.6 / torch.maximum(part.length, part.width))


def _inner_strokes(f: Fields, body: Tensor, pen: Tensor) -> Tensor:
    """The distance to long seams, short dashes and, from a fine pen, dense hatching."""
    seams = _curves(f, 60, torch.where(f.chance(0.45), f.uniform(-1.2, 0.8), _FAR))
    dashes = _curves(f, 22, torch.where(f.chance(0.3), f.uniform(0.6, 1.6), _FAR))
    hatched = (f.noise(50) > torch.where(f.chance(0.15), f.uniform(-1, 1), _FAR)) & (pen < 1.6)
    hatching = _curves(f, 5, f.uniform(-1.5, 0.3)).masked_fill(~hatched, _FAR)
    return torch.minimum(torch.minimum(seams, dashes), hatching).masked_fill(body > 0, _FAR)


def _curves(f: Fields, size: float, rarity: Tensor) -> Tensor:
    """The distance to pieces of a noise's contour line. They shorten as `rarity` grows."""
    level, keep = f.noise(size), f.noise(0.8 * size) - rarity
    overshoot = keep.clamp(max=0) / (torch.hypot(*slope(keep)) + 0.3 / size)
    return torch.hypot(level / (torch.hypot(*slope(level)) + 0.05 / size), overshoot)
