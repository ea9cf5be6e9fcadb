"""A file that was given to the page: a sketch to draw on, or an earlier picture with its settings."""

import tempfile
from pathlib import Path
from typing import Any

from PIL import ImageOps

from sdfast.errors import SdfastError
from sdfast.inputs.images import open_image
from sdfast.inputs.parameters import read_parameters
from sdfast.inputs.request import MAX_SIDE, Request, format_size
from sdfast.inputs.scribble import control_map, output_size
from sdfast.web.controls import values_of
from sdfast.web.pictures import png_url

_CANVAS_SIDE = 512


def read_upload(content: bytes, ink: str) -> dict[str, Any]:
    """`sketch`, black on white for the canvas; or `settings`, `model` and `preset`; or all of them."""
    with tempfile.TemporaryDirectory(prefix="sdfast-") as folder:
        path = Path(folder, "upload")
        path.write_bytes(content)
        try:
            with open_image(path) as image:
                has_settings, size = "parameters" in getattr(image, "text", {}), image.size
            return _earlier_picture(path) if has_settings and ink != "photo" else _sketch(path, size, ink)
        except SdfastError as error:
            raise SdfastError(str(error).replace(str(path), "this file")) from None


def _sketch(path: Path, size: tuple[int, int], ink: str) -> dict[str, Any]:
    too_long = max(size) * _CANVAS_SIDE > min(size) * MAX_SIDE
    canvas = (2 * _CANVAS_SIDE,) * 2 if too_long else _CANVAS_SIDE
    return _for_canvas(Request(scribble=path, size=canvas, ink=ink))


def _earlier_picture(path: Path) -> dict[str, Any]:
    fields, recorded = read_parameters(path)
    values = values_of(fields)
    restored: dict[str, Any] = {
        "settings": {name: values[name] for name in fields.keys() - {"ink"}},
        "model": recorded.get("Model"),
        "preset": recorded.get("Preset"),
    }
    if scribble := read_parameters(path, with_scribble=True)[0].get("scribble"):
        # Kept at its own size, so that the same picture comes out again.
        restored |= _for_canvas(Request(scribble=scribble, size=scribble.size, ink="light"))
        if output_size(Request(scribble=scribble, **fields).size, *scribble.size) != scribble.size:
            restored["settings"]["size"] = format_size(scribble.size)
    return restored


def _for_canvas(request: Request) -> dict[str, Any]:
    control = control_map(request)
    return {"sketch": png_url(ImageOps.invert(control)), "blank": control.getbbox() is None}
