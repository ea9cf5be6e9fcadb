"""From a user's image and mask to what the model works on, and from its work back to their picture."""

import math
from dataclasses import dataclass

import cv2
import numpy as np
from PIL import Image

from sdfast.inputs.pictures.extending import extend
from sdfast.inputs.pictures.images import read_colours
from sdfast.inputs.pictures.masks import fade_greys, read_mask
from sdfast.inputs.pictures.profiles import in_mode
from sdfast.inputs.request import MAX_SIDE, Request
from sdfast.inputs.sketches.scribble import centre, fit, output_size

Size = tuple[int, int]

_MIN_PAINT = 64  # the mean opacity from which a latent counts as painted: a thin stroke covers part of one
_FEATHER = 8  # the width of a mask's soft edge, in the model's pixels
_CONTEXT = 32  # the least that the model sees on each side of a mask, in pixels
_WINDOW_STEP = 64  # windows come in few sizes, since each new one records its own graphs


@dataclass(frozen=True, eq=False)
class Window:
    """The part of a picture that is worked on, around its mask."""

    picture: Image.Image
    box: tuple[int, int, int, int]
    mask: np.ndarray  # of the box: 0 where it stays, and up to 255 where it is redone
    mode: str  # of the user's image, which lacks the margins that are transparent here
    fades_opacity: bool = False  # at the mask's edge, as `Request.legacy_pictures` asks

    @property
    def marked(self) -> np.ndarray:
        """255 where it is redone at all."""
        return cv2.compare(self.mask, 0, cv2.CMP_GT)

    def crop(self, image: Image.Image, size: Size) -> Image.Image:
        """The same part of an image as large as the picture."""
        return image.resize(size, Image.Resampling.BILINEAR, self.box)

    def paste(self, work: Image.Image) -> Image.Image:
        """The picture with the work blended in, inside the mask alone."""
        height, width = self.mask.shape
        depth = cv2.distanceTransform(self.marked, cv2.DIST_L2, 3)
        feather = max(1, min(_FEATHER * width / work.width, depth.max() / 2))  # a thin mask too has a middle
        share = cv2.convertScaleAbs(cv2.min(depth, float(feather)), alpha=255 / feather)
        share = cv2.min(share, fade_greys(self.mask))
        picture, work = self.picture.copy(), work.resize((width, height), Image.Resampling.LANCZOS)
        if picture.mode == "RGBA" and not self.fades_opacity:  # the edge must not fade into a hole
            filled = Image.alpha_composite(work.convert("RGBA"), picture.crop(self.box))
            picture.paste(filled, self.box, Image.fromarray(self.marked))
        picture.paste(work, self.box, Image.fromarray(share))
        return in_mode(picture, self.mode)


@dataclass(frozen=True, eq=False)
class Painting:
    pixels: np.ndarray  # uint8 [height, width, 3], at the size that the model works at
    painted: np.ndarray | None  # a flag for each latent, unless all that the model may change is painted
    levels: np.ndarray | None = None  # the mask at each latent, as a share of `lightest`
    lightest: float = 1.0  # of the mask's greys, where white is 1
    window: Window | None = None

    @property
    def size(self) -> Size:
        return self.pixels.shape[1], self.pixels.shape[0]

    @property
    def picture_size(self) -> Size:
        return self.window.picture.size if self.window else self.size

    @property
    def hole(self) -> np.ndarray | None:
        """A flag for each pixel that is redone, if there is a mask."""
        return None if self.window is None else cv2.resize(self.window.marked, self.size) > 127


