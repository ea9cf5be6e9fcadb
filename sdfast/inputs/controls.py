"""A ControlNet beside the scribble's, such as one for depth or pose, as a request names it."""

import json
import re
from pathlib import Path
from typing import Annotated, Any, Self

from PIL import Image
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, field_validator, model_validator

MAX_CONTROLS = 4
UNION_MODES = ("pose", "depth", "scribble", "lines", "normal", "segment", "tile", "repaint")

_EXAMPLE = "model=NAME,map=FILE,strength=0.8"


def check_picture(value: Any) -> Any:
    if isinstance(value, Image.Image):
        return value
    if isinstance(value, str | Path) and str(value).strip():
        return Path(value)
    raise ValueError("should be a file's path or a PIL image")


class ControlInput(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", arbitrary_types_allowed=True, allow_inf_nan=False)

    model: str = Field(min_length=1)  # a hub id, a path, or a name in the model folder
    map: Annotated[Path | Image.Image, BeforeValidator(check_picture)]  # used as it is
    strength: float = Field(default=1.0, ge=0, le=2)
    start: float = Field(default=0.0, ge=0, le=1)
    end: float = Field(default=1.0, ge=0, le=1)
    mode: int | None = Field(default=None, ge=0)  # of a Union ControlNet

    @field_validator("model", mode="before")
    @classmethod
    def _as_text(cls, value: Any) -> Any:
        return str(value) if isinstance(value, Path | int) else value

    @field_validator("mode", mode="before")
    @classmethod
    def _number_mode(cls, value: Any) -> Any:
        if not isinstance(value, str) or value.isdecimal():
            return value
        if value.lower() not in UNION_MODES:
            raise ValueError(f"should be a number or one of {', '.join(UNION_MODES)}")
        return UNION_MODES.index(value.lower())

    @model_validator(mode="after")
    def _check_range(self) -> Self:
        if self.start >= self.end:
            raise ValueError("should have its start below its end")
        return self


def split_controls(value: Any) -> Any:
    """One or a list, each a mapping or text such as `model=a,map=b.png`. A text may hold several, or JSON."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        try:
            value = json.loads(value)
        except (ValueError, RecursionError):
            raise ValueError(f"should be valid JSON, or as in {_EXAMPLE}") from None
    controls: list[Any] = []
    for item in value if isinstance(value, list | tuple) else [] if value is None else [value]:
        controls += map(_parse, filter(str.strip, _split(item, ";"))) if isinstance(item, str) else [item]
    if len(controls) > MAX_CONTROLS:
        raise ValueError(f"should be at most {MAX_CONTROLS}")
    return controls


def _split(text: str, separator: str) -> list[str]:
    """Only before a key, so that a file's name may hold the separator."""
    return re.split(rf"{separator}(?=\s*(?:\w+\s*=|$))", text)


def _parse(text: str) -> dict[str, str]:
    pairs = [part.partition("=") for part in _split(text, ",") if part.strip()]
    fields = {key.strip().lower(): value.strip() for key, _, value in pairs}
    if not all(equals for _, equals, _ in pairs) or len(fields) < len(pairs):
        raise ValueError(f"should be as in {_EXAMPLE}, with a ; before the next")
    return fields
