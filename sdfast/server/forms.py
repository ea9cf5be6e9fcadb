"""A request's fields, from JSON or from a multipart form."""

import json
import re
from typing import Any

from starlette.datastructures import UploadFile
from starlette.requests import Request

from sdfast.server import limits
from sdfast.server.failures import Failure, invalid

_LISTS = ("loras", "controls")
_KEY = re.compile(r"(.*?)(?:\[\d*\](?:\[(\w+)\])?)?", re.DOTALL)  # name, name[] or name[][part]


async def read_fields(request: Request) -> Any:
    """Whatever is no form is read as JSON, since curl's `-d` does not say so."""
    if not request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
        return parse_json(await request.body())
    columns: dict[str, dict[str | None, list[Any]]] = {}
    async with request.form(max_files=16, max_fields=200, max_part_size=limits.UPLOAD_MB * 2**20) as form:
        for key, value in form.multi_items():
            name, part = _KEY.fullmatch(key).groups()  # type: ignore[union-attr]
            content = await value.read() if isinstance(value, UploadFile) else value
            columns.setdefault(name, {}).setdefault(part, []).append(content)
    return {name: _field(name, parts) for name, parts in columns.items()}


def parse_json(text: str | bytes) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise Failure("bad_request", f"the request is not valid JSON: {error}") from None


def _field(name: str, parts: dict[str | None, list[Any]]) -> Any:
    values = parts.get(None, [])
    if name not in _LISTS:
        if len(values) != 1:
            raise invalid(name, f"{name} should be given once")
        return values[0]
    if len(values) == 1 and values[0][:1] == "[":
        try:
            return parse_json(values[0])
        except Failure:
            raise invalid(name, f"{name} is not valid JSON") from None
    # OpenAI's clients send a list of objects key by key, which loses who had a key that others lack.
    if len(set(map(len, parts.values()))) > 1 or (values and len(parts) > 1):
        raise invalid(name, f"in a form, all {name} should have the same keys, or come as one JSON text")
    return values or [dict(zip(parts, row, strict=True)) for row in zip(*parts.values(), strict=True)]
