"""`sdfast serve`: the API, without the page."""

from typing import Annotated, Any

import typer

from sdfast.cli.options import ModelFlags, shared_flags
from sdfast.cli.serving import HostFlag, KeysFlag, NoAuthFlag, PortFlag, run_until_stopped
from sdfast.precision import Precision
from sdfast.server.access import Access


def register(app: typer.Typer) -> None:
    app.command()(serve)


@shared_flags
def serve(
    *,
    host: HostFlag = "127.0.0.1",
    port: PortFlag = None,
    api_key: KeysFlag = None,
    no_auth: NoAuthFlag = False,
    replicas: Annotated[
        str | None,
        typer.Option(metavar="N|auto", help="Run so many copies on Ray Serve; auto is one for each GPU."),
    ] = None,
    precision: Annotated[
        Precision | None, typer.Option(case_sensitive=False, help="For the requests that name none.")
    ] = None,
    model: ModelFlags,
) -> None:
    """Serve OpenAI's Images API and a live stream, without the page."""
    access = Access.from_flags(host, port, None, no_auth, api_key)
    options: dict[str, Any] = model.options | {"precision": precision}
    count = _count(replicas) if replicas else None

    from sdfast.server import hosting
    from sdfast.server.cluster.private import serve_replicas
    from sdfast.server.offer import offer_models

    if replicas:
        run_until_stopped(serve_replicas(model.model, options, count, access))
    else:
        run_until_stopped(hosting.serve(offer_models(model.model, **options), access))


def _count(replicas: str) -> int | None:
    if replicas.lower() == "auto":
        return None
    if not (replicas.isdecimal() and int(replicas)):
        raise typer.BadParameter("it should be auto, or a number from 1", param_hint="--replicas")
    return int(replicas)
