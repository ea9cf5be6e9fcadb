"""What a visitor asks for. Every route translates its own form into an `Order`."""

import base64
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, WithJsonSchema

from sdfast.errors import SdfastError
from sdfast.inputs.controls import MAX_CONTROLS
from sdfast.inputs.request import FILE_FIELDS, PICTURES, Request
from sdfast.models.lora import split_weight
from sdfast.server import limits
from sdfast.server.failures import Failure, failure_of

SETTINGS = [name for name in Request.model_fields if name not in FILE_FIELDS]

Format = Literal["png", "jpeg", "webp"]


def _read_upload(value: Any) -> bytes:
    """A picture comes whole. Text is never taken for a path or a URL."""
    if isinstance(value, bytes):
        return value
    try:
        text = value.partition(",")[2] if value.startswith("data:") else value
        return base64.b64decode("".join(text.split()), validate=True)
    except (AttributeError, ValueError):
        raise ValueError("should be an uploaded file, base64 or a data URL") from None


def _read_lora(value: Any) -> Any:
    try:
        return (
            dict(zip(("name", "strength"), split_weight(value), strict=True))
            if isinstance(value, str)
            else value
        )
    except SdfastError:
        raise ValueError(
            f"should have a strength from {-limits.LORA_STRENGTH} to {limits.LORA_STRENGTH}"
        ) from None


Upload = Annotated[
    bytes,
    BeforeValidator(_read_upload),
    WithJsonSchema({"type": "string", "description": "A picture: base64, a data URL, or in a form a file."}),
]


class Lora(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    name: str
    strength: float = 1.0


class Control(BaseModel):
    """A further ControlNet, by its name in `/v1/models`."""

    model_config = ConfigDict(extra="forbid")

    model: str
    map: Upload
    strength: float = 1.0
    start: float = 0.0
    end: float = 1.0
    mode: int | str | None = None


class Order(BaseModel):
    """Its other fields are the settings of `Request`."""

    model_config = ConfigDict(extra="allow")

    model: str | None = Field(default=None, description="One of `/v1/models`. Unset, the server's first.")
    preset: str | None = Field(
        default=None, description="Unset, the one that the model was started with. Empty, none."
    )
    controlnet: str | None = Field(default=None, description="For the scribble. Unset, the model's own.")
    vae: str | None = Field(default=None, description="Unset, the model's own.")
    scribble: Upload | None = None
    image: Upload | None = None
    mask: Upload | None = None
    reference: Upload | None = None
    loras: list[Annotated[Lora, BeforeValidator(_read_lora)]] = []
    controls: list[Control] = Field(default=[], max_length=MAX_CONTROLS)
    kernels: bool = Field(default=True, description="False runs the stock diffusers pipeline.")
    output_format: Format = "png"
    output_compression: int = Field(default=90, ge=0, le=100, description="The quality of a JPEG or WebP.")

    @classmethod
    def read(cls, fields: Any) -> Self:
        """Refuses what is wrong whatever the model, before any is loaded. A field that is null is unset."""
        if not isinstance(fields, Mapping):
            raise Failure("bad_request", "the request should be a JSON object")
        try:
            order = cls.model_validate({name: value for name, value in fields.items() if value is not None})
            order.outline()
        except ValidationError as error:
            raise refusal_of(error) from None
        except SdfastError as error:
            raise failure_of(error) from None
        return order

    @property
    def settings(self) -> dict[str, Any]:
        return self.model_extra or {}

    @property
    def uploads(self) -> dict[str, bytes]:
        """By their names in `Request.pictures`."""
        own = {name: content for name in PICTURES if (content := getattr(self, name, None)) is not None}
        return own | {f"map {number}": control.map for number, control in enumerate(self.controls, 1)}

    @property
    def formats(self) -> list[Format]:
        """A frame is sent for each, in this order."""
        return [self.output_format]

    @property
    def wants_control_map(self) -> bool:
        return False

    def outline(self, controlnets: Mapping[str, str] | None = None) -> Request:
        """The request before its pictures are read. It has only names in their places."""
        return self._request({name: name for name in self.uploads}, controlnets or {})

    def request(self, pictures: Mapping[str, Any], controlnets: Mapping[str, str]) -> Request:
        """`pictures` are the uploads, opened, and `controlnets` the server's files by name."""
        return self._request(pictures, controlnets)

    def _request(self, pictures: Mapping[str, Any], controlnets: Mapping[str, str]) -> Request:
        files: dict[str, Any] = {name: pictures.get(name) for name in PICTURES}
        files["controls"] = [
            dict(control)
            | {"model": controlnets.get(control.model, control.model), "map": pictures[f"map {number}"]}
            for number, control in enumerate(self.controls, 1)
        ]
        if "self" in self.settings:  # the one name that cannot be a keyword
            raise Failure("bad_request", "unknown setting 'self'", ["self"])
        return Request(**self.settings | files)


def refusal_of(error: ValidationError) -> Failure:
    faults = error.errors()
    sentences = [
        " ".join([".".join(map(str, fault["loc"])), _without_subject(fault["msg"])]).strip()
        for fault in faults[:10]
    ]
    fields = dict.fromkeys(str(fault["loc"][0]) for fault in faults if fault["loc"])
    return Failure("bad_request", "; ".join(sentences), list(fields))


def _without_subject(message: str) -> str:
    known = {"Field required": "is missing", "Extra inputs are not permitted": "is unknown"}
    return known.get(message) or message.removeprefix("Value error, ").removeprefix("Input ").removeprefix(
        "List "
    )
