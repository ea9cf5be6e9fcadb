"""OpenAI's Images API, with sdfast's settings as further fields."""

import base64
import re
import time
from collections.abc import Mapping
from typing import Any, Literal

import fastapi
from pydantic import BaseModel, Field, model_validator

from sdfast.inputs.request import Request
from sdfast.server.failures import Failure, invalid
from sdfast.server.forms import read_fields
from sdfast.server.guard import json_reply, note, visitor_of, while_connected
from sdfast.server.jobs import Job
from sdfast.server.orders import Format, Order, Upload
from sdfast.server.pictures import Frame, data_url
from sdfast.server.service import Service, first_frame, require_ready
from sdfast.server.uploads import transparent_as_mask

_OPENAI_MODELS = re.compile(r"dall-e-\d|(chat)?gpt-image-[\w.-]+")  # which clients send by default
_IGNORED = ("quality", "style", "background", "moderation", "input_fidelity", "safety_identifier", "store")


class GenerationRequest(Order):
    n: int | None = Field(default=None, ge=1, le=12, description="OpenAI's name for `count`.")
    response_format: Literal["b64_json", "url"] = Field(
        default="b64_json", description="A `url` is a data URL, since the server keeps no pictures."
    )
    user: str = Field(default="", max_length=256, description="Who it is for. Users take turns.")

    @model_validator(mode="before")
    @classmethod
    def _from_openai(cls, given: dict[str, Any]) -> dict[str, Any]:
        fields = {name: value for name, value in given.items() if name not in (*_IGNORED, "partial_images")}
        if fields.pop("stream", False) not in (False, "false"):
            raise invalid("stream", "stream is not supported: /v1/live streams frames")
        if fields.get("size") == "auto":
            del fields["size"]
        return fields

    @property
    def settings(self) -> dict[str, Any]:
        return super().settings | ({} if self.n is None else {"count": self.n})


class EditRequest(GenerationRequest):
    image: Upload
    mask: Upload | None = Field(default=None, description="Transparent marks what to redo.")

    @model_validator(mode="before")
    @classmethod
    def _from_references(cls, given: dict[str, Any]) -> dict[str, Any]:
        """In JSON, OpenAI's pictures are objects with an `image_url`."""
        fields = dict(given)
        if (images := fields.pop("images", None)) is not None:
            if not isinstance(images, list) or len(images) != 1:
                raise invalid("images", "images should hold one image")
            fields["image"] = images[0]
        for name in ("image", "mask"):
            if isinstance(fields.get(name), dict):
                fields[name] = fields[name].get("image_url", 0)
        return fields

    def request(self, pictures: Mapping[str, Any], controlnets: Mapping[str, str]) -> Request:
        image, mask = transparent_as_mask(pictures["image"], pictures.get("mask"))
        request = super().request({**pictures, "image": image, "mask": mask}, controlnets)
        return request if mask is None or "denoise" in self.settings else request.replace(denoise=1)


class Picture(BaseModel):
    b64_json: str | None = None
    url: str | None = None
    seed: int
    variation_seed: int
    withheld: bool = Field(description="Whether the safety checker made it black.")


class ImagesResponse(BaseModel):
    created: int
    data: list[Picture]
    output_format: Format
    size: str
    model: str
    preset: str | None
    steps: int
    backend: str | None = Field(description="What ran the operations. Null for the stock pipeline.")
    precision: str
    batch: int = Field(description="The number of pictures in the batch that made these.")
    timings: dict[str, float] = Field(description="The engine's milliseconds for that batch, by stage.")
    server_timings: dict[str, float] = Field(description="The server's milliseconds for this job, by stage.")
    notices: list[str]


def image_routes(service: Service) -> fastapi.APIRouter:
    router = fastapi.APIRouter(prefix="/v1")

    @router.post("/images/generations", response_model=ImagesResponse, openapi_extra=_body(GenerationRequest))
    async def generate(request: fastapi.Request) -> fastapi.Response:
        """Make pictures from a prompt, and from a scribble if there is one."""
        return await answer(request, GenerationRequest)

    @router.post("/images/edits", response_model=ImagesResponse, openapi_extra=_body(EditRequest))
    async def edit(request: fastapi.Request) -> fastapi.Response:
        """Redo the part of an image that is transparent in the mask or in the image, or else all of it."""
        return await answer(request, EditRequest)

    @router.get("/models")
    async def list_models() -> dict[str, Any]:
        """The models, and the presets, LoRAs and further ControlNets that a request may name."""
        offers = await service.offers()
        return {
            "object": "list",
            "data": [_model(name, offers) for name in offers["models"]],
            **{kind: offers[kind] for kind in ("presets", "loras", "controlnets", "vaes")},
        }

    @router.get("/models/{name:path}")
    async def get_model(name: str) -> dict[str, Any]:
        offers = await service.offers()
        if name not in offers["models"]:
            raise Failure("not_found", "this server has no such model", ["model"])
        return _model(name, offers)

    async def answer(request: fastapi.Request, kind: type[GenerationRequest]) -> fastapi.Response:
        fields = await read_fields(request)
        order = kind.read(fields)
        await require_ready(service)
        if _OPENAI_MODELS.fullmatch(order.model or ""):
            order.model = None
        job = Job(visitor_of(request, order.user))
        try:
            frame = await while_connected(request.receive, first_frame(service, order, job))
        except Failure as failure:
            failure.fields = ["n" if name == "count" and order.n else name for name in failure.fields]
            raise
        reply = _reply(frame, order)
        if ignored := [name for name in _IGNORED[:3] if fields.get(name) not in (None, "auto")]:
            reply["notices"] = [*reply["notices"], f"sdfast ignores {' and '.join(ignored)}."]
        note(
            request, **{name: reply[name] for name in ("model", "size", "steps", "batch")}, n=len(frame.files)
        )
        return json_reply(reply)

    return router


def _reply(frame: Frame, order: GenerationRequest) -> dict[str, Any]:
    details = frame.details

    def picture(index: int, file: bytes) -> dict[str, Any]:
        as_url = order.response_format == "url"
        content = data_url(file, frame.format) if as_url else base64.b64encode(file).decode()
        return {order.response_format: content, "withheld": details["withheld"][index]} | details["seeds"][
            index
        ]

    return {name: details[name] for name in ImagesResponse.model_fields if name in details} | {
        "created": int(time.time()),
        "data": [picture(index, file) for index, file in enumerate(frame.files)],
        "output_format": frame.format,
        "size": "{}x{}".format(*details["size"]),
    }


def _model(name: str, offers: dict[str, Any]) -> dict[str, Any]:
    return {
        "id": name,
        "object": "model",
        "created": 0,
        "owned_by": "sdfast",
        "default": name == offers["first"],
    }


def _body(kind: type[Order]) -> dict[str, Any]:
    """The routes read their own bodies, which may be of either type, so FastAPI has to be told of them."""
    schema = {"schema": {"$ref": f"#/components/schemas/{kind.__name__}"}}
    content = {"application/json": schema, "multipart/form-data": schema}
    return {"requestBody": {"required": True, "content": content}}
