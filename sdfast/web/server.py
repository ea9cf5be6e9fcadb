"""Puts the page, its routes and the API on one Gradio server."""

import threading
import time
from collections.abc import Callable, Iterator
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
from sdfast.web.environment import variable
from sdfast.web.guards import FileGuard, log_out, require_own_page
from sdfast.web.loader import Loader
from sdfast.web.model_cache import ModelCache
from sdfast.web.routes import page_routes
from sdfast.web.worker import Worker

_STATIC = Path(__file__).with_name("static")
_START = 'import(new URL("studio/static/main.js", document.baseURI)).then((main) => main.start())'


class Server(NamedTuple):
    url: str
    opening: Future[None]  # of the first model, which the page does not wait for
    threads: Callable[[], list[threading.Thread]]  # those that run jobs

    def wait_for_jobs(self, seconds: float) -> bool:
        """Once stopped, give the jobs this long to reach their next report. Returns whether all ended."""
        deadline = time.monotonic() + seconds
        for thread in self.threads():
            thread.join(max(0, deadline - time.monotonic()))
        return not any(thread.is_alive() for thread in self.threads())


@contextmanager
def serve(model_cache: ModelCache, access: Access) -> Iterator[Server]:
    with (
        private_cache() as cache,
        closing(Worker(limits.WAITING_JOBS)) as worker,
        closing(Worker(limits.WAITING_UPLOADS)) as reader,
        closing(Loader(model_cache, worker)) as loader,
    ):
        with gr.Blocks(title="sdfast", analytics_enabled=False, fill_width=True) as blocks:
            page = (_STATIC / "page.html").read_text("utf-8")
            gr.HTML(page, js_on_load=_START, apply_default_css=False)
            add_api(blocks, loader, cache)
        blocks.queue(max_size=limits.WAITING_JOBS)

        guards = [*([Depends(require_own_page)] if access.private else []), Depends(FileGuard(cache))]
        app_options = {
            "routes": [
                *page_routes(loader, reader, guards).routes,
                Route("/logout", log_out),
                Mount("/studio/static", StaticFiles(directory=_STATIC)),
                Mount("/studio/examples", StaticFiles(directory=resource("assets", "examples"))),
            ],
            "dependencies": guards,
            "middleware": [Middleware(RequestBodyLimitMiddleware, max_body_size=limits.UPLOAD_MB * 2**20)],
        }
        try:
            # Gradio calls its own address as it starts. Downloads begin afterwards, and keep the proxy.
            with variable("no_proxy", "*"):
                url = _launch(blocks, access, app_options)
            loader.start()
            yield Server(
                url, loader.opening.outcome, lambda: [*worker.threads, *reader.threads, *loader.threads]
            )
        finally:
            for each in (loader, worker, reader):
                each.close()  # first, or the server would wait for the replies that wait for it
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