def read_painting(request: Request, own_side: int, cell: int) -> Painting:
    """For a model that was trained at `own_side` pixels, and whose latents are `cell` pixels wide."""
    assert request.image is not None
    pixels = read_colours(request.image, legacy=request.legacy_pictures)
    shape = pixels.shape[1], pixels.shape[0]
    if not request.edits_a_part:
        size = output_size(request.size, *shape, "image")
        inner = size if isinstance(request.size, int) else fit(shape, size)
        if inner != size:  # the margins are left to the model
            pixels = centre(_resize(_with_opacity(pixels), inner), size)
        return Painting(*_split(_resize(pixels, size), cell))

    mask = None if request.mask is None else read_mask(request.mask, pixels, request.legacy_pictures)
    mode = "RGBA" if pixels.shape[2] == 4 else "RGB"
    if request.extend or mask is None:
        pixels, mask = extend(_with_opacity(pixels), mask, request.margins)
    most = request.size if isinstance(request.size, int) else min(request.size)
    least = min(own_side, most)
    left, top, right, bottom = box = _box_around(mask, least)
    width, height = right - left, bottom - top
    side = min(max(min(width, height), least), most, MAX_SIDE * min(width, height) // max(width, height))
    size = output_size(side, width, height)
    mask = mask[top:bottom, left:right].copy()
    window = Window(Image.fromarray(pixels), box, mask, mode, request.legacy_pictures and not request.extend)
    colours, painted = _split(_resize(pixels[top:bottom, left:right], size), cell)
    levels, lightest = _cell_levels(mask, size, cell), int(mask.max())
    if painted is not None and painted[levels > 0].all():
        painted = None
    return Painting(colours, painted, levels / lightest, lightest / 255, window)


def _box_around(mask: np.ndarray, least: int) -> tuple[int, int, int, int]:
    """The mask with some of its surroundings, at least `least` pixels each way where the picture allows."""

    def span(start: int, length: int, limit: int) -> tuple[int, int]:
        wanted = math.ceil((length + 2 * max(_CONTEXT, length // 8)) / _WINDOW_STEP) * _WINDOW_STEP
        wanted = min(max(wanted, least), limit)
        first = min(max(start - (wanted - length) // 2, 0), limit - wanted)
        return first, first + wanted

    x, y, width, height = cv2.boundingRect(mask)
    (left, right), (top, bottom) = span(x, width, mask.shape[1]), span(y, height, mask.shape[0])
    return left, top, right, bottom


def _with_opacity(pixels: np.ndarray) -> np.ndarray:
    return pixels if pixels.shape[2] == 4 else cv2.cvtColor(pixels, cv2.COLOR_RGB2RGBA)


def _resize(pixels: np.ndarray, size: Size) -> np.ndarray:
    """Pillow weighs colours by their opacity, and OpenCV is several times as quick."""
    if size == pixels.shape[1::-1]:
        return pixels
    if pixels.shape[2] == 4:
        return np.asarray(Image.fromarray(pixels).resize(size, Image.Resampling.BILINEAR))
    shrinking = size[0] < pixels.shape[1]
    return cv2.resize(pixels, size, interpolation=cv2.INTER_AREA if shrinking else cv2.INTER_CUBIC)


def _cell_means(values: np.ndarray, size: Size, cell: int) -> np.ndarray:
    cells = size[0] // cell, size[1] // cell
    if cells[0] > values.shape[1] or cells[1] > values.shape[0]:
        values = cv2.resize(values, size)
    while values.shape[0] % (2 * cells[1]) == values.shape[1] % (2 * cells[0]) == 0:  # halving is far quicker
        values = cv2.resize(values, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA)
    return cv2.resize(values, cells, interpolation=cv2.INTER_AREA)


def _cell_levels(mask: np.ndarray, size: Size, cell: int) -> np.ndarray:
    """The typical level of each latent's marked pixels, so that one on a hard edge is redone in full."""
    weights = np.square(mask, dtype=np.float32)  # the few greys that smooth such an edge count for little
    sums, totals = (_cell_means(each, size, cell) for each in (weights * mask, weights))
    return np.rint(np.divide(sums, totals, out=np.zeros(sums.shape), where=totals > 0))


def _split(pixels: np.ndarray, cell: int) -> tuple[np.ndarray, np.ndarray | None]:
    """The colours, and the painted area unless all is painted.

    The VAE reads past a dab's edge, so what is transparent takes the colours of the nearest dabs.
    """
    if pixels.shape[2] == 3:
        return np.ascontiguousarray(pixels), None
    size = pixels.shape[1], pixels.shape[0]
    cells = _cell_means(cv2.cvtColor(pixels, cv2.COLOR_RGBA2mRGBA), size, cell)  # weighted by opacity
    painted = cells[..., 3] >= _MIN_PAINT
    colours = cv2.cvtColor(cv2.cvtColor(cells, cv2.COLOR_mRGBA2RGBA), cv2.COLOR_RGBA2RGB)
    if painted.any():
        _, nearest = cv2.distanceTransformWithLabels(
            (~painted).view(np.uint8), cv2.DIST_L2, 3, labelType=cv2.DIST_LABEL_PIXEL
        )
        colours = colours[painted].take(nearest - 1, axis=0)
    ground = cv2.resize(colours, size)
    solid = cv2.compare(cv2.extractChannel(pixels, 3), _MIN_PAINT, cv2.CMP_GE)
    return cv2.copyTo(
        cv2.cvtColor(pixels, cv2.COLOR_RGBA2RGB), solid, ground
    ), None if painted.all() else painted
