"""The settings that every picture carries in its PNG text, in AUTOMATIC1111's `parameters` format."""

import base64
import io
import json
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from PIL import Image
from PIL.PngImagePlugin import PngInfo

from sdfast.errors import SdfastError
from sdfast.inputs.controls import MAX_CONTROLS
from sdfast.inputs.parameters.origins import Origin
from sdfast.inputs.parameters.saving import encode_picture, png_texts
from sdfast.inputs.parameters.texts import SCRIBBLE_KEY, read_texts
from sdfast.inputs.pictures.images import open_image
from sdfast.inputs.prompts.syntax import as_plain_words, as_read
from sdfast.inputs.request import PROMPTS, Request, format_size

_VERSION = 2  # in 1, prompts had no comments, choices or switches, and `legacy_pictures` was always on
_MAX_LENGTH = 200_000  # room for every prompt, repeated as nothing but escapes
_NEGATIVE = "Negative prompt:"
_KEY = re.compile(r"\s*(\w[^:,]{0,100}):\s*")
_SAMPLER_NAMES = {
    "ddim": "DDIM",
    "unipc": "UniPC",
    "dpmpp-2m": "DPM++ 2M",
    "dpmpp-2m-karras": "DPM++ 2M Karras",
    "dpmpp-2m-sde": "DPM++ 2M SDE",
    "dpmpp-sde": "DPM++ SDE",
    "euler": "Euler",
    "euler-a": "Euler a",
    "lcm": "LCM",
    "tcd": "TCD",
}
_SCHEDULE_NAMES = {
    "karras": "Karras",
    "exponential": "Exponential",
    "trailing": "SGM Uniform",
    "beta": "Beta",
}
_FIELDS = {
    "Steps": "steps",
    "Sampler": "sampler",
    "Schedule type": "schedule",
    "Clip skip": "clip_skip",
    "CFG scale": "guidance",
    "CFG rescale": "guidance_rescale",
    "Seed": "seed",
    "Variation seed": "variation_seed",
    "Variation seed strength": "variation_strength",
    "Size": "size",
    "Requested size": "size",
    "Eta DDIM": "eta",
    "Ink": "ink",
    "Precision": "precision",
    "Denoising strength": "denoise",
    "Keep colours": "keep_colours",
    "Reference strength": "reference_strength",
    "Added prompt": "added_prompt",
    "Exact prompt": "prompt",
    "Exact negative prompt": "negative_prompt",
}
_CONTROL_FIELDS = {"Weight": "strength", "Guidance Start": "control_start", "Guidance End": "control_end"}
_PICTURE_KEYS = {"image": "Image", "mask": "Mask", "reference": "Reference"}
_MORE_CONTROL_FIELDS = {
    "Weight": "strength",
    "Guidance Start": "start",
    "Guidance End": "end",
    "Union Mode": "mode",
}
KNOWN_KEYS = {*_FIELDS, "ControlNet 0"}
_GUESS_MODE = "ControlNet is more important"


def picture_texts(
    request: Request, control: Image.Image, model: Mapping[str, str], index: int = 0
) -> dict[str, str]:
    """For image `index` of a result: its settings, and its control map so that it can be remade.

    `request` and `control` are the result's, and `model` is `Model.labels`.
    """
    texts = {"parameters": format_parameters(request, control.size, model, index)}
    if request.scribble is not None:
        texts[SCRIBBLE_KEY] = base64.b64encode(encode_picture(control.convert("1"), "png", {})).decode()
    return texts


def png_info(request: Request, control: Image.Image, model: Mapping[str, str], index: int = 0) -> PngInfo:
    """`picture_texts`, for Pillow's `save`."""
    return png_texts(picture_texts(request, control, model, index))


