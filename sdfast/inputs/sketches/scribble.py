"""From a user's drawing to the control map that the ControlNet was trained on: white strokes on black."""

from contextlib import suppress
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from sdfast.errors import SdfastError
from sdfast.inputs.margins import Margins
from sdfast.inputs.parameters.png import read_parameters
from sdfast.inputs.pictures.extending import pad
from sdfast.inputs.pictures.images import open_image, read_pixels, read_size
from sdfast.inputs.pictures.raster import brightest_channel, mask, quantile, resize
from sdfast.inputs.request import MAX_SIDE, MIN_SIDE, Ink, Request, format_size
from sdfast.inputs.sketches.strokes import find_dark_strokes, has_light_ink, trace


def control_map(request: Request, canvas: tuple[int, int] | None = None) -> Image.Image:
    """The request's scribble as white strokes on black, in mode L, at the size of the output.

    `canvas` is that size, where another picture decides it.
    """
    if request.scribble is None:
        return Image.new("L", canvas or output_size(request.size, 1, 1))
    stored = _stored_scribble(request.scribble) if request.ink in ("auto", "photo") else None
    ink: Ink = "light" if stored else request.ink
    pixels, opacity = read_pixels(stored or request.scribble)
    if opacity is not None and opacity.min() < 255:
        pixels, ink = _put_on_paper(pixels, opacity, ink)
    height, width = pixels.shape[:2]
    free = canvas is None and isinstance(request.size, int)
    canvas = canvas or output_size(request.size, width, height)
    margins = margins_of((width, height), canvas, request.margins)
    size = canvas if free else fit((width, height), margins.within(canvas))

    if ink == "photo":
        strokes = trace(resize(pixels, size))
    else:
        if ink == "light" or (ink == "auto" and has_light_ink(pixels)):
            pixels = cv2.bitwise_not(pixels)
        strokes = find_dark_strokes(pixels, size, as_drawn=request.ink == "dark")
    return Image.fromarray(pad(centre(strokes, margins.within(canvas)), margins))


def scribble_notices(request: Request, control: Image.Image) -> list[str]:
    """What a user should know about the control map that their request gave."""
    notices = []
    if request.scribble is not None and request.image is None and control.getbbox() is None:
        notices.append("The scribble is blank, so only the prompt shapes the picture.")
    if not request.edits_a_part and request.size not in (control.size, min(control.size)):
        notices.append(
            f"Sides are multiples of 8: size {format_size(request.size)} gives {format_size(control.size)}."
        )
    return notices


def picture_size(request: Request) -> tuple[int, int]:
    """The width and height of a request's pictures."""
    name = next((name for name in ("image", "scribble", "map 1") if name in request.pictures), None)
    if name is None:
        return output_size(request.size, 1, 1)
    width, height = read_size(request.pictures[name])
    if request.edits_a_part:
        return request.margins.around((width, height))
    return output_size(request.size, width, height, name)


def output_size(
    size: int | tuple[int, int], width: int, height: int, name: str = "scribble"
) -> tuple[int, int]:
    """The picture's width and height, each a multiple of 8, for an input of `width` by `height`."""
    short = min(width, height)
    sides = (width * size / short, height * size / short) if isinstance(size, int) else size
    out_width, out_height = (max(MIN_SIDE, int(side / 8 + 0.5) * 8) for side in sides)
    if max(out_width, out_height) > MAX_SIDE:
        raise SdfastError(
            f"a {width}x{height} {name} at size {size} gives {out_width}x{out_height}, past the limit of "
            f"{MAX_SIDE} pixels a side: lower the size, or give both sides"
        )
    return out_width, out_height


def fit(size: tuple[int, int], canvas: tuple[int, int]) -> tuple[int, int]:
    """The largest size of the same shape inside `canvas`, or all of it if only rounding keeps them apart."""
    scale = min(canvas[0] / size[0], canvas[1] / size[1])
    width, height = (max(1, round(side * scale)) for side in size)
    return canvas if max(canvas[0] - width, canvas[1] - height) <= 8 else (width, height)


def margins_of(size: tuple[int, int], canvas: tuple[int, int], margins: Margins) -> Margins:
    """Those around a scribble or a map on an extended picture: none, unless it was made for the old one."""
    old = margins.within(canvas)
    return margins if size != canvas and fit(size, old) == old else Margins()


def centre(pixels: np.ndarray, canvas: tuple[int, int]) -> np.ndarray:
    """With margins of zeros, up to the canvas's size."""
    spare_x, spare_y = canvas[0] - pixels.shape[1], canvas[1] - pixels.shape[0]
    if not (spare_x or spare_y):
        return pixels
    top, left = spare_y // 2, spare_x // 2
    return cv2.copyMakeBorder(pixels, top, spare_y - top, left, spare_x - left, cv2.BORDER_CONSTANT, value=0)


def _stored_scribble(source: Path | Image.Image) -> Image.Image | None:
    """The scribble inside one of our own pictures, unless the picture has since been cropped or resized."""
    with suppress(SdfastError), open_image(source) as image:
        if image.format == "PNG" and "parameters" in image.info:
            read_pixels(source)  # under its lock, since reading a PNG's text decodes it
        elif image.format not in ("JPEG", "WEBP"):
            return None
        stored = read_parameters(source, with_scribble=True)[0].get("scribble")  # type: ignore[arg-type]
        return stored if stored and stored.size == image.size else None
    return None


def _put_on_paper(pixels: np.ndarray, opacity: np.ndarray, ink: Ink) -> tuple[np.ndarray, Ink]:
    """Fill what is transparent with a colour against which the strokes show, and say which ink that makes."""
    visible = mask(opacity > opacity.max() // 2)
    paper = [quantile(channel, 0.5, visible) for channel in cv2.split(pixels)]
    if not _is_sheet(pixels, visible, paper):
        white_ink = quantile(brightest_channel(cv2.bitwise_not(pixels)), 0.995, visible) < 100
        if ink == "auto":
            ink = "light" if white_ink else "dark"
        paper = [0 if ink == "light" else 255] * len(paper)
    drawing = Image.fromarray(pixels)
    backdrop = Image.new(drawing.mode, drawing.size, tuple(paper))
    backdrop.paste(drawing, mask=Image.fromarray(opacity))
    return np.asarray(backdrop), ink


def _is_sheet(pixels: np.ndarray, visible: np.ndarray, colour: list[int]) -> bool:
    """Whether what is visible is the drawing's own paper, with margins or holes, and not a large sticker."""
    area = cv2.countNonZero(visible)
    if area <= visible.size / 2:
        return False
    marks = mask(brightest_channel(cv2.absdiff(pixels, np.array([*colour, 0.0, 0, 0][:4]))) > 32)
    if not cv2.countNonZero(cv2.min(marks, visible)):
        return area > 0.95 * visible.size
    outline = cv2.convexHull(cv2.findNonZero(cv2.subtract(visible, cv2.erode(visible, None, borderValue=0))))
    width, height = cv2.minAreaRect(outline)[1]
    return bool(min(colour) > 200 or cv2.contourArea(outline) > 0.95 * width * height)
