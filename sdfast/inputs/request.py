"""The settings of one generation. Flags, batch columns and web controls all derive from `Request`."""

import difflib
import re
import secrets
import unicodedata
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, Self, get_args

from PIL import Image
from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator

from sdfast.errors import SdfastError
from sdfast.inputs.controls import ControlInput, check_picture, split_controls
from sdfast.inputs.margins import Margins
from sdfast.precision import Precision

Sampler = Literal[
    "ddim",
    "unipc",
    "dpmpp-2m",
    "dpmpp-2m-karras",
    "dpmpp-2m-sde",
    "dpmpp-sde",
    "euler",
    "euler-a",
    "lcm",
    "tcd",
]
ScheduleType = Literal["default", "karras", "exponential", "trailing", "beta"]
Ink = Literal["auto", "dark", "light", "photo"]

SAMPLERS: tuple[str, ...] = get_args(Sampler)
SCHEDULES: dict[str, tuple[str, ...]] = dict.fromkeys(SAMPLERS, get_args(ScheduleType)) | {  # by sampler
    "ddim": ("default", "trailing"),
    "unipc": ("default", "karras", "exponential", "trailing"),
    "dpmpp-2m-karras": ("default", "karras"),
    "dpmpp-sde": ("default", "karras", "exponential", "beta"),
    "lcm": ("default",),  # these two are distilled for timesteps of their own
    "tcd": ("default",),
}
MIN_SIDE, MAX_SIDE = 8, 2048
MAX_SEED = 2**64 - 1
MAX_EXACT_INTEGER = 2**53 - 1  # of a float, and so of JavaScript and most readers of JSON
MAX_PROMPT_LENGTH = 5000
MAX_STEPS = 100
PROMPTS = ("prompt", "added_prompt", "negative_prompt")
PICTURES = ("scribble", "image", "mask", "reference")  # the fields that hold a path or a PIL image
FILE_FIELDS = (*PICTURES, "controls")  # all that can name a file
_SEEDS = ("seed", "variation_seed")
_SYNONYMS = {  # other tools' names of schedules
    **dict.fromkeys(("automatic", "uniform", "normal", "ddim-uniform", "native"), "default"),
    **dict.fromkeys(("sgm-uniform", "simple"), "trailing"),
}


class RequestError(SdfastError, ValueError):
    """A setting that is missing, unknown or out of range."""


