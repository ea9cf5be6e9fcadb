"""The page's login: a form, and a cookie that stands for it. gradio_client logs in through the same route."""

import secrets
from pathlib import Path

import fastapi
from fastapi.responses import HTMLResponse, RedirectResponse
from starlette.requests import HTTPConnection

from sdfast.server.access import Access
from sdfast.server.failures import Failure
from sdfast.server.guard import json_reply

_FORM = Path(__file__).with_name("login.html")
_MOST = 10_000  # a script may log in at every run, and never out
_NO_STORE = {"Cache-Control": "no-store"}


class Logins:
    def __init__(self, access: Access) -> None:
        self._access = access
        self._cookie = f"sdfast-{secrets.token_hex(4)}"  # servers on other ports share a host's cookies
        self._tokens: dict[str, None] = {}  # oldest first

    def has(self, connection: HTTPConnection) -> bool:
        return connection.cookies.get(self._cookie, "") in self._tokens

    def routes(self) -> fastapi.APIRouter:
        router = fastapi.APIRouter(include_in_schema=False)
        router.add_api_route("/login", self._log_in, methods=["POST"])
        router.add_api_route("/login", lambda: RedirectResponse("./", 302, _NO_STORE))
        router.add_api_route("/logout", self._log_out)
        return router

    def form(self, remark: str = "") -> fastapi.Response:
        return HTMLResponse(_FORM.read_text("utf-8").replace("{remark}", remark), 401, _NO_STORE)

    async def _log_in(self, request: fastapi.Request) -> fastapi.Response:
        async with request.form(max_files=0) as form:
            user, password = (str(form.get(name, "")) for name in ("username", "password"))
        from_browser = "text/html" in request.headers.get("accept", "")
        if self._access.locked and not self._access.takes_login(user, password):
            if from_browser:
                return self.form("That name or password is wrong.")
            raise Failure("unauthorized", "that name or password is wrong")
        self._tokens[token := secrets.token_urlsafe(32)] = None
        if len(self._tokens) > _MOST:
            del self._tokens[next(iter(self._tokens))]
        response = RedirectResponse("./", 303) if from_browser else json_reply({"success": True})
        response.set_cookie(self._cookie, token, httponly=True, secure=request.url.scheme == "https")
        return response

    async def _log_out(self, request: fastapi.Request) -> fastapi.Response:
        self._tokens.pop(request.cookies.get(self._cookie, ""), None)
        response = RedirectResponse("./", 302, _NO_STORE)
        response.delete_cookie(self._cookie)
        return response
