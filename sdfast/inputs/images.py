"""Reading users' image files, in any mode, as 8-bit pixels the right way up."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import cv2
import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from sdfast.errors import SdfastError

FORMATS = ("PNG", "JPEG", "WEBP", "BMP", "TIFF", "GIF", "AVIF")
IMAGE_SUFFIXES = (
    *(".png", ".apng", ".jpg", ".jpeg", ".jpe", ".jfif", ".pjpeg", ".pjp", ".webp", ".bmp", ".dib"),
    *(".tif", ".tiff", ".gif", ".avif", ".heic", ".heif", ".hif"),
)
MAX_PIXELS = 64_000_000


@contextmanager
def open_image(source: Path | Image.Image) -> Iterator[Image.Image]:
    """Open an image without decoding it. Faults, those of later decoding too, become one-line errors."""
    name = "the image" if isinstance(source, Image.Image) else str(source)
    too_large = SdfastError(f"{name} has more than {MAX_PIXELS // 10**6} million pixels: shrink it first")
    try:
        image = source if isinstance(source, Image.Image) else Image.open(source, formats=FORMATS)
        try:
            if image.width * image.height > MAX_PIXELS:
                raise too_large
            if image.width * image.height == 0:
                raise SdfastError(f"{name} has no pixels")
            yield image
        finally:
            if image is not source:
                image.close()
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise too_large from None
    except UnidentifiedImageError:
        raise SdfastError(f"{name} is not a PNG, JPEG, WebP, BMP, TIFF, GIF or AVIF image") from None
    except SdfastError:
        raise
    except (OSError, SyntaxError, ValueError, EOFError) as error:
        raise SdfastError(f"cannot read {name}: {getattr(error, 'strerror', None) or error}") from None


def read_pixels(source: Path | Image.Image) -> tuple[np.ndarray, np.ndarray | None]:
    """The colours, as uint8 [height, width] or [height, width, 3], and the opacity if there is any."""
    with open_image(source) as image:
        image.load()
        if image.getexif().get(ExifTags.Base.Orientation, 1) != 1:
            image = ImageOps.exif_transpose(image)
        if image.mode.startswith(("I", "F")):
            return _deep_to_bytes(np.asarray(image)), None
        if image.has_transparency_data:
            pixels = np.asarray(image if image.mode == "RGBA" else image.convert("RGBA"))
            return cv2.cvtColor(pixels, cv2.COLOR_RGBA2RGB), cv2.extractChannel(pixels, 3)
        if image.mode == "RGB":  # most drawings have no colour, and one channel is a third of the work
            red = image.tobytes("raw", "R")
            if all(image.tobytes("raw", band) == red for band in "GB"):
                return np.frombuffer(red, np.uint8).reshape(image.height, image.width), None
        mode = "L" if image.mode in ("1", "L") else "RGB"
        return np.asarray(image if image.mode == mode else image.convert(mode)), None


def _deep_to_bytes(pixels: np.ndarray) -> np.ndarray:
    """Scale 16-bit, 32-bit and floating-point grey, which Pillow's own conversion clips to white."""
    values = np.nan_to_num(pixels.astype(np.float32), posinf=0).clip(min=0)
    peak = float(values.max())
    white = 1 if peak <= 1 else max(255, 2 ** int(peak).bit_length() - 1, peak)  # scanners fill 10 to 16 bits
    return np.rint(values * (255 / white)).astype(np.uint8)
