"""Reading users' image files, in any mode, as 8-bit pixels the right way up."""

import io
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import IO

import cv2
import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from sdfast.errors import SdfastError
from sdfast.inputs.pictures.profiles import in_mode, to_srgb
from sdfast.inputs.pictures.quirks import decode, without_long_metadata

FORMATS = ("PNG", "JPEG", "WEBP", "BMP", "TIFF", "GIF", "AVIF")
IMAGE_SUFFIXES = (
    *(".png", ".apng", ".jpg", ".jpeg", ".jpe", ".jfif", ".pjpeg", ".pjp", ".webp", ".bmp", ".dib"),
    *(".tif", ".tiff", ".gif", ".avif", ".heic", ".heif", ".hif"),
)
MAX_PIXELS = 64_000_000
MAX_IMAGE_SIDE = 32_768  # shrinking takes a kernel whose side grows with the image's longest

_BRIGHTEST_HIGHLIGHT = 16  # of a floating-point picture whose white is 1
_HEIF_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1")
_DECODING = threading.Lock()  # a caller's image may still be an open file, which threads cannot share


@contextmanager
def open_image(source: Path | Image.Image) -> Iterator[Image.Image]:
    """Open an image without decoding it. Faults, those of later decoding too, become one-line errors."""
    name = "the image" if isinstance(source, Image.Image) else str(source)
    too_large = SdfastError(f"{name} has more than {MAX_PIXELS // 10**6} million pixels: shrink it first")
    try:
        with ExitStack() as opened:
            if isinstance(source, Image.Image):
                image = source
            else:
                image = _identify(opened.enter_context(open(source, "rb")), name)
                opened.callback(image.close)
            if image.width * image.height > MAX_PIXELS:
                raise too_large
            if max(image.size) > MAX_IMAGE_SIDE:
                raise SdfastError(
                    f"{name} is {image.width}x{image.height}, past the limit of {MAX_IMAGE_SIDE:,} pixels a "
                    "side: crop or shrink it first"
                )
            if image.width * image.height == 0:
                raise SdfastError(f"{name} has no pixels")
            yield image
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise too_large from None
    except UnidentifiedImageError:
        raise SdfastError(f"{name} is not a PNG, JPEG, WebP, BMP, TIFF, GIF, AVIF or HEIC image") from None
    except SdfastError:
        raise
    except (OSError, SyntaxError, ValueError, EOFError, RuntimeError) as error:
        cause = " ".join(str(getattr(error, "strerror", None) or error).split())
        raise SdfastError(f"cannot read {name}: {cause}") from None


def read_size(source: Path | Image.Image) -> tuple[int, int]:
    """The width and height, the right way up."""
    with _upright(source) as image:
        return image.size


def read_pixels(source: Path | Image.Image) -> tuple[np.ndarray, np.ndarray | None]:
    """A sketch's colours, as uint8 [height, width] or [height, width, 3], and its opacity if it has any."""
    with _upright(source) as image:
        if image.mode.startswith(("I", "F")):
            return _deep_to_bytes(image, stretch=True)
        if image.mode in ("1", "L") and not image.has_transparency_data:
            return np.asarray(in_mode(image, "L")), None
        image = in_mode(image, "RGBA" if image.has_transparency_data else "RGB")
        opacity = _plane(image.tobytes("raw", "A"), image) if image.mode == "RGBA" else None
        red = image.tobytes("raw", "R")  # most drawings have no colour, and one band is a third of the work
        if all(image.tobytes("raw", band) == red for band in "GB"):
            return _plane(red, image), opacity
        pixels = np.asarray(image)
        return pixels if opacity is None else cv2.cvtColor(pixels, cv2.COLOR_RGBA2RGB), opacity


def read_colours(source: Path | Image.Image, *, as_data: bool = False, legacy: bool = False) -> np.ndarray:
    """uint8 [height, width, 3] in sRGB, with the opacity as a fourth channel if any pixel is not opaque.

    `as_data` is for masks and maps, whose values no colour profile should change. `legacy` is
    `Request.legacy_pictures`.
    """
    with _upright(source) as image:
        profile = None if as_data or legacy else image.info.get("icc_profile")
        if image.mode.startswith(("I", "F")):
            grey, opacity = _deep_to_bytes(image, stretch=legacy)
            image = Image.fromarray(grey if opacity is None else cv2.merge([grey, opacity]))
        pixels = np.asarray(to_srgb(image, profile))
    opaque = pixels.shape[2] == 4 and cv2.extractChannel(pixels, 3).min() == 255
    return cv2.cvtColor(pixels, cv2.COLOR_RGBA2RGB) if opaque else pixels


@contextmanager
def _upright(source: Path | Image.Image) -> Iterator[Image.Image]:
    with _DECODING if isinstance(source, Image.Image) else nullcontext(), open_image(source) as image:
        image = decode(image)
        turned = image.getexif().get(ExifTags.Base.Orientation, 1) != 1
        yield ImageOps.exif_transpose(image) if turned else image


def _identify(file: IO[bytes], name: str) -> Image.Image:
    if not file.seekable():
        file = io.BytesIO(file.read())
    try:
        return Image.open(without_long_metadata(file), formats=FORMATS)
    except UnidentifiedImageError:
        file.seek(8)
        if file.read(4) not in _HEIF_BRANDS:
            raise
    file.seek(0)
    for decoder in ("pillow_heif", "pi_heif"):  # either may be absent: see pyproject.toml
        if find_spec(decoder):
            return import_module(decoder).HeifImageFile(file)
    raise SdfastError(f"{name} is a HEIC image: save it as a JPEG, or run `pip install pillow-heif`")


def _plane(band: bytes, image: Image.Image) -> np.ndarray:
    return np.frombuffer(band, np.uint8).reshape(image.height, image.width)


def _deep_to_bytes(image: Image.Image, stretch: bool) -> tuple[np.ndarray, np.ndarray | None]:
    """Scale 16-bit, 32-bit and floating-point grey, which Pillow's own conversion clips to white.

    `stretch` is for paper, which is white even if its scanner filled only 10 or 12 of the bits.
    """
    pixels, transparent = np.asarray(image), image.info.get("transparency")
    values = np.nan_to_num(pixels.astype(np.float32), posinf=0).clip(min=0)
    peak = float(values.max())
    if stretch:
        white = 1 if peak <= 1 else max(255, 2 ** int(peak).bit_length() - 1, peak)
    elif image.mode.startswith("I;16"):
        white = 2 ** getattr(image, "tag_v2", {}).get(ExifTags.Base.BitsPerSample, (16,))[0] - 1
    elif image.mode == "F" and peak < _BRIGHTEST_HIGHLIGHT:
        white = 1
    else:  # these modes name no white, and programs fill them with the values of a narrower type
        white = next((most for most in (255, 65535) if peak <= most), peak)
    opacity = None if transparent is None else (pixels != transparent) * np.uint8(255)
    return np.rint(values * (255 / white)).clip(max=255).astype(np.uint8), opacity
