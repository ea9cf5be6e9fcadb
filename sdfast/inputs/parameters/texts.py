"""The texts in which tools store a picture's settings: a PNG's own, and in other formats EXIF's."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from PIL import ExifTags, Image

from sdfast.inputs.pictures.images import open_image

SCRIBBLE_KEY = "sdfast-scribble"  # the control map, as a base64 PNG
_UNICODE = b"UNICODE\0"
_OUR_NOTE = f"{SCRIBBLE_KEY}\0".encode()  # a maker's note begins with whose it is


def read_texts(source: Path | Image.Image) -> dict[str, str]:
    """By their keys in a PNG."""
    with open_image(source) as image:
        return _from_exif(image) | getattr(image, "text", {})


def as_exif(texts: Mapping[str, str]) -> bytes:
    """`parameters` is the user's comment, as AUTOMATIC1111 writes it."""
    tags = {}
    if "parameters" in texts:
        tags[ExifTags.Base.UserComment] = _UNICODE + texts["parameters"].encode("utf-16-be", "replace")
    if SCRIBBLE_KEY in texts:
        tags[ExifTags.Base.MakerNote] = _OUR_NOTE + texts[SCRIBBLE_KEY].encode()
    exif = Image.Exif()
    exif[ExifTags.IFD.Exif] = tags
    return exif.tobytes() if tags else b""


def _from_exif(image: Image.Image) -> dict[str, str]:
    texts = {}
    with suppress(SyntaxError):  # damaged EXIF leaves the picture itself readable
        tags = image.getexif().get_ifd(ExifTags.IFD.Exif)
        comment, note = tags.get(ExifTags.Base.UserComment), tags.get(ExifTags.Base.MakerNote)
        if isinstance(comment, bytes):
            comment = _decode(comment)
        if comment and isinstance(comment, str):
            texts["parameters"] = comment
        if isinstance(note, bytes) and note.startswith(_OUR_NOTE):
            texts[SCRIBBLE_KEY] = note.removeprefix(_OUR_NOTE).decode(errors="replace")
    return texts


def _decode(comment: bytes) -> str:
    """Its first eight bytes name its encoding, but not the order of UTF-16's bytes."""
    name, content = comment[:8], comment[8:]
    # Most characters are ASCII, whose high byte is zero.
    wide = "utf-16-le" if content[1::2].count(0) > content[::2].count(0) else "utf-16-be"
    return content.decode(wide if name == _UNICODE else "utf-8", "replace").strip("\0\ufeff")
