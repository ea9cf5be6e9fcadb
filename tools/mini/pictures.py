"""Paints doodles as soft, lit objects that cast a shadow on a backdrop.

All that a picture shows follows from its strokes and labels, but for the phase of a pattern. That leaves
a small model little to invent.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from tools.mini.fields import SIZE, Fields, cover, slope
from tools.mini.outlines import Doodles, random_doodles
from tools.mini.subjects import COLOURS, MATERIALS

_LIGHT = (-0.45, -0.6, 0.66)  # towards the lamp: left, up and out of the page
_HALFWAY = (-0.3, -0.4, 0.866)  # the normal that mirrors it
_TIMBER = (226, 168, 104)


@dataclass(frozen=True)
class Examples:
    pictures: Tensor  # [count, SIZE, SIZE, 3], bytes
    strokes: Tensor  # [count, SIZE, SIZE], booleans
    inside: Tensor  # the same: where the object is


def random_examples(subjects: Tensor) -> Examples:
    """A new doodle and its picture for each row of labels."""
    f = Fields(len(subjects), subjects.device)
    doodles = random_doodles(f)
    palette = torch.tensor(list(COLOURS.values()), device=f.device) / 255
    colour, backdrop = (palette[subjects[:, column]].T[..., None, None] for column in (0, 1))
    material = {name: subjects[:, 2, None, None] == index for index, name in enumerate(MATERIALS)}

    picture = _backdrop(f, doodles, backdrop).lerp(_object(f, doodles, colour, material), doodles.body)
    pictures = (picture.clamp(0, 1) * 255).round().byte().permute(1, 2, 3, 0).contiguous()
    return Examples(pictures, doodles.strokes, doodles.body > 0.5)


def _backdrop(f: Fields, doodles: Doodles, colour: Tensor) -> Tensor:
    """Colours here and below are [3, count, height, width]."""
    glow = 1 - ((f.x - 0.4 * SIZE) ** 2 + (f.y - 0.3 * SIZE) ** 2) / (0.8 * SIZE) ** 2
    shadow = 0.24 * f.blur(doodles.body, 9, shift=(8, 12)) + 0.14 * f.blur(doodles.body, 2.5, shift=(2, 3))
    return (colour * (0.92 + 0.04 * glow) + 0.06 * glow.clamp(min=0)) * (1 - shadow)


def _object(f: Fields, doodles: Doodles, colour: Tensor, material: dict[str, Tensor]) -> Tensor:
    # Blurs of the silhouette stack up to a cushion, into which the inner strokes are pressed.
    quilt = doodles.body * (1 - doodles.grooves)
    dome = 30 * f.blur(doodles.body, 12) + 56 * f.blur(doodles.body, 28)
    across, down = slope(dome + 4 * f.blur(quilt, 2) + 14 * f.blur(quilt, 5))
    outward = (1 + across**2 + down**2).rsqrt()

    def facing(x: float, y: float, z: float) -> Tensor:
        return ((z - x * across - y * down) * outward).clamp(min=0)

    albedo = _pattern(f, colour, material, dome)
    lit = facing(*_LIGHT)
    shaded = albedo * (0.56 + 0.6 * lit) + 0.05 * lit + 0.12 * (1 - outward) ** 2 * (0.4 + albedo)
    mirrored = facing(*_HALFWAY)
    gloss = 0.55 * cover(0.975 - mirrored, softness=0.025) + 0.3 * mirrored**20
    shine = torch.where(material["glossy"], gloss, 0.07 * mirrored**10)
    shaded = shaded * torch.where(material["glossy"], 0.82 + 0.18 * lit, 1.0)
    return (shaded + shine * (1 - shaded)) * (1 - 0.5 * doodles.grooves)


def _pattern(f: Fields, colour: Tensor, material: dict[str, Tensor], dome: Tensor) -> Tensor:
    """Patterns keep one direction and pitch, and bend over the dome."""
    x, y = f.x + f.uniform(0, SIZE), f.y + f.uniform(0, SIZE) + 0.3 * dome
    pale = colour.mean(dim=0) > 0.65
    accent = torch.where(pale, 0.82 * colour**2, colour + (1 - colour) * (0.2 + 0.45 * colour.amax(dim=0)))

    stripes = cover(((0.45 * x + 0.89 * y) % 28 - 14).abs() - 5)
    dots = cover(torch.hypot((x + y) % 44 - 22, (x - y) % 44 - 22) / math.sqrt(2) - 7)
    painted = colour.lerp(accent, stripes * material["striped"] + dots * material["dotted"])

    rings = (x + 0.2 * dome + 11 * f.noise(44, 90)) * (2 * math.pi / 24)
    grain = (0.5 + 0.5 * (rings + 0.6 * rings.sin()).sin()) ** 2
    timber = torch.tensor(_TIMBER, device=f.device).view(3, 1, 1, 1) / 255
    wood = colour.lerp(timber, 0.08 + 0.14 * colour.amax(dim=0)) * (1.08 - 0.27 * grain)
    return torch.where(material["wooden"], wood, painted)
