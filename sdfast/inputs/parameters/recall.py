"""The settings of an earlier picture: all of sdfast's own, and of another tool's as many as can be had."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from sdfast.errors import SdfastError
from sdfast.inputs.parameters.comfy import read_graph
from sdfast.inputs.parameters.origins import Origin
from sdfast.inputs.parameters.png import KNOWN_KEYS, parse_parameters, read_origins, read_parameters
from sdfast.inputs.pictures.images import open_image
from sdfast.inputs.request import Request, RequestError, normalise_choice

# The names in ComfyUI's graph and in the JSON of Fooocus and SwarmUI, in lower case and letters alone.
_ALIASES = {
    "prompt": ("prompt", "positive", "positiveprompt"),
    "negative_prompt": ("negativeprompt", "negative"),
    "seed": ("seed", "noiseseed"),
    "steps": ("steps", "numinferencesteps"),
    "guidance": ("cfg", "cfgscale", "guidance", "guidancescale"),
    "sampler": ("sampler", "samplername"),
    "schedule": ("scheduler", "schedule", "scheduletype"),
    "clip_skip": ("clipskip",),
    "denoise": ("denoise", "denoisingstrength"),
    "width": ("width",),
    "height": ("height",),
    "Model": ("model", "basemodel"),
}
_FIELD_OF = {alias: name for name, aliases in _ALIASES.items() for alias in aliases}
_BOOKKEEPING = re.compile(r"hash(es)?$|version$|^(rng|user|date)$|^metadata", re.IGNORECASE)
_UNLESS_STATED = {"added_prompt": "", "negative_prompt": "", "count": 1}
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
    def notices(self) -> list[str]:
        items = [_describe(name, value) for name, value in self.left.items()]
        if len(items) > _MAX_LISTED:
            items[_MAX_LISTED:] = [f"and {len(items) - _MAX_LISTED} more"]
        return [f"Not taken from the picture: {'; '.join(items)}."] if items else []


def recall(path: Path, with_scribble: bool = False) -> Recalled | None:
    """None for an image with no settings. `with_scribble` is that of `read_parameters`."""
    with open_image(path) as image:
        texts = getattr(image, "text", {})
    text = texts.get("parameters", "")
    if ", sdfast: " in text.rstrip().rpartition("\n")[2]:
        fields, pairs = read_parameters(path, with_scribble)
        pictures, controls = read_origins(pairs)
        left = {name: origin.name for name, origin in pictures.items()}
        left |= {f"ControlNet {control['model']}": control["map"].name for control in controls}
        return Recalled(fields, pairs, left=left, pictures=pictures, controls=controls)
    for read, source in ((_from_json, text), (_from_automatic1111, text), (_from_comfy, texts.get("prompt"))):
        if source and (found := read(source)):
            return _sift(*found)
    return None


Found = tuple[dict[str, Any], dict[str, Any]]  # fields still to be validated, and all else by its own name


def _from_automatic1111(text: str) -> Found | None:
    try:
        fields, pairs = parse_parameters(text)
    except SdfastError:
        return None
    return fields, {key: value for key, value in pairs.items() if key not in KNOWN_KEYS}


def _from_json(text: str) -> Found | None:
    settings = _json_object(text)
    inner = settings.get("sui_image_params")
    return _by_aliases(inner if isinstance(inner, dict) else settings)


def _from_comfy(text: str) -> Found | None:
    return _by_aliases(read_graph(_json_object(text)))


def _json_object(text: str) -> dict[str, Any]:
    with suppress(ValueError, RecursionError):
        if isinstance(found := json.loads(text), dict):
            return found
    return {}


def _by_aliases(settings: Mapping[str, Any]) -> Found | None:
    fields, others = {}, {}
    for key, value in settings.items():
        if name := _FIELD_OF.get(re.sub(r"[^a-z]", "", key.lower())):
            fields[name] = value
        elif value not in ("", [], {}):
            others[key] = value
    if "Model" in fields:
        others["Model"] = fields.pop("Model")
    width, height = fields.pop("width", None), fields.pop("height", None)
    if not fields:
        return None
    return _UNLESS_STATED | fields | ({"size": f"{width}x{height}"} if width and height else {}), others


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
            name = re.sub(
                r"-(gpu|bh2)$", "", str(normalise_choice(sampler))
            )  # ComfyUI's kinds of one sampler
            named = Request(sampler=name)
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


def _describe(name: str, value: Any) -> str:
    text = " ".join((name if value is None else f"{name}: {value}").split())
    return text if len(text) <= _MAX_LENGTH else f"{text[:_MAX_LENGTH]}..."
