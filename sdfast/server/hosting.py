"""Runs the server in this process: uvicorn on a thread, and the models beside it."""

import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from typing import NamedTuple

import uvicorn
from starlette.types import ASGIApp

from sdfast.errors import SdfastError
from sdfast.models.sources.waits import result_of
from sdfast.server import limits, log
from sdfast.server.access import Access
from sdfast.server.app import create_app
from sdfast.server.model_cache import ModelCache
from sdfast.server.service import LocalService

_PORTS = range(7860, 7960)


class Server(NamedTuple):
    url: str
    service: LocalService

    def wait_until_ready(self) -> str:
        """The server answers before its first model has loaded. This names that model, or raises."""
        result_of(self.service.loader.opening.outcome)
        models = self.service.models
        if models.banner:
            log.note(f"opening on {models.first}. {models.banner}")
        return str(models.first)

    def wait_for_jobs(self, seconds: float) -> bool:
        """Once stopped, give the jobs this long to reach their next report. Returns whether all ended."""
        deadline = time.monotonic() + seconds
        for thread in self.service.threads:
            thread.join(max(0, deadline - time.monotonic()))
        return not any(thread.is_alive() for thread in self.service.threads)


@contextmanager
def serve(
    models: ModelCache, access: Access, make_app: Callable[[LocalService, Access], ASGIApp] = create_app
) -> Iterator[Server]:
    with (
        listen(access) as listener,
        closing(LocalService(models)) as service,
        answering(make_app(service, access), listener, access) as url,
        closing(service),  # before uvicorn stops, or that would wait for the replies that wait for jobs
    ):
        service.loader.start()
        yield Server(url, service)


@contextmanager
def answering(app: ASGIApp, listener: socket.socket, access: Access) -> Iterator[str]:
    """Runs uvicorn on a thread, and gives its URL."""
    config = uvicorn.Config(
        app,
        log_config=None,
        access_log=False,
        lifespan="on",
        ws_max_size=limits.UPLOAD_MB * 2**20,
        ws_per_message_deflate=False,  # frames are compressed already, and it would take milliseconds
        timeout_graceful_shutdown=2,
    )
    server, url = uvicorn.Server(config), url_of(access.host, listener.getsockname()[1])
    thread = threading.Thread(target=server.run, args=([listener],), name="sdfast-http", daemon=True)
    thread.start()
    try:
        while not server.started:
            if not thread.is_alive():
                raise SdfastError("the server could not start")
            time.sleep(0.01)
        yield url
    finally:
        server.should_exit = True
        thread.join(5)


def listen(access: Access) -> socket.socket:
    """The socket names its protocol, since only then does asyncio send small messages without delay."""
    for port in [access.port] if access.port else _PORTS:
        try:
            found = socket.getaddrinfo(access.host.strip("[]"), port, type=socket.SOCK_STREAM)
        except OSError:
            break
        family, kind, _, _, address = min(found, key=lambda each: each[0] != socket.AF_INET)
        listener = socket.socket(family, kind, socket.IPPROTO_TCP)
        try:
            if sys.platform != "win32":  # where it would let two servers have one port
                listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            listener.bind(address)
            listener.listen()
            return listener
        except OSError:
            listener.close()
    place = f"{access.host}, port {access.port}" if access.port else access.host
    raise SdfastError(f"cannot listen on {place}: try another --port or --host")


def url_of(host: str, port: int) -> str:
    host = {"0.0.0.0": "localhost", "::": "localhost"}.get(host.strip("[]"), host.strip("[]"))
    return f"http://[{host}]:{port}/" if ":" in host else f"http://{host}:{port}/"
