"""A file from the page: a sketch to draw on, an earlier picture, a reference, or one to convert."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from PIL import Image, ImageOps

from sdfast.errors import SdfastError
from sdfast.inputs.parameters.png import read_parameters
from sdfast.inputs.parameters.recall import Recalled, recall
from sdfast.inputs.parameters.saving import Format, encode_picture
from sdfast.inputs.parameters.texts import read_texts
from sdfast.inputs.pictures.guides import read_reference
from sdfast.inputs.pictures.images import open_image, read_colours
from sdfast.inputs.request import MAX_EXACT_INTEGER, MAX_SIDE, Request, format_size
from sdfast.inputs.sketches.scribble import control_map, output_size
from sdfast.server.menu import Menu
from sdfast.server.pictures import data_url, encode, png_url
from sdfast.web.controls import values_of

_CANVAS_SIDE = 512
_REFERENCE_SIDE = 336  # an image encoder reads 224
_NOT_IN_THE_FILE = {
    "image": "The file does not hold the image that it was made from, so now it is the paint itself.",
    "reference": "Its reference is not in the file: drop that again.",
}


def read_upload(content: bytes, ink: str, menu: Menu) -> dict[str, Any]:
    """`sketch`, black on white for the canvas; or `settings`, its model's names and `notices`; or both.

    One of sdfast's own has the facts of its `picture`, and is the `paint` too if these cannot remake it.
    """
    with _as_file(content) as path:
        recalled = recall(path)
        if recalled and not recalled.foreign:
            scribble = read_parameters(path, with_scribble=True)[0].get("scribble")
            paint = _as_paint(path) if "image" in recalled.pictures else {}
            return _earlier_picture(recalled, scribble, menu) | paint | {"picture": _facts(path, recalled)}
        if recalled and ink != "photo":
            return _earlier_picture(recalled, None, menu)
        return _sketch(path, ink)


def read_reference_upload(content: bytes) -> dict[str, str]:
    """Small, since it goes with every live frame and every picture of the history."""
    with _as_file(content) as path:
        picture = Image.fromarray(read_reference(path))
    if min(picture.size) > _REFERENCE_SIDE:
        picture = ImageOps.cover(picture, (_REFERENCE_SIDE, _REFERENCE_SIDE))
    return {"reference": data_url(encode(picture, "JPEG", quality=95), "jpeg")}


def converted(content: bytes, format: Format, with_settings: bool) -> dict[str, str]:
    """A picture of the history as the `file` that the user wants."""
    with _as_file(content) as path:
        texts = read_texts(path) if with_settings else {}
        return {"file": data_url(encode_picture(Image.fromarray(read_colours(path)), format, texts), format)}


@contextmanager
def _as_file(content: bytes) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="sdfast-") as folder:
        path = Path(folder, "upload")
        path.write_bytes(content)
        try:
            yield path
        except SdfastError as error:
            raise SdfastError(str(error).replace(str(path), "this file")) from None


def _sketch(path: Path, ink: str) -> dict[str, Any]:
    with open_image(path) as image:
        size = image.size
    too_long = max(size) * _CANVAS_SIDE > min(size) * MAX_SIDE
    canvas = (2 * _CANVAS_SIDE,) * 2 if too_long else _CANVAS_SIDE
    return _for_canvas(Request(scribble=path, size=canvas, ink=ink))


def _earlier_picture(recalled: Recalled, scribble: Image.Image | None, menu: Menu) -> dict[str, Any]:
    fields = dict(recalled.fields)
    if recalled.foreign and "size" in fields:  # it is another drawing's, and would pin the canvas's shape
        recalled = replace(recalled, left={"size": format_size(fields.pop("size"))} | recalled.left)
    left = {name: value for name, value in recalled.left.items() if name not in recalled.pictures}
    notices = [notice for name, notice in _NOT_IN_THE_FILE.items() if name in recalled.pictures]
    notices += replace(recalled, left=left).notices
    values = values_of(fields)
    settings = {name: values[name] for name in fields.keys() - {"ink"}}
    if (seed := values["seed"]) > MAX_EXACT_INTEGER:
        settings["seed"] = seed % 2**32  # all that the noise reads
        notices.append(f"Seed {seed} is too long for a browser: {settings['seed']} gives the same picture.")
    model, loras, missing = menu.recognise(recalled.labels)
    if not recalled.foreign:
        settings |= {"loras": loras} | ({} if "reference" in recalled.pictures else {"reference": None})
    restored = {
        "settings": settings,
        "model": model,
        "preset": recalled.labels.get("Preset"),
        **menu.recognise_parts(recalled.labels),
        "notices": notices + missing,
    }
    if scribble is None:
        return restored
    # Kept at its own size, so that the same picture comes out again.
    if output_size(Request(scribble=scribble, **fields).size, *scribble.size) != scribble.size:
        settings["size"] = format_size(scribble.size)
    return restored | _for_canvas(Request(scribble=scribble, size=scribble.size, ink="light"))


def _facts(path: Path, recalled: Recalled) -> dict[str, Any]:
    with open_image(path) as image:
        facts = {
            "size": image.size,
            "format": str(image.format).lower(),
            "precision": recalled.fields["precision"],
        }
    if backend := recalled.labels.get("Backend"):  # which earlier releases did not record
        return facts | {"backend": None if backend == "stock" else backend}
    return facts


def _as_paint(path: Path) -> dict[str, str]:
    picture = Image.fromarray(read_colours(path))
    picture.thumbnail((MAX_SIDE, MAX_SIDE))
    return {"paint": png_url(picture)}


def _for_canvas(request: Request) -> dict[str, Any]:
    control = control_map(request)
    return {"sketch": png_url(ImageOps.invert(control)), "blank": control.getbbox() is None}
