"""A file that was given to the page: a sketch to draw on, or an earlier picture with its settings."""

import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

from PIL import Image, ImageOps

from sdfast.errors import SdfastError
from sdfast.inputs.images import open_image
from sdfast.inputs.parameters import read_parameters
from sdfast.inputs.recall import Recalled, recall
from sdfast.inputs.request import MAX_EXACT_INTEGER, MAX_SIDE, Request, format_size
from sdfast.inputs.scribble import control_map, output_size
from sdfast.web.controls import values_of
from sdfast.web.menu import Menu
from sdfast.web.pictures import png_url

_CANVAS_SIDE = 512


def read_upload(content: bytes, ink: str, menu: Menu) -> dict[str, Any]:
    """`sketch`, black on white for the canvas; or `settings`, `model`, `preset` and `notices`; or both."""
    with tempfile.TemporaryDirectory(prefix="sdfast-") as folder:
        path = Path(folder, "upload")
        path.write_bytes(content)
        try:
            recalled = recall(path)
            if recalled and not recalled.foreign:
                return _earlier_picture(
                    recalled, read_parameters(path, with_scribble=True)[0].get("scribble"), menu
                )
            if recalled and ink != "photo":
                return _earlier_picture(recalled, None, menu)
            return _sketch(path, ink)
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
    values = values_of(fields)
    settings, notices = {name: values[name] for name in fields.keys() - {"ink"}}, recalled.notices
    if (seed := values["seed"]) > MAX_EXACT_INTEGER:
        settings["seed"] = seed % 2**32  # all that the noise reads
        notices.append(f"Seed {seed} is too long for a browser: {settings['seed']} gives the same picture.")
    model, loras, missing = menu.recognise(recalled.labels)
    if not recalled.foreign:
        settings["loras"] = loras
    restored = {
        "settings": settings,
        "model": model,
        "preset": recalled.labels.get("Preset"),
        "notices": notices + missing,
    }
    if scribble is None:
        return restored
    # Kept at its own size, so that the same picture comes out again.
    if output_size(Request(scribble=scribble, **fields).size, *scribble.size) != scribble.size:
        settings["size"] = format_size(scribble.size)
    return restored | _for_canvas(Request(scribble=scribble, size=scribble.size, ink="light"))


def _for_canvas(request: Request) -> dict[str, Any]:
    control = control_map(request)
    return {"sketch": png_url(ImageOps.invert(control)), "blank": control.getbbox() is None}
