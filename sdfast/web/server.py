"""Puts the page, its routes and the API on one Gradio server."""

from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import gradio as gr
from fastapi import Depends
from fastapi.middleware import Middleware
from fastapi.staticfiles import StaticFiles
from starlette.middleware.body_limit import RequestBodyLimitMiddleware
from starlette.routing import Mount, Route

from sdfast.errors import SdfastError
from sdfast.resources import resource
from sdfast.web import limits
from sdfast.web.access import Access
from sdfast.web.api import add_api
from sdfast.web.cache import private_cache
from sdfast.web.guards import FileGuard, log_out, require_own_page
from sdfast.web.model_cache import ModelCache
from sdfast.web.routes import page_routes
from sdfast.web.worker import Worker

_STATIC = Path(__file__).with_name("static")
_START = 'import(new URL("studio/static/main.js", document.baseURI)).then((main) => main.start())'


class Server(NamedTuple):
    url: str
    opening: Future[None]  # of the first model, which the page does not wait for


@contextmanager
def serve(model_cache: ModelCache, access: Access) -> Iterator[Server]:
    with (
        private_cache() as cache,
        closing(Worker(limits.WAITING_JOBS)) as worker,
        closing(Worker(limits.WAITING_UPLOADS)) as reader,
    ):
        with gr.Blocks(title="sdfast", analytics_enabled=False, fill_width=True) as blocks:
            page = (_STATIC / "page.html").read_text("utf-8")
            gr.HTML(page, js_on_load=_START, apply_default_css=False)
            add_api(model_cache, worker, cache)
        blocks.queue(max_size=limits.WAITING_JOBS)

        guards = [*([Depends(require_own_page)] if access.private else []), Depends(FileGuard(cache))]
        app_options = {
            "routes": [
                *page_routes(model_cache, worker, reader, guards).routes,
                Route("/logout", log_out),
                Mount("/studio/static", StaticFiles(directory=_STATIC)),
                Mount("/studio/examples", StaticFiles(directory=resource("assets", "examples"))),
            ],
            "dependencies": guards,
            "middleware": [Middleware(RequestBodyLimitMiddleware, max_body_size=limits.UPLOAD_MB * 2**20)],
        }
        opening = worker.submit(model_cache.open_first, for_all=True).outcome
        try:
            yield Server(_launch(blocks, access, app_options), opening)
        finally:
            worker.close()  # first, or the server would wait for the replies that wait for it
            blocks.close(verbose=False)


def _launch(blocks: gr.Blocks, access: Access, app_options: dict[str, Any]) -> str:
    """Options that could expose something are spelled out: left unset, they come from the environment."""
    sans, mono = (gr.themes.LocalFont(f"IBM Plex {kind}", (400, 700)) for kind in ("Sans", "Mono"))
    host = f"[{access.host.strip('[]')}]" if ":" in access.host else access.host
    try:
        _, url, _ = blocks.launch(
            server_name=host,
            server_port=access.port,
            auth=access.login,
            share=False,
            mcp_server=False,
            ssr_mode=False,
            run_history=False,
            enable_monitoring=False,
            allowed_paths=[str(_STATIC)],
            max_file_size=f"{limits.UPLOAD_MB}mb",
            state_session_capacity=100,
            app_kwargs=app_options,
            theme=gr.themes.Base(font=[sans, "system-ui", "sans-serif"], font_mono=[mono, "monospace"]),
            head='<link rel="stylesheet" href="studio/static/style.css">',
            favicon_path=_STATIC / "logo.svg",
            footer_links=["api"],
            quiet=True,
            inline=False,
            prevent_thread_lock=True,
        )
    except OSError:
        place = f"{access.host}, port {access.port}" if access.port else access.host
        raise SdfastError(f"cannot listen on {place}: try another --port or --host") from None
    return url
