"""From what a visitor sends to a `Request`, and from a `Result` to what the page shows."""

import base64
import io
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from PIL import Image

from sdfast.engine import Engine, Result
from sdfast.errors import SdfastError
from sdfast.inputs.parameters.png import png_info
from sdfast.inputs.pictures.images import open_image
from sdfast.inputs.request import MAX_SIDE, PICTURES, Request
from sdfast.inputs.sketches.scribble import output_size
from sdfast.sampling.prepared import PreparedRequest
from sdfast.web import limits
from sdfast.web.messages import SettingsError, without_paths
from sdfast.web.worker import Task


@dataclass(frozen=True)
class Pictures:
    """A result, and what made it. It does not hold the engine, which the model cache may want to drop."""

    result: Result
    labels: dict[str, str]
    backend: str | None  # None for the stock pipeline

    def details(self) -> dict[str, Any]:
        result = self.result
        return {
            "seed": result.request.seed,
            "size": result.control.size,
            "steps": result.request.steps,
            "model": self.labels["Model"],
            "backend": self.backend,
            "precision": result.request.precision,
            "milliseconds": sum(result.timings.values()),
            "timings": result.timings,
            "notices": [without_paths(notice) for notice in result.notices],
        }

    def pngs(self) -> Iterator[bytes]:
        """Each image, lossless and with its settings."""
        for index, image in enumerate(self.result.images):
            info = png_info(self.result.request, self.result.control, self.labels, index)
            yield encode(image, "PNG", pnginfo=info, compress_level=1)

    def events(self, draft: bool) -> Iterator[dict[str, Any]]:
        """A JPEG first, since a PNG takes ten times as long. The pen is still moving after a draft."""
        preview = encode(_on_white(self.result.images[0]), "JPEG", quality=90)
        yield {"preview": data_url(preview, "jpeg"), "details": self.details()}
        if not draft:
            yield {"pngs": [data_url(png) for png in self.pngs()], "control": png_url(self.result.control)}


@dataclass
class Generation:
    """The making of a request's pictures, in two halves: the CPU's, and the worker's."""

    engine: Engine
    request: Request
    kernels: bool
    loras: tuple[str, ...] = ()
    _prepared: PreparedRequest | None = None

    def prepare(self) -> None:
        """A prompt is read with its LoRAs in place, and only the worker may change those or load extras."""
        model = self.engine.model
        self.request = within_limits(self.request, self.engine)
        if self.loras == model.loras and not model.extras.lack(self.request):
            self._prepared = self.engine.prepare(self.request)

    def run(self, task: Task) -> Pictures:
        engine = self.engine
        if self.loras != engine.model.loras:  # the job before may have changed them during `prepare`
            self._prepared = None
        use_loras(engine, self.loras, task)
        task.report("Generating")
        prepared = self._prepared or engine.prepare(self.request)
        (result,) = engine.run([prepared], self.kernels, partial(task.report, "Generating"))
        labels = engine.model.labels_for(result.request)
        return Pictures(result, labels, engine.backend.name if self.kernels else None)


def use_loras(engine: Engine, loras: tuple[str, ...], task: Task) -> None:
    """Every job starts with this, on the worker, so none gets the LoRAs of the visitor before."""
    if loras == engine.model.loras:
        return
    task.report("Changing LoRAs")
    try:
        engine.set_loras(loras)
    except SdfastError as error:
        folder = engine.model.folder
        raise SdfastError(folder.without_paths(error) if folder else error) from None


def canvas_request(pictures: Mapping[str, str | None], settings: Mapping[str, Any]) -> Request:
    """The request for the data URLs of the fields in `PICTURES`. The settings cannot name a file."""
    images = {name: _open(name, url) if (url := pictures.get(name)) else None for name in PICTURES}
    return Request(**{**settings, **images, "ink": "dark"})


def _open(name: str, url: str) -> Image.Image:
    try:
        image = Image.open(io.BytesIO(base64.b64decode(url.rpartition(",")[2])), formats=["PNG", "JPEG"])
    except (OSError, ValueError, Image.DecompressionBombError):
        raise SdfastError(f"the {name} did not arrive as a PNG or a JPEG") from None
    if max(image.size) > MAX_SIDE:
        raise SdfastError(f"the {name} is larger than {MAX_SIDE} pixels a side")
    return image


def within_limits(request: Request, engine: Engine) -> Request:
    """The request with its defaults filled in, unless it asks too much."""
    if request.controls:  # they name files and downloads
        raise SdfastError("more ControlNets can be used only from Python, the command line and batch files")
    request = request.with_defaults(engine.model.defaults)
    with open_image(request.pictures.get("image") or request.pictures["scribble"]) as image:
        width, height = image.size if request.mask else output_size(request.size, *image.size)
    if request.count * width * height > limits.MEGAPIXELS * 10**6:
        raise SettingsError(
            f"{request.count} images of {width}x{height} are past the limit of {limits.MEGAPIXELS} million "
            "pixels at a time: ask for fewer or smaller ones",
            ["count", "size"],
        )
    return request


def _on_white(image: Image.Image) -> Image.Image:
    """A picture that was redone in part keeps its opacity, which a JPEG cannot hold."""
    if image.mode == "RGB":
        return image
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")


def encode(image: Image.Image, format: str, **options: Any) -> bytes:
    buffer = io.BytesIO()
    image.save(buffer, format, **options)
    return buffer.getvalue()


def data_url(content: bytes, format: str = "png") -> str:
    return f"data:image/{format};base64,{base64.b64encode(content).decode()}"


def png_url(image: Image.Image) -> str:
    return data_url(encode(image, "PNG", compress_level=1))