class Request(BaseModel):
    """What to draw, and how. A field that is left unset takes the model's or the preset's default."""

    model_config = ConfigDict(frozen=True, extra="forbid", arbitrary_types_allowed=True, allow_inf_nan=False)

    scribble: Path | Image.Image | None = Field(
        default=None, description="The drawing: a PNG, JPEG, WebP, BMP or TIFF file."
    )
    prompt: str = Field(
        default="",
        max_length=MAX_PROMPT_LENGTH,
        description="What the picture shows. (word) and (word:1.3) stress a word.",
    )
    added_prompt: str = Field(
        default="best quality, extremely detailed",
        max_length=MAX_PROMPT_LENGTH,
        description="Words appended to the prompt.",
    )
    negative_prompt: str = Field(
        default="longbody, lowres, bad anatomy, bad hands, missing fingers, extra digit, fewer digits, "
        "cropped, worst quality, low quality",
        max_length=MAX_PROMPT_LENGTH,
        description="What the picture should not show.",
    )
    seed: int = Field(default=-1, ge=-1, le=MAX_SEED, description="Seed of the first image; -1 draws one.")
    count: int = Field(default=1, ge=1, le=12, description="Number of images. Each takes the next seed.")
    size: int | tuple[int, int] = Field(
        default=512, description="The short side (512), or width and height (640x512), in pixels."
    )
    steps: int = Field(default=20, ge=1, le=MAX_STEPS, description="Denoising steps.")
    guidance: float = Field(
        default=9.0,
        ge=0,
        le=30,
        description="How closely to follow the prompt; 1 or less turns guidance off.",
    )
    strength: float = Field(default=1.0, ge=0, le=2, description="How closely to follow the scribble.")
    guess_mode: bool = Field(default=False, description="Let the model guess the subject from the scribble.")
    eta: float = Field(default=0.0, ge=0, le=1, description="Fresh noise added at each DDIM or TCD step.")
    sampler: Sampler = Field(default="ddim", description="The sampler.")
    control_start: float = Field(
        default=0.0,
        ge=0,
        le=1,
        description="The share of the steps after which the scribble starts to count.",
    )
    control_end: float = Field(
        default=1.0, ge=0, le=1, description="The share of the steps after which it stops counting."
    )
    ink: Ink = Field(
        default="auto", description="Whether the strokes are dark or light, or a photo to be traced."
    )
    schedule: ScheduleType = Field(default="default", description="How the steps' noise levels are spaced.")
    clip_skip: int | None = Field(
        default=None,
        ge=1,
        le=12,
        description="The text encoder's layer: 1 is the last, 2 the one before. Unset, the model's own.",
    )
    image: Path | Image.Image | None = Field(
        default=None,
        description="A picture or painting to start from. Transparent parts are left to the model.",
    )
    denoise: float = Field(
        default=0.6, ge=0, le=1, description="How far to leave the image: 0 keeps it, and 1 ignores it."
    )
    mask: Path | Image.Image | None = Field(
        default=None, description="White marks the part of the image to redo, and grey redoes it less."
    )
    reference: Path | Image.Image | None = Field(
        default=None, description="A picture to take the style or the subject from."
    )
    reference_strength: float = Field(
        default=0.6, ge=0, le=2, description="How closely to follow the reference."
    )
    controls: tuple[ControlInput, ...] = Field(
        default=(),
        description="Another ControlNet: model=NAME,map=FILE, and any of strength, start, end and mode.",
    )
    precision: Precision = Field(
        default="exact", description="Fast trades some of the picture's detail for speed, on cards that gain."
    )
    variation_seed: int = Field(
        default=-1,
        ge=-1,
        le=MAX_SEED,
        description="Seed of the first variation; -1 draws one. Each image takes the next.",
    )
    variation_strength: float = Field(
        default=0.0, ge=0, le=1, description="How far to vary the seed's picture: 0.1 is close, and 1 is new."
    )
    extend: str = Field(
        default="", description="Pixels to grow the image by: 64 on every side, or left=64,bottom=128."
    )
    guidance_rescale: float = Field(
        default=0.0,
        ge=0,
        le=1,
        description="Undoes the overexposure that guidance causes. 0.7 suits v-prediction models.",
    )
    keep_colours: bool = Field(
        default=False, description="Take only fine detail from the model, and all else from the image."
    )
    legacy_pictures: bool = Field(
        default=False,
        description="Treat the image, the mask and the like as earlier releases did, to repeat their work.",
    )

    def __init__(self, **fields: Any) -> None:
        try:
            super().__init__(**fields)
        except ValidationError as error:
            raise RequestError("; ".join(map(_describe, error.errors()))) from None

    @property
    def full_prompt(self) -> str:
        """The prompt followed by the added prompt."""
        return ", ".join(part for part in (self.prompt, self.added_prompt) if part.strip())

    @property
    def pictures(self) -> dict[str, Path | Image.Image]:
        """Those that were given, by their fields, and then the controls' as `map 1` and so on."""
        own = {name: source for name in PICTURES if (source := getattr(self, name)) is not None}
        return own | {f"map {number}": control.map for number, control in enumerate(self.controls, 1)}

    @property
    def uses_reference(self) -> bool:
        return self.reference is not None and self.reference_strength > 0

    @property
    def margins(self) -> Margins:
        return Margins.parse(self.extend) if self.extend else Margins()

    @property
    def edits_a_part(self) -> bool:
        """Whether the rest of the image stays, at its own size, so that `size` only caps the work."""
        return self.mask is not None or bool(self.extend)

    def seeds(self, index: int) -> dict[str, int]:
        """The seed and the variation seed of one image."""
        counted = "variation_seed" if self.variation_strength else "seed"
        seeds = {"seed": self.seed, "variation_seed": self.variation_seed}
        return seeds | {counted: seeds[counted] + index}

    def alone(self, index: int) -> Self:
        """The request for just one of its images."""
        return self if self.count == 1 and not index else self.replace(**self.seeds(index), count=1)

    def replace(self, **changes: Any) -> Self:
        """A validated copy with some fields changed. The unset ones stay unset."""
        return type(self)(**self._given() | changes)

    def with_defaults(self, defaults: Mapping[str, Any]) -> Self:
        """The request with its unset fields taken from `defaults`, and with seeds that are real ones."""
        fields = overlay(defaults, self._given())
        request = self if fields.keys() == self.model_fields_set else type(self)(**fields)
        used = _SEEDS if request.variation_strength else ("seed",)
        drawn = {name: secrets.randbelow(2**31) for name in used if getattr(request, name) == -1}
        return request.replace(**drawn) if drawn else request

    def _given(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.model_fields_set}

    @model_validator(mode="before")
    @classmethod
    def _split_sampler(cls, fields: Any) -> Any:
        """Takes a sampler and a schedule as one name, such as `DPM++ SDE Karras`."""
        name = normalise_choice(fields.get("sampler")) if isinstance(fields, dict) else None
        if isinstance(name, str) and name not in SAMPLERS:
            sampler, _, schedule = name.replace("sgm-uniform", "trailing").rpartition("-")
            agrees = normalise_choice(fields.get("schedule", schedule)) in ("default", schedule)
            if sampler in SAMPLERS and schedule in get_args(ScheduleType) and agrees:
                return fields | {"sampler": sampler, "schedule": schedule}
        return fields

    @field_validator(*PICTURES, mode="before")
    @classmethod
    def _check_picture(cls, value: Any) -> Any:
        return None if value is None else check_picture(value)

    @field_validator("controls", mode="before")
    @classmethod
    def _split_controls(cls, value: Any) -> Any:
        return split_controls(value)

    @field_validator("size", mode="before")
    @classmethod
    def _parse_size(cls, value: Any) -> int | tuple[int, int]:
        text = "x".join(map(str, value)) if isinstance(value, tuple | list) else str(value)
        match = re.fullmatch(r"\s*(\d{1,9})(?:\.0*)?\s*(?:[xX\u00d7*]\s*(\d{1,9})(?:\.0*)?\s*)?", text)
        if not match:
            raise ValueError("should be the short side, as in 512, or both sides, as in 640x512")
        sides = [int(side) for side in match.groups() if side]
        if not all(MIN_SIDE <= side <= MAX_SIDE for side in sides):
            raise ValueError(f"should be from {MIN_SIDE} to {MAX_SIDE} pixels a side")
        return sides[0] if len(sides) == 1 else (sides[0], sides[1])

    @field_validator("extend", mode="before")
    @classmethod
    def _parse_margins(cls, value: Any) -> str:
        return str(Margins.parse(value))

    @field_validator(*_SEEDS, mode="before")
    @classmethod
    def _check_seed(cls, value: Any) -> Any:
        if isinstance(value, float) and value > MAX_EXACT_INTEGER:
            raise ValueError("has lost its last digits: it should be a whole number or text")
        return value

    @field_validator("clip_skip", mode="before")
    @classmethod
    def _blank_is_unset(cls, value: Any) -> Any:
        return None if isinstance(value, str) and not value.strip() else value

    @field_validator("sampler", "schedule", "ink", "precision", mode="before")
    @classmethod
    def _normalise_choice(cls, value: Any) -> Any:
        return normalise_choice(value)

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if self.mask is not None and self.image is None:
            raise ValueError("a mask needs the image that it marks a part of")
        if self.extend and self.image is None:
            raise ValueError("extend needs the image that it grows")
        if self.control_start >= self.control_end:
            raise ValueError(
                f"control_start ({self.control_start:g}) should be below control_end ({self.control_end:g})"
            )
        for name, last in self.seeds(self.count - 1).items():
            if last > MAX_SEED:
                raise ValueError(f"the last image's seed, {name} + count - 1, should be at most {MAX_SEED}")
        # An unset sampler may yet become the model's.
        if "sampler" in self.model_fields_set and self.schedule not in SCHEDULES[self.sampler]:
            others = ", ".join(name for name in SAMPLERS if self.schedule in SCHEDULES[name])
            raise ValueError(
                f"the {self.sampler} sampler has no {self.schedule} schedule: "
                f"leave the schedule out, or choose one of the samplers {others}"
            )
        return self