def format_parameters(
    request: Request, size: tuple[int, int], model: Mapping[str, str], index: int = 0
) -> str:
    """The `parameters` text of image `index`, which is `size` pixels large. It describes that image alone."""
    request = request.alone(index)
    control = {
        "Model": model.get("ControlNet"),
        **{key: getattr(request, name) for key, name in _CONTROL_FIELDS.items()},
        "Control Mode": _GUESS_MODE if request.guess_mode else None,
    }
    pairs = {
        "Steps": request.steps,
        "Sampler": _SAMPLER_NAMES[request.sampler],
        "Schedule type": _SCHEDULE_NAMES.get(request.schedule),
        "CFG scale": repr(request.guidance).removesuffix(".0"),
        "CFG rescale": request.guidance_rescale or None,
        "Seed": request.seed,
        "Size": format_size(size),
        **{key: value for key, value in model.items() if key != "ControlNet"},
        "Variation seed": request.variation_seed if request.variation_strength else None,
        "Variation seed strength": request.variation_strength or None,
        "Denoising strength": None if request.image is None else request.denoise,
        "Keep colours": (request.image is not None and request.keep_colours) or None,
        "Clip skip": request.clip_skip,
        "RNG": "CPU",
        "Eta DDIM": request.eta or None,
        "ControlNet 0": _join(control) if request.scribble is not None or request.controls else None,
        **_other_pictures(request),
        "Requested size": None if request.size == size else format_size(request.size),
        "Ink": None if request.ink == "auto" else request.ink,
        "Precision": None if request.precision == "exact" else request.precision,
        "Legacy pictures": request.legacy_pictures or None,
        "Added prompt": request.added_prompt or None,
        "sdfast": _VERSION,
    }
    chosen = as_read(request)
    negative = [f"{_NEGATIVE} {chosen.negative_prompt}"] if chosen.negative_prompt else []
    head = "\n".join([chosen.full_prompt, *negative])

    # A prompt is repeated in quotes, as it was typed, if the head has lost its choices or its comments, or
    # garbles it: the format has no escapes.
    read, _ = parse_parameters(f"{head}\n{_join(pairs)}")
    for name in ("prompt", "negative_prompt"):
        if read[name] != getattr(request, name):
            pairs[f"Exact {name.replace('_', ' ')}"] = getattr(request, name)
    return f"{head}\n{_join(pairs)}"


def _other_pictures(request: Request) -> dict[str, Any]:
    pairs: dict[str, Any] = {}
    for number, control in enumerate(request.controls, 1):
        settings = {key: getattr(control, name) for key, name in _MORE_CONTROL_FIELDS.items()}
        model = {"Model": Path(control.model).name.removesuffix(".safetensors")}
        pairs[f"ControlNet {number}"] = _join(model | Origin.of(control.map).pairs("Image") | settings)
    for name, key in _PICTURE_KEYS.items():
        if (source := getattr(request, name)) is not None:
            pairs |= Origin.of(source).pairs(key)
    return pairs | {
        "Extend": request.extend or None,  # like the mask, it means nothing without the image
        "Reference strength": None if request.reference is None else request.reference_strength,
    }


def read_origins(pairs: Mapping[str, str]) -> tuple[dict[str, Origin], list[dict[str, Any]]]:
    """From a text of ours: its other pictures by their fields, and its controls, each map an `Origin`."""
    pictures = {name: Origin.read(pairs, key) for name, key in _PICTURE_KEYS.items() if key in pairs}
    units = (_split(pairs.get(f"ControlNet {number + 1}", "")) for number in range(MAX_CONTROLS))
    controls = [
        {"model": unit["Model"], "map": Origin.read(unit, "Image")}
        | {name: unit[key] for key, name in _MORE_CONTROL_FIELDS.items() if key in unit}
        for unit in units
        if unit.keys() >= {"Model", "Image"}
    ]
    return pictures, controls


