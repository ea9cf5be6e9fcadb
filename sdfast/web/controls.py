"""The page's controls and their values, all read off `Request`."""

from collections.abc import Mapping
from typing import Any, get_args

from sdfast.inputs.request import MAX_PROMPT_LENGTH, Request, format_size, limits
from sdfast.server.orders import SETTINGS

_IN_VIEW = ["denoise", "strength", "steps", "guidance", "count", "size", "seed"]  # the rest is folded away
_UNSEEN = ["extend", "keep_colours", "legacy_pictures"]  # the page sets these itself, for one picture
_PLACES = (
    dict.fromkeys(_IN_VIEW, "basic")
    | dict.fromkeys(_UNSEEN)
    | {"prompt": "prompt", "reference_strength": "reference"}
)
_FOLDED_FIRST = [
    *("added_prompt", "negative_prompt", "clip_skip", "sampler", "schedule", "eta", "guidance_rescale"),
    *("variation_strength", "variation_seed"),
]
_SEEDS = ("seed", "variation_seed")  # text, since they have more digits than a number in the page can hold
_LABELS = {
    "count": "Images",
    "size": "Resolution",
    "strength": "Control strength",
    "ink": "Ink of uploads",
    "precision": "Fast precision",
}


def describe_controls() -> list[dict[str, Any]]:
    return [_describe(name) for name in dict.fromkeys(_IN_VIEW + _FOLDED_FIRST + SETTINGS)]


def values_of(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Every setting as its control holds it: those in `fields` validated, the others at their defaults."""
    request = Request(**{**fields, "scribble": "unused"})
    return request.model_dump(include=set(SETTINGS)) | {"size": format_size(request.size)}


def _describe(name: str) -> dict[str, Any]:
    field = Request.model_fields[name]
    control = {
        "name": name,
        "label": _LABELS.get(name, name.replace("_", " ").capitalize()),
        "help": field.description,
        "value": field.default,
        "place": _PLACES.get(name, "advanced"),
    }
    if name in ("size", "extend", *_SEEDS):
        return control | {"kind": "text", "value": str(field.default)}
    if bounds := limits(name):
        low, high = bounds
        step = (
            1 if int in (field.annotation, *get_args(field.annotation)) else 0.01 if high - low <= 2 else 0.1
        )
        return control | {
            "kind": "number" if field.default is None else "slider",  # a slider cannot be left empty
            "min": low,
            "max": high,
            "step": step,
        }
    if field.annotation is bool:
        return control | {"kind": "switch"}
    if field.annotation is str:
        return control | {"kind": "prose", "max": MAX_PROMPT_LENGTH}
    choices = get_args(field.annotation)
    return control | {"kind": "switch" if len(choices) == 2 else "choice", "choices": choices}
