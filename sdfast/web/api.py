"""The `/generate` endpoint, for gradio_client. It takes the fields of `Request`, but for `controls`."""

import asyncio
import inspect
from pathlib import Path
from typing import Any

import gradio as gr
from fastapi.concurrency import run_in_threadpool
from gradio.context import LocalContext
from pydantic import TypeAdapter, ValidationError

from sdfast.errors import Cancelled, SdfastError
from sdfast.inputs.request import PICTURES, Request
from sdfast.web.cache import Cache
from sdfast.web.controls import SETTINGS
from sdfast.web.jobs import Job
from sdfast.web.loader import Loader
from sdfast.web.messages import error_event
from sdfast.web.pictures import Generation, Pictures

_POLL_SECONDS = 0.1


def add_api(blocks: gr.Blocks, loader: Loader, cache: Cache) -> None:
    """Call within `with blocks`."""

    async def run(model: str | None, preset: str | None, kernels: Any, **settings: Any) -> Pictures:
        given = {name: value for name, value in settings.items() if value is not None}
        paths = {name: _read_upload(name, given[name]) for name in PICTURES if name in given}
        request, kernels = Request(**given | paths), _read_switch(kernels)
        loaded = await loader.open_for(request, loader.models.choose(model, preset), job := Job())
        generation = Generation(loaded.engine, request, kernels)
        try:
            return await loader.run(loaded, job, generation.run, generation.prepare)
        except SdfastError as error:
            message = str(error)
            for name, path in paths.items():
                message = message.replace(str(path), f"the {name}")
            raise SdfastError(message) from None

    async def generate(*values: Any) -> tuple[list[dict[str, Any]], dict[str, Any]]:
        """Turn a scribble into PNG files with their settings. What is left out takes the model's default."""
        outcome = asyncio.create_task(run(**signature.bind(*values).arguments))
        try:
            while not (await asyncio.wait([outcome], timeout=_POLL_SECONDS))[0]:
                if await _client_has_left():
                    raise Cancelled("cancelled")
            return await run_in_threadpool(store, outcome.result())
        except Exception as error:
            raise gr.Error(error_event(error)["error"], print_exception=False) from None
        finally:
            outcome.cancel()

    def store(pictures: Pictures) -> tuple[list[dict[str, Any]], dict[str, Any]]:
        cache.trim()
        seed = pictures.result.request.seed
        paths = [cache.store(f"sdfast-{seed + index}.png", png) for index, png in enumerate(pictures.pngs())]
        return [gr.FileData(path=str(path)).model_dump() for path in paths], pictures.details()

    def parameter(name: str, annotation: Any, default: Any = None) -> inspect.Parameter:
        kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
        return inspect.Parameter(name, kind, default=default, annotation=annotation)

    types = {name: Request.model_fields[name].annotation for name in SETTINGS} | {"size": int | str}
    settings = [parameter(name, annotation) for name, annotation in types.items()]
    # Callers may count on places, so newer settings go last.
    first, second = SETTINGS.index("ink") + 1, SETTINGS.index("precision")
    parameters = [
        parameter("scribble", gr.FileData),
        *settings[:first],
        parameter("model", str),
        parameter("preset", str),
        parameter("kernels", bool, True),
        *settings[first:second],
        *(parameter(name, gr.FileData) for name in PICTURES[1:]),
        *settings[second:],
    ]
    signature = inspect.Signature(parameters, return_annotation=tuple[list[gr.FileData], dict])
    generate.__signature__ = signature  # type: ignore[attr-defined]
    generate.__annotations__ = {each.name: each.annotation for each in parameters}
    gr.api(generate, api_name="generate", concurrency_limit=None)  # the worker does the queueing
    _allow_short_calls(blocks)


def _allow_short_calls(blocks: gr.Blocks) -> None:
    """Over plain HTTP Gradio wants a value for every parameter, so each new setting would break callers."""
    preprocess = blocks.preprocess_data

    def padded(function: Any, values: list[Any], *rest: Any, **options: Any) -> Any:
        return preprocess(function, values + [None] * (len(function.inputs) - len(values)), *rest, **options)

    blocks.preprocess_data = padded  # type: ignore[method-assign, assignment]


def _read_upload(name: str, file: Any) -> Path:
    if not (isinstance(file, dict) and "path" in file):
        raise SdfastError(f"{name} should be handle_file(PATH)")
    return Path(file["path"])


def _read_switch(kernels: Any) -> bool:
    """Gradio passes values on as they were sent, whatever the parameter's type."""
    try:
        return kernels is None or TypeAdapter(bool).validate_python(kernels)
    except ValidationError:
        raise SdfastError(f"kernels should be true or false, not {repr(kernels)[:60]}") from None


async def _client_has_left() -> bool:
    """Gradio notes this in its queue, but acts on it only between the outputs of a generator."""
    blocks, request = LocalContext.blocks.get(None), LocalContext.request.get(None)
    if event_id := LocalContext.event_id.get(None):
        event = blocks and blocks._queue.event_ids_to_events.get(event_id)
        return bool(event and not event.alive)
    return bool(request and await request.is_disconnected())  # a call that bypassed the queue