def parse_parameters(text: str) -> tuple[dict[str, Any], dict[str, str]]:
    """The `Request` fields in a `parameters` text, still to be validated, and its settings as pairs."""
    lines = text[:_MAX_LENGTH].rstrip().split("\n")
    place = next((n for n in reversed(range(len(lines))) if "Steps" in _split(lines[n])), None)
    if place is None:
        raise SdfastError("its parameters do not end in a line such as 'Steps: 20, Sampler: DDIM, ...'")
    head, pairs = "\n".join(lines[:place]), _split(lines[place])
    for line in lines[place + 1 :]:  # extensions add lines, such as Dynamic Prompts' `Template:`
        if key := _KEY.match(line):
            pairs.setdefault(key[1], line[key.end() :])
    if pairs.get("sdfast") not in (None, "1", str(_VERSION)):
        raise SdfastError("its parameters were written by a newer sdfast")
    prompt, _, negative = f"\n{head}".partition(f"\n{_NEGATIVE}")
    added = pairs.get("Added prompt", "")
    prompt = prompt.removeprefix("\n")
    fields: dict[str, Any] = {
        "prompt": "" if prompt == added else prompt.removesuffix(f", {added}" if added else ""),
        "negative_prompt": negative.removeprefix(" "),
        "added_prompt": "",
        "eta": 0.0,
        "guidance_rescale": 0.0,
        "keep_colours": False,
        "variation_seed": -1,
        "variation_strength": 0.0,
        "schedule": "default",
        "clip_skip": None,
        "precision": "exact",
        "count": 1,  # the text describes one image, by that image's own seed
    }
    fields |= {name: pairs[key] for key, name in _FIELDS.items() if key in pairs}
    if pairs.get("sdfast") == "1":
        fields |= {name: as_plain_words(fields[name]) for name in PROMPTS}
        pairs["Legacy pictures"] = "True"
    if "sdfast" not in pairs and (fields.get("sampler"), fields["schedule"]) == ("DPM++ 2M", "Karras"):
        fields["sampler"] = "DPM++ 2M Karras"
    if control := _split(pairs.get("ControlNet 0", "")):
        fields |= {name: control[key] for key, name in _CONTROL_FIELDS.items() if key in control}
        fields["guess_mode"] = control.get("Control Mode") == _GUESS_MODE
        if "Model" in control:
            pairs["ControlNet"] = control["Model"]
    return fields, pairs


def read_parameters(path: Path, with_scribble: bool = False) -> tuple[dict[str, Any], dict[str, str]]:
    """`parse_parameters` of a PNG. `with_scribble` adds its control map as the scribble, if it has one."""
    text = read_texts(path)
    with open_image(path):  # whose errors name the file
        if "parameters" not in text:
            raise SdfastError(f"{path} carries no generation parameters")
        try:
            fields, pairs = parse_parameters(text["parameters"])
        except SdfastError as error:
            raise SdfastError(f"cannot reuse {path}: {error}") from None
        if with_scribble and SCRIBBLE_KEY in text:
            scribble = Image.open(io.BytesIO(base64.b64decode(text[SCRIBBLE_KEY])), formats=["PNG"])
            fields |= {"scribble": scribble, "ink": "light"}
            if "Image" not in pairs:  # which decides the shape, and with a mask the size
                fields["size"] = scribble.size
    return fields, pairs


def _join(pairs: Mapping[str, Any]) -> str:
    return ", ".join(f"{key}: {_quote(str(value))}" for key, value in pairs.items() if value is not None)


def _quote(value: str) -> str:
    plain = value and value == value.strip() and value.isprintable() and not set(value) & set(',:"')
    return value if plain else json.dumps(value, ensure_ascii=False)


def _split(line: str) -> dict[str, str]:
    """`Key: value, ...`, where a value in JSON may hold commas. A piece that has no key is skipped."""
    pairs, start, decoder = {}, 0, json.JSONDecoder()
    line = f"{line},"
    while start < len(line):
        if key := _KEY.match(line, start):
            start = key.end()
            value, end = None, line.index(",", start)
            if line[start] in '"{[':
                with suppress(ValueError, RecursionError):
                    value, end = decoder.raw_decode(line, start)
            pairs[key[1]] = value if isinstance(value, str) else line[start:end].strip()
            start = end
        start = line.index(",", start) + 1
    return pairs
