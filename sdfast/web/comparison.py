"""The latency panel: `sdfast bench breakdown`, on the visitor's drawing."""

from collections.abc import Iterator, Mapping
from typing import Any

from PIL import Image, ImageChops

from sdfast.bench.breakdown import Breakdown
from sdfast.bench.report import FAST, Measurement
from sdfast.inputs.parameters.png import picture_texts
from sdfast.inputs.parameters.saving import encode_picture
from sdfast.inputs.request import Request
from sdfast.server.pictures import data_url, png_url

_GAIN = 16  # rounding differences would look like none at all


def comparison_events(
    found: Breakdown, request: Request, control: Image.Image, labels: Mapping[str, str]
) -> Iterator[dict[str, Any]]:
    def png(side: Measurement) -> str:
        """With its settings, and what ran."""
        own = request.replace(precision="fast" if side.side == FAST else "exact")
        texts = picture_texts(own, control, {**labels, "Backend": side.backend or "stock"})
        return data_url(encode_picture(side.images[0], "png", texts))

    stock, *others = found.comparisons[0].measurements
    pictures = [png(stock)]
    for side in others:
        difference = ImageChops.difference(stock.images[0], side.images[0])
        pictures += [png(side), png_url(difference.point(lambda value: _GAIN * value))]
    yield {"report": found.to_json(), "pictures": pictures, "gain": _GAIN}
