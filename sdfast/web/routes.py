"""What the page calls besides `/v1/live`.

A reply is JSON Lines: `status` lines, then the results or one `error`. Hanging up cancels the job.
"""

import asyncio
import json
import tomllib
from collections.abc import AsyncIterator, Callable, Coroutine, Iterable
from typing import Any

import fastapi
from fastapi.concurrency import iterate_in_threadpool
from fastapi.responses import StreamingResponse
from pydantic import Field

from sdfast.bench.breakdown import break_down
from sdfast.inputs.request import MAX_SIDE
from sdfast.resources import resource
from sdfast.server import limits
from sdfast.server.access import Access
from sdfast.server.failures import failure_of
from sdfast.server.forms import read_fields
from sdfast.server.generation import Generation, use_loras
from sdfast.server.guard import note, visitor_of
from sdfast.server.jobs import STATUS_SECONDS, Job
from sdfast.server.model_cache import BUILT_IN
from sdfast.server.orders import Format, Order
from sdfast.server.service import LocalService
from sdfast.server.worker import Worker
from sdfast.web.comparison import comparison_events
from sdfast.web.controls import describe_controls, values_of
from sdfast.web.uploads import converted, read_reference_upload, read_upload

Event = dict[str, Any]
_BUILT_IN_DENOISE = 0.12  # with more, it gives a shape one colour, however many are painted


class ComparisonOrder(Order):
    runs: int = Field(default=5, ge=1, le=limits.COMPARISON_RUNS)


def page_routes(service: LocalService, reader: Worker, access: Access) -> fastapi.APIRouter:
    """`reader` decodes uploads, which need not wait for the device."""
    models, menu = service.models, service.models.menu
    router = fastapi.APIRouter(prefix="/studio")

    @router.get("/setup")
    def setup() -> Event:
        menu.refresh()
        return {
            "login": access.locked,
            "controls": describe_controls(),
            "models": menu.models,
            "presets": list(menu.presets),
            "loras": list(menu.loras),
            "controlnets": list(menu.controlnets),
            "vaes": list(menu.vaes),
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
    async def open_model(request: fastapi.Request) -> StreamingResponse:
        order = Order.read(await read_fields(request))

        async def work(job: Job) -> Iterable[Event]:
            choice, engine, live = await service.loader.open(models.choose(order), job)
            for_paint = {"denoise": _BUILT_IN_DENOISE} if choice.model == BUILT_IN else {}
            facts = {
                "defaults": values_of(for_paint | engine.model.defaults),
                "presets": menu.presets_for(engine.model.family.key),
                "reference": engine.model.extras.take_reference(engine.model),
                "hint": engine.model.hint,
                "banner": models.banner if choice.model == models.first.model else None,
                "live": live,
            }
            return [choice._asdict() | facts]

        return _stream(request, work)

    @router.post("/cancel")
    async def cancel_load(request: fastapi.Request) -> None:
        """A hang-up alone may be a reload of the page, for which a download goes on."""
        service.loader.give_up(models.choose(Order.read(await read_fields(request))) or models.first)

    @router.post("/compare")
    async def compare(request: fastapi.Request) -> StreamingResponse:
        order = ComparisonOrder.read(await read_fields(request))

        def time_sides(generation: Generation, job: Job) -> Iterable[Event]:
            engine, loras = generation.engine, generation.files.loras
            wanted = generation.read()
            with generation.uploads.explained():
                use_loras(engine, loras, job.report)
                if engine.model.device.type == "cuda":  # others' weights would count towards peak memory
                    models.keep_only(models.choose(order) or models.first)
                found = break_down(engine, wanted, order.runs, job.report)
                return comparison_events(
                    found, wanted, engine.prepare(wanted).control, engine.model.labels_for(wanted)
                )

        return _stream(request, lambda job: service.run_alone(order, job, time_sides))

    @router.post("/upload")
    async def upload(request: fastapi.Request, ink: str = "auto") -> StreamingResponse:
        content = await request.body()
        return _stream(request, lambda job: reader.run(job, lambda job: [read_upload(content, ink, menu)]))

    @router.post("/reference")
    async def reference(request: fastapi.Request) -> StreamingResponse:
        content = await request.body()
        return _stream(request, lambda job: reader.run(job, lambda job: [read_reference_upload(content)]))

    @router.post("/convert")
    async def convert(request: fastapi.Request, format: Format, settings: bool) -> StreamingResponse:
        content = await request.body()
        return _stream(
            request, lambda job: reader.run(job, lambda job: [converted(content, format, settings)])
        )

    return router


def _stream(
    request: fastapi.Request, work: Callable[[Job], Coroutine[Any, Any, Iterable[Event]]]
) -> StreamingResponse:
    async def lines() -> AsyncIterator[str]:
        try:
            outcome = asyncio.create_task(work(job := Job(visitor_of(request))))
            try:
                while not (await asyncio.wait([outcome], timeout=STATUS_SECONDS))[0]:
                    yield _line({"status": job.status})
            finally:
                outcome.cancel()
            # Events are lazy, so that pictures are encoded here while the worker starts on its next job.
            async for line in iterate_in_threadpool(map(_line, outcome.result())):
                yield line
        except Exception as error:
            failure = failure_of(error)
            note(request, error=failure.code)
            yield _line({"error": failure.describe()})

    # The header asks a reverse proxy to pass each line on at once.
    return StreamingResponse(lines(), media_type="application/jsonl", headers={"X-Accel-Buffering": "no"})


def _line(event: Event) -> str:
    return json.dumps(event) + "\n"
