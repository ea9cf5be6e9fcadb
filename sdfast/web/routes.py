"""What the page calls. Gradio's queue would add more to a live frame than the GPU needs for it.

A reply is JSON Lines: `status` lines, then the results or one `error`, which has `fields` if it is about
settings. Hanging up cancels the job.
"""

import asyncio
import json
import tomllib
from collections.abc import AsyncIterator, Callable, Coroutine, Iterable
from typing import Annotated, Any

import fastapi
from fastapi.concurrency import iterate_in_threadpool, run_in_threadpool
from fastapi.responses import StreamingResponse
from pydantic import BaseModel, Field

from sdfast.inputs.request import MAX_SIDE, Request
from sdfast.resources import resource
from sdfast.web import limits
from sdfast.web.comparison import comparison_events, measure
from sdfast.web.controls import describe_controls, values_of
from sdfast.web.guards import require_login
from sdfast.web.jobs import Job
from sdfast.web.loader import Loader
from sdfast.web.menu import Lora
from sdfast.web.messages import error_event
from sdfast.web.model_cache import BUILT_IN, Loaded
from sdfast.web.pictures import Generation, canvas_request, use_loras
from sdfast.web.uploads import read_reference_upload, read_upload
from sdfast.web.worker import Task, Worker

Event = dict[str, Any]
_STATUS_SECONDS = 0.1
_BUILT_IN_DENOISE = 0.2  # with more, it gives a shape one colour, however many are painted


class Selection(BaseModel):
    model: str | None = None
    preset: str | None = None


class Order(Selection):
    scribble: Annotated[str | None, Field(alias="sketch")] = None  # these four are data URLs
    image: str | None = None
    mask: str | None = None
    reference: str | None = None
    settings: dict[str, Any] = {}
    loras: list[Lora] = []
    kernels: bool = True
    draft: bool = False
    runs: Annotated[int, Field(ge=1, le=limits.COMPARISON_RUNS)] = 5


def page_routes(loader: Loader, reader: Worker, guards: list[Any]) -> fastapi.APIRouter:
    """`reader` decodes uploads, which need not wait for the device."""
    model_cache, menu = loader.models, loader.models.menu
    router = fastapi.APIRouter(prefix="/studio", dependencies=[*guards, fastapi.Depends(require_login)])

    @router.get("/setup")
    def setup(request: fastapi.Request) -> Event:
        menu.refresh()
        return {
            "login": request.app.auth is not None,
            "controls": describe_controls(),
            "models": menu.models,
            "presets": list(menu.presets),
            "loras": list(menu.loras),
            "examples": tomllib.loads(resource("assets", "examples", "prompts.toml").read_text("utf-8")),
            "limits": {
                "upload_mb": limits.UPLOAD_MB,
                "runs": limits.COMPARISON_RUNS,
                "side": MAX_SIDE,
                "loras": limits.LORAS,
                "lora_strength": limits.LORA_STRENGTH,
            },
        }

    @router.post("/open")
    async def open_model(selection: Selection) -> StreamingResponse:
        async def work(job: Job) -> Iterable[Event]:
            choice, engine, live = await loader.open(
                model_cache.choose(selection.model, selection.preset), job
            )
            for_paint = {"denoise": _BUILT_IN_DENOISE} if choice.model == BUILT_IN else {}
            about = {
                "defaults": values_of(for_paint | engine.model.defaults),
                "presets": menu.presets_for(engine.model.family.key),
                "hint": engine.model.hint,
                "banner": model_cache.banner if choice.model == model_cache.first.model else None,
                "live": live,
            }
            return [choice._asdict() | about]

        return _stream(work)

    @router.post("/render")
    async def render(order: Order) -> StreamingResponse:
        async def work(job: Job) -> Iterable[Event]:
            model, request, loras = await open_order(order, job)
            generation = Generation(model.engine, request, order.kernels, loras)
            pictures = await loader.run(model, job, generation.run, generation.prepare)
            return pictures.events(order.draft)

        return _stream(work)

    @router.post("/compare")
    async def compare(order: Order) -> StreamingResponse:
        async def work(job: Job) -> Iterable[Event]:
            model, request, loras = await open_order(order, job)

            def time_sides(task: Task) -> Iterable[Event]:
                use_loras(model.engine, loras, task)
                if model.engine.model.device.type == "cuda":
                    model_cache.keep_only(model.choice)  # others' weights would count towards peak memory
                return comparison_events(measure(model.engine, request, order.runs, task))

            return await loader.run(model, job, time_sides)

        return _stream(work)

    async def open_order(order: Order, job: Job) -> tuple[Loaded, Request, tuple[str, ...]]:
        request = await run_in_threadpool(canvas_request, dict(order), order.settings)
        loras = menu.lora_files(order.loras)
        model = await loader.open_for(request, model_cache.choose(order.model, order.preset), job)
        return model, request, loras

    @router.post("/upload")
    async def upload(request: fastapi.Request, ink: str = "auto") -> StreamingResponse:
        content = await request.body()
        return _stream(lambda job: job.run(reader, lambda task: [read_upload(content, ink, menu)]))

    @router.post("/reference")
    async def reference(request: fastapi.Request) -> StreamingResponse:
        content = await request.body()
        return _stream(lambda job: job.run(reader, lambda task: [read_reference_upload(content)]))

    return router


def _stream(work: Callable[[Job], Coroutine[Any, Any, Iterable[Event]]]) -> StreamingResponse:
    async def lines() -> AsyncIterator[str]:
        try:
            outcome = asyncio.create_task(work(job := Job()))
            try:
                while not (await asyncio.wait([outcome], timeout=_STATUS_SECONDS))[0]:
                    yield _line({"status": job.status()})
            finally:
                outcome.cancel()
            # Events are lazy, so that pictures are encoded here while the worker starts on its next job.
            async for line in iterate_in_threadpool(map(_line, outcome.result())):
                yield line
        except Exception as error:
            yield _line(error_event(error))

    # The header asks a reverse proxy to pass each line on at once.
    return StreamingResponse(lines(), media_type="application/jsonl", headers={"X-Accel-Buffering": "no"})


def _line(event: Event) -> str:
    return json.dumps(event) + "\n"
