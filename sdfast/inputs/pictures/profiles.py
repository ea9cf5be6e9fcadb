"""Colour profiles. Models are trained on sRGB, and a phone's photo is in Display P3."""

import io
from contextlib import suppress
from functools import lru_cache

import numpy as np
from PIL import Image, ImageCms

_SRGB = ImageCms.createProfile("sRGB")
_LEVELS = np.array([0, 40, 90, 150, 210, 255], np.uint8)


def to_srgb(image: Image.Image, profile: bytes | None) -> Image.Image:
    """In mode RGB, or RGBA if it has transparency. As in viewers, a profile that is unfit is passed over."""
    plain = in_mode(image, "RGBA" if image.has_transparency_data else "RGB")
    mode = "CMYK" if image.mode == "CMYK" else "L" if Image.getmodebase(image.mode) == "L" else "RGB"
    # Editors attach an RGB profile to a grey picture, too.
    transform = profile and (_transform(profile, mode) or _transform(profile, "RGB"))
    if not transform:
        return plain
    converted = transform.apply(in_mode(image if image.mode == "CMYK" else plain, transform.input_mode))
    if plain.mode == "RGBA":
        converted.putalpha(plain.getchannel("A"))
    return converted


def in_mode(image: Image.Image, mode: str) -> Image.Image:
    return image if image.mode == mode else image.convert(mode)


@lru_cache(maxsize=8)
def _transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """None also for the many spellings of sRGB itself, whose rounding would change pixels for nothing."""
    with suppress(ImageCms.PyCMSError, OSError):
        transform = ImageCms.buildTransform(io.BytesIO(profile), _SRGB, mode, "RGB")
        colours = np.stack(np.meshgrid(*[_LEVELS] * 3), axis=-1).reshape(1, -1, 3)
        probe = Image.fromarray(colours).convert(mode)
        change = np.asarray(transform.apply(probe), int) - np.asarray(probe.convert("RGB"))
        return transform if abs(change).max() > 1 else None
    return None
