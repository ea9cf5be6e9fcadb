"""The texts in which tools store a picture's settings."""

from contextlib import suppress
from pathlib import Path

from PIL import ExifTags, Image

from sdfast.inputs.pictures.images import open_image


def read_texts(path: Path) -> dict[str, str]:
    """A PNG's texts by their keys. In other formats `parameters` is EXIF's comment."""
    with open_image(path) as image:
        comment = _user_comment(image)
        return ({"parameters": comment} if comment else {}) | getattr(image, "text", {})


def _user_comment(image: Image.Image) -> str:
    """Its first eight bytes name its encoding, but not the order of UTF-16's bytes."""
    with suppress(SyntaxError):  # damaged EXIF leaves the picture itself readable
        comment = image.getexif().get_ifd(ExifTags.IFD.Exif).get(ExifTags.Base.UserComment)
        if isinstance(comment, str):
            return comment
        if isinstance(comment, bytes):
            name, content = comment[:8], comment[8:]
            # Most characters are ASCII, whose high byte is zero.
            wide = "utf-16-le" if content[1::2].count(0) > content[::2].count(0) else "utf-16-be"
            return content.decode(wide if name == b"UNICODE\0" else "utf-8", "replace").strip("\0\ufeff")
    return ""
