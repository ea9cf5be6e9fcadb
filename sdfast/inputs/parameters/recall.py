"""The settings of an earlier picture: all of sdfast's own, and of another tool's as many as can be had."""

import re
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from sdfast.inputs.parameters.foreign import read_foreign
from sdfast.inputs.parameters.origins import Origin
from sdfast.inputs.parameters.png import read_origins, read_parameters
from sdfast.inputs.parameters.texts import read_texts
from sdfast.inputs.request import Request, RequestError, normalise_choice

_BOOKKEEPING = re.compile(
    r"hash(es)?$|version$|^metadata|^(rng|user|date|generation_mode|rand_device|n_samples|request_type)$",
    re.IGNORECASE,
)
_MAX_LISTED, _MAX_LENGTH = 20, 120


@dataclass(frozen=True)
class Recalled:
    fields: dict[str, Any]  # of a `Request`
    labels: dict[str, str]  # `Model`, and for a picture of sdfast's also `Preset`, `LoRAs` and the like
    foreign: bool = False
    left: dict[str, Any] = field(default_factory=dict)  # the settings that could not be taken
    pictures: dict[str, Origin] = field(default_factory=dict)  # those that it was made from, by their fields
    controls: list[dict[str, Any]] = field(default_factory=list)  # likewise, each with an `Origin` as its map

    @property
    def legacy_pictures(self) -> bool:
        """Whether those pictures were read as `Request.legacy_pictures` says."""
        return "Legacy pictures" in self.labels

    @property
    def notices(self) -> list[str]:
        items = [_describe(name, value) for name, value in self.left.items()]
        if len(items) > _MAX_LISTED:
            items[_MAX_LISTED:] = [f"and {len(items) - _MAX_LISTED} more"]
        return [f"Not taken from the picture: {'; '.join(items)}."] if items else []


def recall(path: Path, with_scribble: bool = False) -> Recalled | None:
    """None for an image with no settings. `with_scribble` is that of `read_parameters`."""
    texts = read_texts(path)
    text = texts.get("parameters", "")
    if ", sdfast: " in text.rstrip().rpartition("\n")[2]:
        fields, pairs = read_parameters(path, with_scribble)
        pictures, controls = read_origins(pairs)
        left = {name: origin.name for name, origin in pictures.items()}
        left |= {f"ControlNet {control['model']}": control["map"].name for control in controls}
        return Recalled(fields, pairs, left=left, pictures=pictures, controls=controls)
    return _sift(*found) if (found := read_foreign(texts)) else None


def _sift(fields: dict[str, Any], others: dict[str, Any]) -> Recalled:
    """Takes each field that is valid beside those before it, so that a bad one costs only itself."""
    model = others.pop("Model", None)
    taken: dict[str, Any] = {}
    left: dict[str, Any] = {}

    def take(name: str, value: Any) -> None:
        try:
            taken[name] = getattr(Request(**taken | {name: value}), name)
        except RequestError:
            left[name.replace("_", " ")] = value

    # A schedule goes with its sampler: alone, it might not suit the one that will run.
    schedule = fields.pop("schedule", "default")
    if "sampler" in fields:
        sampler = fields.pop("sampler")
        with suppress(RequestError):
            named = Request(sampler=_sampler_name(sampler))
            taken |= {"sampler": named.sampler, "schedule": named.schedule}
        if not taken:
            left["sampler"] = sampler
    if normalise_choice(schedule) != "default":
        if taken:
            take("schedule", schedule)
        else:
            left["schedule"] = schedule
    for name, value in fields.items():
        take(name, value)
    left |= {key: value for key, value in others.items() if not _BOOKKEEPING.search(key)}
    return Recalled(taken, {"Model": model} if isinstance(model, str) and model else {}, True, left)


def _sampler_name(sampler: Any) -> str:
    """Without NovelAI's `k_` and ComfyUI's kinds of one sampler. InvokeAI's `_k` is the Karras schedule."""
    name = re.sub(r"^k-|-(gpu|bh2|v3)$", "", str(normalise_choice(sampler)))
    return re.sub(r"-k$", "-karras", name)


def _describe(name: str, value: Any) -> str:
    text = " ".join((name if value is None else f"{name}: {value}").split())
    return text if len(text) <= _MAX_LENGTH else f"{text[:_MAX_LENGTH]}..."
