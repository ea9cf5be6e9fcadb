"""Checks on requests: on ours, that they are logged in, and on Gradio's too, that they keep to the limits."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from fastapi import HTTPException, Request
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import RedirectResponse

from sdfast.web.access import is_loopback
from sdfast.web.cache import Cache


async def require_login(request: Request) -> None:
    if not await request.app.is_authenticated(request):
        raise HTTPException(401, "you are not logged in: log in from another tab, and this drawing stays")


async def log_out(request: Request) -> RedirectResponse:
    """End this browser's login. Gradio's own route ends everyone's, since all have the one user name."""
    response = RedirectResponse("./", 302, headers={"Cache-Control": "no-store"})
    for name, token in request.cookies.items():
        if token in request.app.tokens:
            response.delete_cookie(name)
    for token in request.cookies.values():
        request.app.tokens.pop(token, None)
    return response


async def require_own_page(request: Request) -> None:
    """With no login, any site that the user visits could post here, or point its own name at loopback."""
    if not is_loopback(request.url.hostname or ""):
        raise HTTPException(
            403, "this server answers only to localhost: behind a proxy, give --auth or --no-auth"
        )
    if request.method == "POST" and request.headers.get("sec-fetch-site") == "cross-site":
        raise HTTPException(403, "this server answers only to its own page")


class FileGuard:
    """Keeps the API to files that were uploaded, and those within the cache's size.

    Left alone, Gradio would download any URL that a caller passes for a file, however large.
    """

    def __init__(self, cache: Cache) -> None:
        self._cache = cache

    async def __call__(self, request: Request) -> None:
        if request.method != "POST" or "/gradio_api/" not in request.url.path:
            return
        if request.url.path.endswith("/gradio_api/upload"):
            await require_login(request)
            await run_in_threadpool(self._cache.trim)
            return
        with suppress(ValueError):  # what is not JSON names no file
            json.loads(await request.body(), object_hook=self._check)

    def _check(self, fields: dict[str, Any]) -> dict[str, Any]:
        if "path" in fields and not self._cache.holds(Path(str(fields["path"]))):
            raise HTTPException(400, "a file should be uploaded with handle_file, not named by path or URL")
        return fields
