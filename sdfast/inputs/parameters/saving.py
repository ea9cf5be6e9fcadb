"""Pictures as files, with or without the texts that say how they were made."""

import io
from collections.abc import Mapping
from pathlib import Path
from typing import Literal

from PIL import Image
from PIL.PngImagePlugin import PngInfo

from sdfast.errors import SdfastError
from sdfast.inputs.files.writing import write_atomically
from sdfast.inputs.parameters.texts import as_exif

Format = Literal["png", "jpeg", "webp"]

SUFFIXES: dict[Format, str] = {"png": ".png", "jpeg": ".jpg", "webp": ".webp"}
_QUALITY = 95
_JPEG_EXIF_BYTES = 65_533
_WEBP_SIDE = 16_383


def format_of(path: Path) -> Format:
    for format, suffix in SUFFIXES.items():
        if path.suffix.lower() in (suffix, f".{format}"):
            return format
    raise SdfastError(f"cannot write {path}: end the name in .png, .jpg or .webp")


def save_picture(image: Image.Image, path: Path, texts: Mapping[str, str]) -> list[str]:
    """Whole or not at all, in the format that its name says. Returns notices."""
    format = format_of(path)
    write_atomically(path, encode_picture(image, format, texts))
    if _fitting(texts, format) == texts:
        return []
    return ["The sketch or the prompts are too long for a JPEG, so the file cannot be made again. A PNG can."]


def encode_picture(image: Image.Image, format: Format, texts: Mapping[str, str]) -> bytes:
    """`texts` are as `picture_texts` or `read_texts` gives them. No other metadata is written."""
    file = io.BytesIO()
    if format == "png":  # the default level of compression takes longer than a picture
        image.save(file, "PNG", pnginfo=png_texts(texts), compress_level=1)
    elif format == "webp":
        if max(image.size) > _WEBP_SIDE:
            raise SdfastError(f"a WebP has at most {_WEBP_SIDE:,} pixels a side: choose PNG or JPEG")
        image.save(file, "WEBP", quality=_QUALITY, exif=as_exif(texts))
    else:
        exif = as_exif(_fitting(texts, format))
        _on_white(image).save(file, "JPEG", quality=_QUALITY, subsampling="4:4:4", exif=exif)
    return file.getvalue()


def png_texts(texts: Mapping[str, str]) -> PngInfo:
    info = PngInfo()
    for key, text in texts.items():
        info.add_text(key, text)
    return info


def _fitting(texts: Mapping[str, str], format: Format) -> dict[str, str]:
    """As many as the format has room for, from the first on."""
    kept = dict(texts)
    while format == "jpeg" and len(as_exif(kept)) > _JPEG_EXIF_BYTES:
        kept.popitem()
    return kept


def _on_white(image: Image.Image) -> Image.Image:
    if image.mode != "RGBA":
        return image
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")
