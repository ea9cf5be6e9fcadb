"""What Gradio's HTTP routes lack for `/generate`, added around them."""

import asyncio
import json
import re
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import gradio as gr
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from sdfast.server.failures import Failure, failure_of
from sdfast.server.guard import reply_with
from sdfast.web.cache import Cache

_RESULT_STREAM = re.compile(r"/gradio_api/(?:queue/data|call/(?:v2/)?generate/(\w+))$")
_BY_PLACE = re.compile(r"/gradio_api/(?:queue/join|(?:call|run|api)/[^/]+)/?$")
_RECONNECT_SECONDS = 1.0  # gradio_client opens a new stream for a call that comes just as the last one ends


def http_request(request: gr.Request) -> Request:
    assert request.request, "only calls over HTTP come here"
    return request.request


class Callers:
    """Knows who has left. A queued call's result goes out on a stream of its own, named by a session."""

    def __init__(self) -> None:
        self._streams: Counter[str] = Counter()

    @contextmanager
    def listening(self, session: str) -> Iterator[None]:
        self._streams += Counter([session])
        try:
            yield
        finally:
            self._streams -= Counter([session])

    def watch(self, request: gr.Request) -> Callable[[], Awaitable[bool]]:
        """A function to ask, time and again, whether the caller has left."""
        last_seen = float("inf")  # over plain HTTP, a caller may ask for the result at any later time
        http = http_request(request)
        queued = not re.search(r"/gradio_api/(run|api)/", http.url.path)

        async def has_left() -> bool:
            nonlocal last_seen
            if not queued:
                return await http.is_disconnected()
            if request.session_hash in self._streams:
                last_seen = time.monotonic()
            return time.monotonic() > last_seen + _RECONNECT_SECONDS

        return has_left


class CallGuard:
    """Keeps calls to files that were uploaded, and lets their lists of values stop early.

    Left alone, Gradio would download any URL that a caller passes for a file, however large. It also wants a
    value for every parameter, so that each new setting would break callers.
    """

    def __init__(self, app: ASGIApp, cache: Cache, callers: Callers, parameters: int) -> None:
        self._app, self._cache, self._callers, self._parameters = app, cache, callers, parameters

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or "/gradio_api/" not in (path := scope["path"]):
            return await self._app(scope, receive, send)
        request = Request(scope, receive)
        if request.method == "GET" and (stream := _RESULT_STREAM.search(path)):
            with self._callers.listening(stream[1] or request.query_params.get("session_hash", "")):
                return await self._app(scope, receive, send)
        if path.endswith("/gradio_api/upload"):
            await asyncio.to_thread(self._cache.trim)
        elif request.method == "POST":
            try:
                receive = _replay(self._mend(path, await request.body()), receive)
            except (Failure, HTTPException) as error:  # Gradio would answer 500
                return await reply_with(request, failure_of(error))(scope, receive, send)
        await self._app(scope, receive, send)

    def _mend(self, path: str, body: bytes) -> bytes:
        try:
            call = json.loads(body, object_hook=self._check_file)
        except (ValueError, RecursionError):  # what is not JSON names no file
            return body
        if not (_BY_PLACE.search(path) and isinstance(call, dict) and isinstance(call.get("data"), list)):
            return body
        if (missing := self._parameters - len(call["data"])) < 0:
            raise Failure("bad_request", f"/generate takes at most {self._parameters} values")
        return json.dumps(call | {"data": call["data"] + [None] * missing}).encode()

    def _check_file(self, fields: dict[str, Any]) -> dict[str, Any]:
        if "path" in fields and not self._cache.holds(Path(str(fields["path"]))):
            advice = "a file should be uploaded with handle_file, not named by path or URL"
            raise Failure("bad_request", advice)
        return fields


def _replay(body: bytes, receive: Receive) -> Receive:
    unread: list[Message] = [{"type": "http.request", "body": body}]

    async def replaying() -> Message:
        return unread.pop() if unread else await receive()

    return replaying
