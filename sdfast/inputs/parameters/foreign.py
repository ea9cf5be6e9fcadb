"""Other tools' settings, under the names of our fields."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from sdfast.errors import SdfastError
from sdfast.inputs.parameters.comfy import read_graph
from sdfast.inputs.parameters.png import KNOWN_KEYS, parse_parameters

Found = tuple[dict[str, Any], dict[str, Any]]  # fields still to be validated, and all else by its own name

# The names in ComfyUI's graph and in other tools' JSON, in lower case and letters alone.
_ALIASES = {
    "prompt": ("prompt", "positive", "positiveprompt"),
    "negative_prompt": ("negativeprompt", "negative", "uc"),
    "seed": ("seed", "noiseseed"),
    "variation_seed": ("variationseed",),
    "variation_strength": ("variationseedstrength",),
    "guidance_rescale": ("cfgrescale", "cfgrescalemultiplier", "guidancerescale"),
    "steps": ("steps", "numinferencesteps"),
    "guidance": ("cfg", "cfgscale", "guidance", "guidancescale"),
    "sampler": ("sampler", "samplername"),
    "schedule": ("scheduler", "schedule", "scheduletype", "noiseschedule"),
    "clip_skip": ("clipskip",),
    "denoise": ("denoise", "denoisingstrength"),
    "width": ("width",),
    "height": ("height",),
    "Model": ("model", "basemodel"),
}
_FIELD_OF = {alias: name for name, aliases in _ALIASES.items() for alias in aliases}
_UNLESS_STATED = {"added_prompt": "", "negative_prompt": "", "count": 1}


def read_foreign(texts: Mapping[str, str]) -> Found | None:
    """From `read_texts`. None if no tool that we know wrote them."""
    readers = (_from_json, _from_automatic1111, _from_invokeai, _from_novelai, _from_comfy)
    return next(filter(None, (read(texts) for read in readers)), None)


def _from_automatic1111(texts: Mapping[str, str]) -> Found | None:
    try:
        fields, pairs = parse_parameters(texts.get("parameters", ""))
    except SdfastError:
        return None
    return fields, {key: value for key, value in pairs.items() if key not in KNOWN_KEYS}


def _from_json(texts: Mapping[str, str]) -> Found | None:
    """Fooocus and SwarmUI."""
    settings = _json_object(texts.get("parameters", ""))
    inner = settings.get("sui_image_params")
    return _by_aliases(inner if isinstance(inner, dict) else settings)


def _from_invokeai(texts: Mapping[str, str]) -> Found | None:
    settings = _json_object(texts.get("invokeai_metadata", ""))
    settings = _renamed(_in_use(settings), scheduler="sampler", strength="denoise")
    if isinstance(model := settings.get("model"), dict):
        settings["model"] = model.get("name", model.get("model_name"))
    if isinstance(skipped := settings.pop("clip_skip", None), int) and skipped:
        settings["clip_skip"] = skipped + 1  # it counts the layers that are left out
    if re.search(r"[\w)](\+|--)+(?!\w)|\)\d", str(settings.get("positive_prompt"))):
        settings["the weights word+ and (word)1.2"] = None
    return _by_aliases(settings)


def _from_novelai(texts: Mapping[str, str]) -> Found | None:
    if not texts.get("Software", "").startswith("NovelAI"):
        return None
    settings = {"prompt": texts.get("Description", "")} | _in_use(_json_object(texts.get("Comment", "")))
    if re.search(r"\{|\d::", str(settings["prompt"])):
        settings["the weights {word} and 1.2::word::"] = None
    return _by_aliases(_renamed(settings, scale="guidance"))


def _from_comfy(texts: Mapping[str, str]) -> Found | None:
    return _by_aliases(read_graph(_json_object(texts.get("prompt", ""))))


def _json_object(text: str) -> dict[str, Any]:
    with suppress(ValueError, RecursionError):
        if isinstance(found := json.loads(text), dict):
            return found
    return {}


def _in_use(settings: Mapping[str, Any]) -> dict[str, Any]:
    """These tools also store each option that is off."""
    return {key: value for key, value in settings.items() if value is not None and value is not False}


def _renamed(settings: Mapping[str, Any], **names: str) -> dict[str, Any]:
    """For names that mean something else in other tools."""
    return {names.get(key, key): value for key, value in settings.items()}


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
