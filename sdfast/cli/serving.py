"""What `sdfast serve` and `sdfast ui` share: the flags of access, and a server's life in a terminal."""

import os
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from typing import Annotated, Protocol

import typer

from sdfast.server import log
from sdfast.terminal import printable

HostFlag = Annotated[
    str,
    typer.Option(metavar="ADDRESS", help="Where to listen. Other than loopback, it needs a login or a key."),
]
PortFlag = Annotated[
    int | None, typer.Option(min=1, max=65535, metavar="N", help="Default: the first free one from 7860.")
]
KeysFlag = Annotated[
    list[str] | None,
    typer.Option(metavar="KEY", envvar="SDFAST_API_KEY", help="Ask for this Bearer token; repeat for more."),
]
NoAuthFlag = Annotated[
    bool, typer.Option("--no-auth", help="Let in anyone who can reach the address, with no login.")
]


class Server(Protocol):
    @property
    def url(self) -> str: ...

    def wait_until_ready(self) -> str: ...

    def wait_for_jobs(self, seconds: float) -> bool: ...


def run_until_stopped(
    serving: AbstractContextManager[Server], on_start: Callable[[str], object] = lambda url: None
) -> None:
    server = None
    with _stoppable(), log.to_stderr(), ExitStack() as stack:
        server = stack.enter_context(serving)
        print(f"sdfast is at {server.url}", flush=True)
        on_start(server.url)
        print(f"{printable(server.wait_until_ready())} is ready. Ctrl+C stops the server.", flush=True)
        while True:
            time.sleep(3600)
    if server and not server.wait_for_jobs(seconds=2):
        os._exit(0)  # Python aborts if it shuts down around a thread that is inside PyTorch


@contextmanager
def _stoppable() -> Iterator[None]:
    """Ctrl+C ends the block quietly, and so does a service manager's stop."""
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with suppress(KeyboardInterrupt):
            yield
    finally:
        signal.signal(signal.SIGTERM, previous)
