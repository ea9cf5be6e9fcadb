"""From a `Result` to the files and facts that a visitor gets."""

import base64
import io
import time
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np
from PIL import Image

from sdfast.engine import Result
from sdfast.inputs.parameters.png import png_info
from sdfast.server.failures import without_paths
from sdfast.server.orders import Format


@dataclass(frozen=True)
class Frame:
    """A job's pictures in one format. It is plain data, so that it can travel between machines."""

    format: Format
    files: list[bytes]
    details: dict[str, Any]


@dataclass(frozen=True)
class Pictures:
    """A result, and what made it. It does not hold the engine, which the model cache may want to drop."""

    result: Result
    labels: list[dict[str, str]]  # of each image
    backend: str | None  # None for the stock pipeline
    batch: int  # the number of pictures that were made together with these, these included
    seconds: dict[str, float]  # the server's own stages

    def frame(self, format: Format, quality: int, with_control_map: bool = False) -> Frame:
        began, result = time.perf_counter(), self.result
        files = [self._encode(index, format, quality) for index in range(len(result.images))]
        control = {"control_map": png_url(result.control)} if with_control_map else {}
        seconds = self.seconds | {"encode": time.perf_counter() - began}
        details = {
            "seed": result.request.seed,
            "seeds": [result.request.seeds(index) for index in range(len(files))],
            "size": result.control.size,
            "steps": result.request.steps,
            "model": self.labels[0]["Model"],
            "preset": self.labels[0].get("Preset"),
            "backend": self.backend,
            "precision": result.request.precision,
            "batch": self.batch,
            "withheld": [index in result.withheld for index in range(len(files))],
            "milliseconds": sum(result.timings.values()),
            "timings": result.timings,
            "server_timings": {stage: 1e3 * each for stage, each in seconds.items()},
            "notices": [without_paths(notice) for notice in result.notices],
        }
        return Frame(format, files, details | control)

    def _encode(self, index: int, format: Format, quality: int) -> bytes:
        result, image = self.result, self.result.images[index]
        if format == "jpeg":
            return _jpeg(image, quality)
        if format == "webp":
            return encode(image, "WEBP", quality=quality)
        info = png_info(result.request, result.control, self.labels[index], index)
        return encode(image, "PNG", pnginfo=info, compress_level=1)


def _jpeg(image: Image.Image, quality: int) -> bytes:
    """By OpenCV, since Pillow would hold the GIL, which the worker needs to feed the GPU."""
    if image.mode != "RGB":  # a picture that was redone in part keeps its opacity, which a JPEG cannot hold
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        image = image.convert("RGB")
    pixels = np.frombuffer(image.tobytes("raw", "RGBX"), np.uint8).reshape(image.height, image.width, 4)
    options = [cv2.IMWRITE_JPEG_QUALITY, quality]
    return cv2.imencode(".jpg", cv2.cvtColor(pixels, cv2.COLOR_RGBA2BGR), options)[1].tobytes()


def encode(image: Image.Image, format: str, **options: Any) -> bytes:
    buffer = io.BytesIO()
    image.save(buffer, format, **options)
    return buffer.getvalue()


def data_url(content: bytes, format: str = "png") -> str:
    return f"data:image/{format};base64,{base64.b64encode(content).decode()}"


def png_url(image: Image.Image) -> str:
    return data_url(encode(image, "PNG", compress_level=1))
