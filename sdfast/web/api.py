"""The `/generate` endpoint, for gradio_client. It takes the fields of `Request`, but for `controls`."""

import asyncio
import inspect
from pathlib import Path
from typing import Any

import gradio as gr

from sdfast.errors import Cancelled
from sdfast.inputs.request import PICTURES, Request
from sdfast.server.failures import failure_of, invalid
from sdfast.server.guard import visitor_of
from sdfast.server.jobs import Job
from sdfast.server.orders import SETTINGS, Order
from sdfast.server.pictures import Frame
from sdfast.server.service import Service, first_frame
from sdfast.web.cache import Cache
from sdfast.web.calls import Callers, http_request

_POLL_SECONDS = 0.1


def add_api(service: Service, cache: Cache, callers: Callers) -> None:
    """Call within a `gr.Blocks`."""

    async def run(request: gr.Request, **fields: Any) -> Frame:
        if fields["model"]:  # here a model that is named has no preset unless that is named too
            fields["preset"] = fields["preset"] or ""
        files = {name: await asyncio.to_thread(_read_upload, name, fields[name]) for name in PICTURES}
        job = Job(visitor_of(http_request(request), request.session_hash or ""))
        return await first_frame(service, Order.read(fields | files), job)

    async def generate(*values: Any) -> tuple[list[dict[str, Any]], dict[str, Any]]:
        """Turn a scribble into PNG files with their settings. What is left out takes the model's default."""
        fields = signature.bind(*values).arguments
        request, outcome = fields["request"], asyncio.create_task(run(**fields))
        has_left = callers.watch(request)
        try:
            while not (await asyncio.wait([outcome], timeout=_POLL_SECONDS))[0]:
                if await has_left():
                    raise Cancelled("cancelled")
            return await asyncio.to_thread(store, outcome.result())
        except Exception as error:
            failure = failure_of(error)
            service.metrics.errors.labels(failure.code).inc()
            raise gr.Error(str(failure), print_exception=False) from None
        finally:
            outcome.cancel()

    def store(frame: Frame) -> tuple[list[dict[str, Any]], dict[str, Any]]:
        cache.trim()
        names = [f"sdfast-{seeds['seed']}.png" for seeds in frame.details["seeds"]]
        paths = map(cache.store, names, frame.files)
        return [gr.FileData(path=str(path)).model_dump() for path in paths], frame.details

    parameters = [_parameter("request", gr.Request), *PARAMETERS]
    signature = inspect.Signature(parameters, return_annotation=tuple[list[gr.FileData], dict])
    generate.__signature__ = signature  # type: ignore[attr-defined]
    generate.__annotations__ = {each.name: each.annotation for each in parameters}
    gr.api(generate, api_name="generate", concurrency_limit=None)  # so that no job waits in Gradio's queue


def _parameter(name: str, annotation: Any, default: Any = None) -> inspect.Parameter:
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    return inspect.Parameter(name, kind, default=default, annotation=annotation)


def _parameters() -> list[inspect.Parameter]:
    """Callers may count on places, so newer settings go last."""
    types = {name: Request.model_fields[name].annotation for name in SETTINGS} | {"size": int | str}
    settings = [_parameter(name, annotation) for name, annotation in types.items()]
    first, second = SETTINGS.index("ink") + 1, SETTINGS.index("precision")
    return [
        _parameter("scribble", gr.FileData),
        *settings[:first],
        _parameter("model", str),
        _parameter("preset", str),
        _parameter("kernels", bool, True),
        *settings[first:second],
        *(_parameter(name, gr.FileData) for name in PICTURES[1:]),
        *settings[second:],
    ]


PARAMETERS = _parameters()


def _read_upload(name: str, file: Any) -> bytes | None:
    """`CallGuard` has seen to it that the path is an upload's."""
    if file is None:
        return None
    if not (isinstance(file, dict) and "path" in file):
        raise invalid(name, f"{name} should be handle_file(PATH)")
    return Path(file["path"]).read_bytes()
