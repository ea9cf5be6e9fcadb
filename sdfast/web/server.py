"""Adds the page, its routes and `/generate` to the server."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path

import fastapi
import gradio as gr
from fastapi.middleware import Middleware
from fastapi.staticfiles import StaticFiles

from sdfast.resources import resource
from sdfast.server import hosting, limits
from sdfast.server.access import Access
from sdfast.server.app import create_app
from sdfast.server.model_cache import ModelCache
from sdfast.server.service import LocalService
from sdfast.server.worker import Worker
from sdfast.web.api import PARAMETERS, add_api
from sdfast.web.cache import Cache, private_cache
from sdfast.web.calls import Callers, CallGuard
from sdfast.web.logins import Logins
from sdfast.web.routes import page_routes

_STATIC = Path(__file__).with_name("static")
_START = 'import(new URL("studio/static/main.js", document.baseURI)).then((main) => main.start())'


@contextmanager
def serve(models: ModelCache, access: Access) -> Iterator[hosting.Server]:
    with (
        private_cache() as cache,
        closing(Worker(limits.WAITING_UPLOADS, preparers=0)) as reader,
        hosting.serve(models, access, partial(_create_app, cache, reader)) as server,
    ):
        yield server


def _create_app(cache: Cache, reader: Worker, service: LocalService, access: Access) -> fastapi.FastAPI:
    logins = Logins(access)
    app = create_app(service, access, logins)
    app.include_router(logins.routes())
    app.include_router(page_routes(service, reader, access), include_in_schema=False)
    app.mount("/studio/static", StaticFiles(directory=_STATIC))
    app.mount("/studio/examples", StaticFiles(directory=resource("assets", "examples")))
    _mount_gradio(app, service, cache)
    return app


def _mount_gradio(app: fastapi.FastAPI, service: LocalService, cache: Cache) -> None:
    """Options that could expose something are spelled out: left unset, they come from the environment."""
    callers = Callers()
    with gr.Blocks(title="sdfast", analytics_enabled=False, fill_width=True) as blocks:
        gr.HTML((_STATIC / "page.html").read_text("utf-8"), js_on_load=_START, apply_default_css=False)
        add_api(service, cache, callers)
    guard = Middleware(CallGuard, cache=cache, callers=callers, parameters=len(PARAMETERS))
    sans, mono = (gr.themes.LocalFont(f"IBM Plex {kind}", (400, 700)) for kind in ("Sans", "Mono"))
    gr.mount_gradio_app(
        app,
        blocks,
        "/",
        mcp_server=False,
        ssr_mode=False,
        run_history=False,
        enable_monitoring=False,
        show_error=False,
        allowed_paths=[str(_STATIC)],
        max_file_size=f"{limits.UPLOAD_MB}mb",
        app_kwargs={"middleware": [guard]},
        theme=gr.themes.Base(font=[sans, "system-ui", "sans-serif"], font_mono=[mono, "monospace"]),
        head='<link rel="stylesheet" href="studio/static/style.css">',
        favicon_path=str(_STATIC / "logo.svg"),
        footer_links=["api"],
    )
