"""From the bytes that a visitor sent to pictures that a `Request` takes."""

import io
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from sdfast.errors import SdfastError, about
from sdfast.inputs.pictures.images import FORMATS, MAX_PIXELS, read_colours
from sdfast.inputs.pictures.quirks import decode
from sdfast.inputs.request import MAX_SIDE
from sdfast.server.failures import Failure, failure_of

Picture = Path | Image.Image


class Uploads:
    """One job's pictures. A canvas is decoded in memory, which is quickest.

    Anything else is kept as a file until the job ends. So a large photo takes little room while it waits,
    and an odd or damaged file meets the reader that the command line uses.
    """

    def __init__(self) -> None:
        self._paths: dict[str, Path] = {}
        self._folder: tempfile.TemporaryDirectory[str] | None = None

    def open(self, name: str, content: bytes) -> Picture:
        if image := _decode_canvas(name, content):
            return image
        self._folder = self._folder or tempfile.TemporaryDirectory(
            prefix="sdfast-", ignore_cleanup_errors=True
        )
        path = self._paths[name] = Path(self._folder.name, f"the {name}")  # which is how errors will name it
        path.write_bytes(content)
        return path

    @contextmanager
    def explained(self) -> Iterator[None]:
        """An error about one of the files names its field, and not its path."""
        try:
            with about(*self._paths.values()):
                yield
        except SdfastError as error:
            fields = [_field(name) for name, path in self._paths.items() if str(path) in str(error)]
            if not fields:
                raise
            raise failure_of(error, fields) from None

    def close(self) -> None:
        if self._folder:
            self._folder.cleanup()


def _field(name: str) -> str:
    return "controls" if name.startswith("map") else name


def _decode_canvas(name: str, content: bytes) -> Image.Image | None:
    too_large = f"the {name} has more than {MAX_PIXELS // 10**6} million pixels: shrink it first"
    with suppress(OSError, SyntaxError, ValueError, EOFError, RuntimeError):
        with suppress(Image.DecompressionBombError, Image.DecompressionBombWarning):
            image = Image.open(io.BytesIO(content), formats=FORMATS)
            if image.width * image.height <= MAX_PIXELS:
                is_canvas = image.format in ("PNG", "JPEG") and max(image.size) <= MAX_SIDE
                return decode(image) if is_canvas else None
        raise Failure("too_large", too_large, [_field(name)])
    return None


def transparent_as_mask(image: Picture, mask: Picture | None) -> tuple[Picture, Picture | None]:
    """In OpenAI's edits, what is transparent in the mask, or else in the image, is redone.

    Our masks mark that white, so one with no opacity at all is left as it is.
    """
    colours = read_colours(image)
    marks = colours if mask is None else read_colours(mask)
    if marks.shape[2] == 3:
        return image, mask
    redone = marks[..., 3] < 128
    if not redone.any():
        if mask is None:
            return image, None
        raise SdfastError("the mask has no transparent part: transparent marks what is redone")
    if colours.shape[2] == 4 and colours.shape[:2] == redone.shape:
        image = Image.fromarray(_fill(colours, redone & (colours[..., 3] < 255)))
    return image, Image.fromarray(redone * np.uint8(255))


def _fill(colours: np.ndarray, holes: np.ndarray) -> np.ndarray:
    """The new part fades into the image, so a hole needs the colours around it to leave no seam."""
    if holes.all():
        return cv2.cvtColor(colours, cv2.COLOR_RGBA2RGB)
    _, nearest = cv2.distanceTransformWithLabels(
        holes.view(np.uint8), cv2.DIST_L2, 3, labelType=cv2.DIST_LABEL_PIXEL
    )
    filled = colours[~holes].take(nearest - 1, axis=0)
    filled[holes, 3] = 255
    return filled
