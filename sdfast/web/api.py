"""The `/generate` endpoint, for gradio_client. Its parameters are the fields of `Request`."""

import inspect
from pathlib import Path
from typing import Any

import gradio as gr

from sdfast.errors import SdfastError
from sdfast.inputs.request import Request
from sdfast.web.cache import Cache
from sdfast.web.controls import SETTINGS
from sdfast.web.model_cache import ModelCache
from sdfast.web.pictures import Pictures
from sdfast.web.worker import Worker


def add_api(model_cache: ModelCache, worker: Worker, cache: Cache) -> None:
    """Call within `gr.Blocks`."""

    def run(scribble: Any, model: str | None, preset: str | None, kernels: bool, **settings: Any) -> Pictures:
        if not (isinstance(scribble, dict) and "path" in scribble):
            raise SdfastError("scribble should be handle_file(PATH)")
        given = {name: value for name, value in settings.items() if value is not None}
        request, choice = Request(scribble=Path(scribble["path"]), **given), model_cache.choose(model, preset)
        task = worker.submit(
            lambda task: Pictures.generate(
                model_cache.open(choice, task).engine, request, bool(kernels), task
            )
        )
        try:
            return task.outcome.result()
        except SdfastError as error:
            raise SdfastError(str(error).replace(str(request.scribble), "the scribble")) from None

    def generate(*values: Any) -> tuple[list[dict[str, Any]], dict[str, Any]]:
        """Turn a scribble into PNG files with their settings. What is left out takes the model's default."""
        try:
            pictures = run(**signature.bind(*values).arguments)
        except SdfastError as error:
            raise gr.Error(str(error), print_exception=False) from None
        cache.trim()
        seed = pictures.result.request.seed
        paths = [cache.store(f"sdfast-{seed + index}.png", png) for index, png in enumerate(pictures.pngs())]
        return [gr.FileData(path=str(path)).model_dump() for path in paths], pictures.details()

    def parameter(name: str, annotation: Any, default: Any = None) -> inspect.Parameter:
        kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
        return inspect.Parameter(name, kind, default=default, annotation=annotation)

    types = {name: Request.model_fields[name].annotation for name in SETTINGS} | {"size": int | str}
    parameters = [
        parameter("scribble", gr.FileData, inspect.Parameter.empty),
        *(parameter(name, annotation) for name, annotation in types.items()),
        parameter("model", str),
        parameter("preset", str),
        parameter("kernels", bool, True),
    ]
    signature = inspect.Signature(parameters, return_annotation=tuple[list[gr.FileData], dict])
    generate.__signature__ = signature  # type: ignore[attr-defined]
    generate.__annotations__ = {each.name: each.annotation for each in parameters}
    gr.api(generate, api_name="generate", concurrency_limit=None)  # the worker does the queueing