def overlay(defaults: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """The fields of both. A default schedule is dropped if the given sampler does not have it."""
    fields = {**defaults, **given}
    if "schedule" in fields:
        # It is made anew, so that it is checked.
        sampler = fields.setdefault("sampler", Request.model_fields["sampler"].default)
        possible = SCHEDULES.get(str(normalise_choice(sampler)), ())
        if "sampler" in given and "schedule" not in given and fields["schedule"] not in possible:
            fields["schedule"] = "default"
    return fields


def normalise_choice(value: Any) -> Any:
    """Take any letter case, and spellings such as `DPM++ 2M Karras`, `euler_ancestral` or `SGM Uniform`."""
    if not isinstance(value, str):
        return value
    name = re.sub(r"[\s_]+", "-", unicodedata.normalize("NFKC", value).strip().lower()).removesuffix(".")
    name = name.replace("++", "pp").replace("ancestral", "a").replace("uni-pc", "unipc")
    return _SYNONYMS.get(name, name)


def format_size(size: int | tuple[int, int]) -> str:
    """A size as users type it."""
    return str(size) if isinstance(size, int) else f"{size[0]}x{size[1]}"


def limits(name: str) -> tuple[float, float] | None:
    """The lowest and highest value of a numeric field of `Request`."""
    metadata = Request.model_fields[name].metadata
    bounds = {key: getattr(rule, key) for rule in metadata for key in ("ge", "le") if hasattr(rule, key)}
    return (bounds["ge"], bounds["le"]) if bounds else None


def _describe(fault: Mapping[str, Any]) -> str:
    """One of pydantic's faults as a short sentence."""
    message = fault["msg"].removeprefix("Value error, ").removeprefix("Input ").removeprefix("String ")
    if not fault["loc"]:
        return message
    name, *inside = map(str, fault["loc"])
    if name == "controls" and inside:
        name = ": ".join([f"control {int(inside[0]) + 1}", *inside[1:2]])
        if fault["type"] == "extra_forbidden":
            return f"{name} is none of {', '.join(ControlInput.model_fields)}"
    if fault["type"] == "missing":
        return f"{name} is missing"
    if fault["type"] == "extra_forbidden":
        close = difflib.get_close_matches(name, Request.model_fields, n=1)
        return f"unknown setting {name!r}" + (f" (did you mean {close[0]}?)" if close else "")
    if fault["type"] == "string_too_long":
        return f"{name} {message}"
    if fault["type"] == "string_unicode":
        return f"{name} is not valid Unicode text"
    if fault["type"].startswith(("int_", "float_")):
        message = "should be a whole number" if fault["type"].startswith("int_") else "should be a number"
    if fault["type"] in ("greater_than_equal", "less_than_equal") and not inside and (bounds := limits(name)):
        message = f"should be from {bounds[0]} to {bounds[1]}"
    given = " ".join(repr(fault["input"]).split())
    return f"{name} {message.partition(', unable to')[0]}, not {given[:60]}"
