"""From a user's drawing to the control map that the ControlNet was trained on: white strokes on black."""

import cv2
import numpy as np
from PIL import Image

from sdfast.errors import SdfastError
from sdfast.inputs.images import read_pixels
from sdfast.inputs.request import MAX_SIDE, MIN_SIDE, Request, format_size
from sdfast.inputs.strokes import (
    brightest_channel,
    find_dark_strokes,
    has_light_ink,
    quantile,
    resize,
    resize_keeping_lines,
    trace,
)


def control_map(request: Request) -> Image.Image:
    """The request's scribble as white strokes on black, in mode L, at the size of the output."""
    pixels, opacity = read_pixels(request.scribble)
    if opacity is not None:
        pixels = _put_on_paper(pixels, opacity, request.ink)
    height, width = pixels.shape[:2]
    canvas = output_size(request.size, width, height)
    size = canvas if isinstance(request.size, int) else _fit((width, height), canvas)

    if request.ink == "photo":
        strokes = trace(resize(pixels, size))
    else:
        if request.ink == "light" or (request.ink == "auto" and has_light_ink(pixels)):
            pixels = cv2.bitwise_not(pixels)
        strokes = find_dark_strokes(resize_keeping_lines(pixels, size))

    if size != canvas:
        top, left = (canvas[1] - size[1]) // 2, (canvas[0] - size[0]) // 2
        bottom, right = canvas[1] - size[1] - top, canvas[0] - size[0] - left
        strokes = cv2.copyMakeBorder(strokes, top, bottom, left, right, cv2.BORDER_CONSTANT, value=0)
    return Image.fromarray(strokes)


def scribble_notices(request: Request, control: Image.Image) -> list[str]:
    """What a user should know about the control map that their request gave."""
    notices = []
    if control.getbbox() is None:
        notices.append("The scribble is blank, so only the prompt shapes the picture.")
    if request.size not in (control.size, min(control.size)):
        notices.append(
            f"Sides are multiples of 8: size {format_size(request.size)} gives {format_size(control.size)}."
        )
    return notices


def output_size(size: int | tuple[int, int], width: int, height: int) -> tuple[int, int]:
    """The picture's width and height, each a multiple of 8, for a scribble of `width` by `height`."""
    short = min(width, height)
    sides = (width * size / short, height * size / short) if isinstance(size, int) else size
    out_width, out_height = (max(MIN_SIDE, int(side / 8 + 0.5) * 8) for side in sides)
    if max(out_width, out_height) > MAX_SIDE:
        raise SdfastError(
            f"a {width}x{height} scribble at size {size} gives {out_width}x{out_height}, past the limit of "
            f"{MAX_SIDE} pixels a side: lower the size, or give both sides"
        )
    return out_width, out_height


def _fit(size: tuple[int, int], canvas: tuple[int, int]) -> tuple[int, int]:
    """The largest size of the same shape inside `canvas`, or all of it if only rounding keeps them apart."""
    scale = min(canvas[0] / size[0], canvas[1] / size[1])
    width, height = (max(1, round(side * scale)) for side in size)
    return canvas if max(canvas[0] - width, canvas[1] - height) <= 8 else (width, height)


def _put_on_paper(pixels: np.ndarray, opacity: np.ndarray, ink: str) -> np.ndarray:
    """Fill what is transparent with a colour against which the strokes show."""
    if opacity.min() == 255:
        return pixels
    visible = cv2.compare(opacity, int(opacity.max()) // 2, cv2.CMP_GT)
    if cv2.countNonZero(visible) > visible.size / 2:  # the drawing has paper of its own
        paper = [quantile(channel, 0.5, visible) for channel in cv2.split(pixels)]
    else:
        white_ink = quantile(brightest_channel(cv2.bitwise_not(pixels)), 0.995, visible) < 100
        paper = [0 if ink == "light" or (ink == "auto" and white_ink) else 255] * 3
    backdrop = Image.new("RGB", opacity.shape[::-1], tuple(paper))
    backdrop.paste(Image.fromarray(pixels), mask=Image.fromarray(opacity))
    return np.asarray(backdrop)
