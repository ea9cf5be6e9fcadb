"""`/v1/live`: a WebSocket that takes requests and sends their frames. docs/api.md describes its messages."""

import asyncio
import json
import secrets
from contextlib import aclosing, suppress
from typing import Any

from pydantic import Field
from starlette.websockets import WebSocket, WebSocketDisconnect

from sdfast.server.failures import Failure, failure_of
from sdfast.server.forms import parse_json
from sdfast.server.guard import note, visitor_of
from sdfast.server.jobs import STATUS_SECONDS, Job
from sdfast.server.orders import Format, Order
from sdfast.server.service import Service

_GONE = (WebSocketDisconnect, OSError, RuntimeError)  # what sending raises once the client has left


class LiveRequest(Order):
    id: int | str | None = Field(default=None, description="Comes back in every message about this request.")
    output_format: Format = "jpeg"
    preview: bool = Field(
        default=False, description="Send a JPEG first, which is ten times as quick as a PNG."
    )
    control_map: bool = Field(default=False, description="Add what the model saw to the last frame.")

    @property
    def formats(self) -> list[Format]:
        return ["jpeg", self.output_format] if self.preview else [self.output_format]

    @property
    def wants_control_map(self) -> bool:
        return self.control_map


class LiveSession:
    """One request is worked on, and the newest waits behind it.

    A newer request does not stop the one under way, or a pen that keeps moving would never get a frame.
    """

    def __init__(self, socket: WebSocket, service: Service) -> None:
        self._socket, self._service = socket, service
        self._visitor = visitor_of(socket, secrets.token_hex(8))
        self._current: tuple[LiveRequest, asyncio.Task[None]] | None = None
        self._next: LiveRequest | None = None
        self._sending = asyncio.Lock()  # so that nothing comes between a frame's message and its files
        self._counts = {"frames": 0, "dropped": 0, "errors": 0}

    async def run(self) -> None:
        await self._socket.accept()
        try:
            while (message := await self._socket.receive())["type"] == "websocket.receive":
                await self._take(message.get("text") or message.get("bytes") or "")
        finally:
            self._next = None
            if self._current:
                self._current[1].cancel()
            note(self._socket, **self._counts)

    async def _take(self, text: str | bytes) -> None:
        fields = None
        try:
            fields = parse_json(text)
            if isinstance(fields, dict) and "cancel" in fields:
                return await self._cancel(fields["cancel"])
            request = LiveRequest.read(fields)
        except Failure as failure:
            id = fields.get("id") if isinstance(fields, dict) else None
            return await self._refuse(id if isinstance(id, int | str) else None, failure)
        outdated, self._next = self._next, request
        self._advance()
        if outdated:
            await self._drop(outdated)

    async def _cancel(self, id: Any) -> None:
        if (waiting := self._next) and waiting.id == id:
            self._next = None
            await self._drop(waiting)
        elif self._current and self._current[0].id == id and self._current[1].cancel():
            await self._drop(self._current[0])

    def _advance(self) -> None:
        if self._next and not self._current:
            request, self._next = self._next, None
            self._current = request, asyncio.create_task(self._answer(request))
            self._current[1].add_done_callback(self._finished)

    def _finished(self, task: asyncio.Task[None]) -> None:
        self._current = None
        self._advance()

    async def _answer(self, request: LiveRequest) -> None:
        job = Job(self._visitor)
        reporter = asyncio.create_task(self._report(request, job))
        try:
            async with aclosing(self._service.render(request, job)) as frames:
                left = len(request.formats)
                async for frame in frames:
                    reporter.cancel()
                    left -= 1
                    about = {"format": frame.format, "count": len(frame.files), "last": not left}
                    await self._send("frame", request.id, about | frame.details, *frame.files)
            self._counts["frames"] += 1
        except Exception as error:
            reporter.cancel()
            await self._refuse(request.id, failure_of(error))
        finally:
            reporter.cancel()

    async def _report(self, request: LiveRequest, job: Job) -> None:
        while True:
            await asyncio.sleep(STATUS_SECONDS)
            await self._send("status", request.id, job.status)

    async def _drop(self, request: LiveRequest) -> None:
        self._counts["dropped"] += 1
        await self._send("dropped", request.id, {})

    async def _refuse(self, id: Any, failure: Failure) -> None:
        self._counts["errors"] += 1
        self._service.metrics.errors.labels(failure.code).inc()
        await self._send("error", id, {"status": failure.status, "error": failure.describe()})

    async def _send(self, type: str, id: Any, fields: dict[str, Any], *files: bytes) -> None:
        async def send() -> None:
            async with self._sending:
                with suppress(*_GONE):
                    await self._socket.send_text(json.dumps({"type": type, "id": id} | fields))
                    for file in files:
                        await self._socket.send_bytes(file)

        await asyncio.shield(send())  # a frame that has begun is sent whole, even if it is cancelled
