"""What the page calls. Gradio's queue would add more to a live frame than the GPU needs for it.

A reply is JSON Lines: `status` lines, then the results or one `error`, which has `fields` if it is about
settings. Hanging up cancels the job.
"""

import asyncio
import json
import tomllib
from collections.abc import AsyncIterator, Callable, Iterable
from typing import Annotated, Any

import fastapi
from fastapi.concurrency import iterate_in_threadpool
from fastapi.responses import StreamingResponse
from pydantic import BaseModel, Field

from sdfast.inputs.request import MAX_SIDE
from sdfast.resources import resource
from sdfast.web import limits
from sdfast.web.comparison import comparison_events, measure
from sdfast.web.controls import describe_controls, values_of
from sdfast.web.guards import require_login
from sdfast.web.messages import error_event
from sdfast.web.model_cache import ModelCache
from sdfast.web.pictures import Pictures, canvas_request
from sdfast.web.uploads import read_upload
from sdfast.web.worker import Task, Worker

Event = dict[str, Any]
_STATUS_SECONDS = 0.1


class Selection(BaseModel):
    model: str | None = None
    preset: str | None = None


class Order(Selection):
    sketch: str  # a PNG data URL
    settings: dict[str, Any] = {}
    kernels: bool = True
    draft: bool = False
    runs: Annotated[int, Field(ge=1, le=limits.COMPARISON_RUNS)] = 5


def page_routes(
    model_cache: ModelCache, worker: Worker, reader: Worker, guards: list[Any]
) -> fastapi.APIRouter:
    """`worker` has the device; `reader` decodes uploads, which need not wait for it."""
    router = fastapi.APIRouter(prefix="/studio", dependencies=[*guards, fastapi.Depends(require_login)])

    @router.get("/setup")
    def setup(request: fastapi.Request) -> Event:
        return {
            "login": request.app.auth is not None,
            "controls": describe_controls(),
            "models": model_cache.models,
            "presets": model_cache.presets,
            "examples": tomllib.loads(resource("assets", "examples", "prompts.toml").read_text("utf-8")),
            "limits": {"upload_mb": limits.UPLOAD_MB, "runs": limits.COMPARISON_RUNS, "side": MAX_SIDE},
        }

    @router.post("/open")
    async def open_model(selection: Selection) -> StreamingResponse:
        def work(task: Task) -> Iterable[Event]:
            choice = model_cache.choose(selection.model, selection.preset) or model_cache.first
            engine, live = model_cache.open(choice, task)
            about = {
                "defaults": values_of(engine.model.defaults),
                "hint": engine.model.hint,
                "banner": model_cache.banner if choice.model == model_cache.first.model else None,
                "live": live,
            }
            return [choice._asdict() | about]

        return _stream(worker, work)

    @router.post("/render")
    async def render(order: Order) -> StreamingResponse:
        def work(task: Task) -> Iterable[Event]:
            request = canvas_request(order.sketch, order.settings)
            engine = model_cache.open(model_cache.choose(order.model, order.preset), task).engine
            return Pictures.generate(engine, request, order.kernels, task).events(order.draft)

        return _stream(worker, work)

    @router.post("/compare")
    async def compare(order: Order) -> StreamingResponse:
        def work(task: Task) -> Iterable[Event]:
            request = canvas_request(order.sketch, order.settings)
            engine = model_cache.open(model_cache.choose(order.model, order.preset), task).engine
            if engine.pipe.device.type == "cuda":
                model_cache.keep(1)  # another model's weights would count towards the peak of memory
            return comparison_events(measure(engine, request, order.runs, task))

        return _stream(worker, work)

    @router.post("/upload")
    async def upload(request: fastapi.Request, ink: str = "auto") -> StreamingResponse:
        content = await request.body()
        return _stream(reader, lambda task: [read_upload(content, ink)])

    return router


def _stream(worker: Worker, work: Callable[[Task], Iterable[Event]]) -> StreamingResponse:
    async def lines() -> AsyncIterator[str]:
        try:
            task = worker.submit(work)
            outcome = asyncio.wrap_future(task.outcome)
            try:
                while not (await asyncio.wait([outcome], timeout=_STATUS_SECONDS))[0]:
                    yield _line({"status": worker.status(task)})
            finally:
                worker.cancel(task)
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
