"""What every request passes, whatever its route: the rules of access, the limit of size, and the log."""

import asyncio
import json
import time
from collections.abc import Awaitable
from typing import Protocol, TypeVar

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, HTTPConnection
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from sdfast.server import limits, log
from sdfast.server.access import Access, is_loopback
from sdfast.server.failures import STATUSES, Failure, failure_of
from sdfast.server.jobs import Visitor
from sdfast.server.metrics import Metrics

Outcome = TypeVar("Outcome")

_NOTES = "sdfast.notes"  # the key in a request's scope
_RETRY_SECONDS = {"busy": 1, "loading": 5, "stopping": 5, "replica_lost": 1}
_NAMED_ROUTES = {"/v1/images/generations", "/v1/images/edits", "/v1/models", "/v1/live"}
_UNLOCKED = {"/health", "/health/live"}


class Logins(Protocol):
    """The page's."""

    def has(self, connection: HTTPConnection) -> bool: ...

    def form(self) -> Response: ...


class Guard:
    def __init__(self, app: ASGIApp, access: Access, metrics: Metrics, logins: Logins | None = None) -> None:
        self._app, self._access, self._metrics, self._logins = app, access, metrics, logins
        self._unlocked = _UNLOCKED | ({"/login", "/logout"} if logins else set())

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._app(scope, receive, send)
        began, status = time.perf_counter(), 0
        path = scope["path"].removeprefix(scope.get("root_path", ""))
        notes: dict[str, object] = {}
        scope[_NOTES] = notes
        connection = HTTPConnection(scope)

        async def send_noting(message: Message) -> None:
            nonlocal status
            status = status or message.get("status", 101)  # a WebSocket that is accepted has none
            await send(message)

        async def receive_checking() -> Message:
            message = await receive()
            # A socket may outlive its login. Nothing else that admitted it can change.
            if message["type"] == "websocket.receive" and self._access.locked:
                self._admit(connection, path)
            return message

        try:
            self._admit(connection, path)
            await self._app(scope, _within_limit(receive_checking), send_noting)
        except ClientDisconnect:
            status = STATUSES["cancelled"]
        except Exception as error:
            failure = failure_of(error)
            if not status:
                await self._refusal(connection, path, failure)(scope, receive, send_noting)
            elif status == 101:
                await send({"type": "websocket.close", "code": 1008, "reason": failure.code})
        finally:
            self._record(scope, path, status or STATUSES["cancelled"], time.perf_counter() - began, notes)

    def _admit(self, connection: HTTPConnection, path: str) -> None:
        access, headers = self._access, connection.headers
        # With no login, any site that the user visits could point its own name at loopback.
        if access.private and not is_loopback(connection.url.hostname or ""):
            advice = "behind a proxy, give --api-key, --auth or --no-auth"
            raise Failure("forbidden", f"this server answers only to localhost: {advice}")
        scheme, _, key = headers.get("authorization", "").partition(" ")
        if not (scheme.lower() == "bearer" and access.takes_key(key.strip())):
            if connection.scope.get("method") not in ("GET", "HEAD") and _is_foreign(connection):
                raise Failure("forbidden", "this server answers only to its own page, not to other sites'")
            logged_in = self._logins and self._logins.has(connection)
            if access.locked and path not in self._unlocked and not logged_in:
                advice = (
                    "send `Authorization: Bearer KEY`" if access.keys else "log in on the page, or at /login"
                )
                raise Failure("unauthorized", f"you are not logged in: {advice}")
        length = headers.get("content-length", "")
        if length.isdecimal() and int(length) > limits.UPLOAD_MB * 2**20:
            raise _too_large()

    def _refusal(self, connection: HTTPConnection, path: str, failure: Failure) -> Response:
        if self._logins and failure.code == "unauthorized" and path == "/":
            return self._logins.form()
        return reply_with(connection, failure)

    def _record(self, scope: Scope, path: str, status: int, seconds: float, notes: dict[str, object]) -> None:
        method = scope.get("method", "WebSocket")
        if "error" in notes:
            self._metrics.errors.labels(notes["error"]).inc()
        uneventful = status < 400 or (path == "/health" and status == 503)
        if method in ("GET", "HEAD") and uneventful and not path.startswith("/v1/"):
            return  # probes, scrapes and the page's files
        route = path if path in _NAMED_ROUTES else "other"
        self._metrics.requests.labels(route, status).inc()
        if scope["type"] == "http":
            self._metrics.request_seconds.labels(route).observe(seconds)
        address = visitor_of(HTTPConnection(scope)).address
        facts = "".join(f" {name}={value}" for name, value in notes.items())
        log.request(f"{address} {method} {path[:200]} {status} {1e3 * seconds:.0f} ms{facts}")


def _is_foreign(connection: HTTPConnection) -> bool:
    """Whether a browser sends this for another site's page. For a WebSocket, only its origin tells."""
    headers = connection.headers
    if site := headers.get("sec-fetch-site"):
        return site not in ("same-origin", "none")
    own = [headers.get("host", ""), *headers.get("x-forwarded-host", "").replace(",", " ").split()]
    return "origin" in headers and headers["origin"].partition("://")[2].lower() not in map(str.lower, own)


def _too_large() -> Failure:
    return Failure("too_large", f"the request is past the limit of {limits.UPLOAD_MB} MB")


def _within_limit(receive: Receive) -> Receive:
    """For a body that does not give its length."""
    room = limits.UPLOAD_MB * 2**20

    async def counting() -> Message:
        nonlocal room
        message = await receive()
        room -= len(message.get("body", b""))
        if room < 0:
            raise HTTPException(413, str(_too_large()))  # the one kind that a form's parser lets through
        return message

    return counting


def note(connection: HTTPConnection, **facts: object) -> None:
    """Add to the request's line in the log. Never a prompt."""
    connection.scope[_NOTES].update(facts)


def visitor_of(connection: HTTPConnection, name: str = "") -> Visitor:
    return Visitor(connection.client.host if connection.client else "-", name)


def reply_with(connection: HTTPConnection, failure: Failure) -> Response:
    note(connection, error=failure.code)
    headers = {"Retry-After": str(_RETRY_SECONDS[failure.code])} if failure.code in _RETRY_SECONDS else {}
    if failure.code == "unauthorized":
        headers["WWW-Authenticate"] = "Bearer"
    return json_reply({"error": failure.describe()}, failure.status, headers)


def json_reply(content: object, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    """In ASCII, since a reply may quote half of a surrogate pair, which JSON allows and UTF-8 does not."""
    return Response(json.dumps(content), status, headers, "application/json")


async def while_connected(receive: Receive, work: Awaitable[Outcome]) -> Outcome:
    """Cancel the work if the client leaves. The request's body must have been read."""

    async def leave() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass

    working, leaving = asyncio.ensure_future(work), asyncio.ensure_future(leave())
    try:
        await asyncio.wait([working, leaving], return_when=asyncio.FIRST_COMPLETED)
        if not working.done():
            raise ClientDisconnect
        return working.result()
    finally:
        working.cancel()
        leaving.cancel()
