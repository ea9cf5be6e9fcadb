"""`sdfast ui`: the web app."""

import webbrowser
from typing import Annotated

import typer

from sdfast.cli.options import ModelFlags, shared_flags
from sdfast.cli.serving import HostFlag, KeysFlag, NoAuthFlag, PortFlag, run_until_stopped
from sdfast.precision import Precision
from sdfast.server.access import Access


def register(app: typer.Typer) -> None:
    app.command()(ui)


@shared_flags
def ui(
    *,
    host: HostFlag = "127.0.0.1",
    port: PortFlag = None,
    auth: Annotated[
        str | None, typer.Option(metavar="USER:PASSWORD", envvar="SDFAST_AUTH", help="Ask for this login.")
    ] = None,
    api_key: KeysFlag = None,
    no_auth: NoAuthFlag = False,
    browse: Annotated[bool, typer.Option("--open", help="Open the page in your browser.")] = False,
    precision: Annotated[
        Precision | None,
        typer.Option(case_sensitive=False, help="fast starts the page with its Fast precision switch on."),
    ] = None,
    model: ModelFlags,
) -> None:
    """Draw in the browser, and compare stock with accelerated."""
    access = Access.from_flags(host, port, auth, no_auth, api_key)

    from sdfast.server.offer import offer_models
    from sdfast.web.server import serve

    models = offer_models(model.model, fall_back=True, precision=precision, **model.options)
    run_until_stopped(serve(models, access), lambda url: browse and webbrowser.open(url))
