"""Generated photos of sketches on paper, each with the strokes that it should give."""

import io

import cv2
import numpy as np
from PIL import Image

SIDE = 768  # of a photo; drawings are laid out on 512
PEN, BALLPOINT, PENCIL, LIGHT_PENCIL = (35, 35, 40), (45, 55, 150), (125, 125, 130), (200, 200, 203)
BLUE, GREY, GREEN, RED = (150, 185, 235), (185, 185, 185), (160, 210, 175), (240, 140, 150)


class Sheet:
    """Paper to draw on, with marks that multiply as inks do. `expected` gathers the strokes."""

    def __init__(self, seed=0):
        self.random = np.random.default_rng(seed)
        self.light = np.ones((SIDE, SIDE, 3), np.float32)
        self.expected = np.zeros((SIDE, SIDE), np.uint8)

    def mark(self, lines, colour, width, counts=True, within=None):
        cover = np.zeros((SIDE, SIDE), np.uint8)
        points = [np.rint(np.array(line) * SIDE / 512 * 16).astype(np.int32) for line in lines]
        cv2.polylines(cover, points, False, 255, width, cv2.LINE_AA, 4)
        if within is not None:
            area = cv2.fillPoly(np.zeros_like(cover), [np.rint(within * SIDE / 512).astype(np.int32)], 1)
            cover = (cover * area * self.random.uniform(0.6, 1, cover.shape)).astype(np.uint8)
        self.light *= 1 - cover[..., None] / np.float32(255) * (1 - np.float32(colour) / 255)
        if counts:
            self.expected |= cover
        return self

    def blob(self, x=256, y=230, radius=120):
        turn = np.linspace(0, 2 * np.pi, 120)
        reach = radius * (1 + sum(0.08 * np.sin(k * turn + self.random.uniform(0, 6)) for k in (2, 3)))
        return np.stack([x + reach * np.cos(turn), y + reach * np.sin(turn)], axis=1)

    def rule(self, pitch, colour, squared=False, width=1, margin=None):
        steps = np.arange(self.random.uniform(0, pitch), 512, pitch)
        self.mark([[(0, y), (512, y)] for y in steps], colour, width, counts=False)
        if squared:
            self.mark([[(x, 0), (x, 512)] for x in steps], colour, width, counts=False)
        if margin:
            self.mark([[(95, 0), (95, 512)]], margin, width, counts=False)

    def colour_in(self, outline, colour, pitch=6, width=7):
        slant = self.random.uniform(-200, 200)
        rows = np.arange(-200, 712, pitch)
        lines = [[(0, y), (512, y + slant)] for y in rows + self.random.normal(0, 0.8, len(rows))]
        return self.mark(lines, colour, width, counts=False, within=outline)

    def photograph(
        self, tint=(225, 222, 215), tilt=0, lean=0, curl=0, zoom=1.25, table=(70, 50, 35), finger=None,
        shadow=0.3, noise=3, quality=80,
    ):  # fmt: skip
        """The JPEG, and its strokes at 512. Below a zoom of about 1 the table shows."""
        y, x = np.mgrid[:SIDE, :SIDE].astype(np.float32) / SIDE - 0.5
        cos, sin, depth = np.cos(np.radians(tilt)), np.sin(np.radians(tilt)), zoom * (1 + lean * y)
        u, v = (cos * x + sin * y) / depth, (cos * y - sin * x) / depth + curl * x * x
        where = [np.float32((side + 0.5) * SIDE) for side in (u, v)]
        scene = cv2.remap(self.light * np.float32(tint), *where, cv2.INTER_LINEAR)
        expected = cv2.remap(self.expected, *where, cv2.INTER_LINEAR)
        outside = np.maximum(abs(u), abs(v)) - 0.498
        grain = 1 + 0.08 * np.sin(150 * y + 9 * np.sin(7 * x)) * (max(table) - min(table) > 20)
        edge = 1 - 0.35 * np.exp(-outside.clip(0) / 0.004)
        scene[outside > 0] = (np.float32(table) * (grain * edge)[..., None])[outside > 0]
        if finger:
            across = np.hypot((x + 0.4).clip(0), y - 0.3 - 0.3 * (x + 0.4)) / 0.04
            scene *= (1 - 0.3 * np.exp(-3 * (across - 1).clip(0)))[..., None]
            scene[across < 1] = np.float32(finger) * (1 - 0.3 * across[across < 1, None] ** 2)
        hand = 1 / (1 + np.exp((np.hypot(x - 0.3, y - 0.45) - 0.35) / 0.012))
        scene *= ((1 - 0.6 * shadow * (x + 0.5)) * (1 - shadow * hand))[..., None]
        scene = cv2.GaussianBlur(scene, (0, 0), 0.8) + noise * self.random.standard_normal(scene.shape, "f")
        file = io.BytesIO()
        Image.fromarray(scene.clip(0, 255).astype(np.uint8)).save(file, "JPEG", quality=quality)
        return Image.open(file), cv2.resize(expected, (512, 512), interpolation=cv2.INTER_AREA) > 100


def agreement(found, expected, slack=3):
    """The shares of the expected ink that were found, and of the found ink that was expected."""
    near = [
        cv2.dilate(one.astype(np.uint8), np.ones((2 * slack + 1,) * 2, np.uint8)) for one in (found, expected)
    ]
    return near[0][expected].mean(), near[1][found].mean() if found.any() else 0
