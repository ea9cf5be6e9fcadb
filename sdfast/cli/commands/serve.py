"""`sdfast serve`: the API, without the page."""

from typing import Annotated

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
    precision: Annotated[
        Precision | None, typer.Option(case_sensitive=False, help="For the requests that name none.")
    ] = None,
    model: ModelFlags,
) -> None:
    """Serve OpenAI's Images API and a live stream, without the page."""
    access = Access.from_flags(host, port, None, no_auth, api_key)

    from sdfast.server import hosting
    from sdfast.server.offer import offer_models

    models = offer_models(model.model, precision=precision, **model.options)
    run_until_stopped(hosting.serve(models, access))
