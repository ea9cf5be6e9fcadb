"""The OpenAPI schema, completed with what FastAPI cannot see: the bodies, errors and key."""

from typing import Any

import fastapi
from pydantic import BaseModel, Field, create_model
from pydantic.json_schema import models_json_schema

from sdfast.inputs.request import Request
from sdfast.server.images import EditRequest, GenerationRequest
from sdfast.server.live import LiveRequest
from sdfast.server.orders import SETTINGS


class Error(BaseModel):
    message: str
    type: str
    code: str
    param: str | None = Field(description="The first of `fields`.")
    fields: list[str] = Field(description="The fields of the request that it is about.")


class ErrorResponse(BaseModel):
    error: Error


ERRORS: dict[int | str, dict[str, Any]] = {
    status: {"model": ErrorResponse, "description": meaning}
    for status, meaning in {
        "4XX": "400 for bad input, 401 for no key, 403 for a foreign origin, 413 if too large, 429 if busy.",
        "5XX": "503 while loading or stopping, which like 429 has `Retry-After`. 500 for a fault.",
    }.items()
}


def complete_schema(app: fastapi.FastAPI, locked: bool) -> None:
    settings: dict[str, Any] = {
        name: (Request.model_fields[name].annotation, Request.model_fields[name]) for name in SETTINGS
    }
    settings["size"] = int | str, Request.model_fields["size"]
    bodies = [
        create_model(
            kind.__name__, __base__=kind, __doc__="What is left out takes the model's default.", **settings
        )
        for kind in (GenerationRequest, EditRequest, LiveRequest)
    ]
    template = "#/components/schemas/{model}"
    _, described = models_json_schema([(body, "validation") for body in bodies], ref_template=template)
    for body in bodies:
        properties = described["$defs"][body.__name__]["properties"]
        for name in SETTINGS:  # a generated client would send these, in place of the model's own
            properties[name].pop("default", None)

    schema = app.openapi()  # which FastAPI keeps, and serves
    schema["components"]["schemas"] |= described["$defs"]
    if locked:
        schema["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
        schema["security"] = [{"key": []}]
