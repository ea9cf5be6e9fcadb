"""Files that viewers show and Pillow refuses or misreads, mended without its process-wide switches."""

import io
import struct
import zlib
from contextlib import suppress
from typing import IO

from PIL import Image, ImageFile, PngImagePlugin

_PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_JPEG_END = b"\xff\xd9"
_GREY_STEPS = {"L;2": 85, "L;4": 17}


def without_long_metadata(file: IO[bytes]) -> IO[bytes]:
    """The file, less any PNG chunk that inflates past Pillow's limit, as an editor's XMP history can."""
    long = []
    if file.read(8) == _PNG_SIGNATURE:
        while len(header := file.read(8)) == 8 and header[4:].isalpha() and header[4:] != b"IEND":
            start, (length, kind) = file.tell() - 8, struct.unpack(">I4s", header)
            if kind in (b"zTXt", b"iTXt", b"iCCP") and _inflates_too_far(kind, file.read(length)):
                long.append((start, start + length + 12))
            file.seek(start + length + 12)
    file.seek(0)
    if not long:
        return file
    content = bytearray(file.read())
    for start, end in reversed(long):
        del content[start:end]
    return io.BytesIO(content)


def decode(image: Image.Image) -> Image.Image:
    """The image with its pixels loaded, which is the same object unless its file had to be mended."""
    if not isinstance(image, ImageFile.ImageFile) or not image.tile:
        image.load()
        return image
    if image.fp is None:
        raise OSError("its file was closed before its pixels were read")
    if image.format == "PNG" and "transparency" in image.info:
        image.info["transparency"] = _in_8_bits(image.info["transparency"], str(image.tile[0].args))
    # Given a name, Pillow maps a turned TIFF with swapped sides.
    filename, image.filename = (
        image.filename,
        "",
    )
    try:
        image.load()
    except OSError:
        if image.format not in ("JPEG", "MPO") or not image.fp or not (whole := _with_end_marker(image.fp)):
            raise
        return whole
    finally:
        image.filename = filename
    return image


def _inflates_too_far(kind: bytes, chunk: bytes) -> bool:
    body = chunk.partition(b"\0")[2]
    if kind == b"iTXt" and body[:1] != b"\1":
        return False
    stream = body[2:].split(b"\0", 2)[-1] if kind == b"iTXt" else body[1:]
    inflater = zlib.decompressobj()
    with suppress(zlib.error):
        inflater.decompress(stream, PngImagePlugin.MAX_TEXT_CHUNK)
    return bool(inflater.unconsumed_tail)


def _in_8_bits(transparent: int | bytes | tuple[int, ...], stored_as: str) -> int | bytes | tuple[int, ...]:
    """Pillow scales a PNG's pixels to 8 bits, but not the colour that stands for transparency."""
    if isinstance(transparent, tuple) and stored_as == "RGB;16B":
        return tuple(level >> 8 for level in transparent)
    if isinstance(transparent, int) and transparent < 16:
        return transparent * _GREY_STEPS.get(stored_as, 1)
    return transparent


def _with_end_marker(file: IO[bytes]) -> Image.Image | None:
    """A JPEG that lacks nothing else. One that was cut short shows it by decoding what is put after it."""
    file.seek(0)
    content = file.read().removesuffix(_JPEG_END[:1])
    one, other = (
        Image.open(io.BytesIO(content + filler * 64 + _JPEG_END), formats=["JPEG"])
        for filler in (b"\0", b"Z")
    )
    return one if one.tobytes() == other.tobytes() else None
