"""`sdfast ui`: the web app."""

import dataclasses
import os
import signal
import sys
import time
import webbrowser
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from sdfast.cli.options import ModelFlags, shared_flags
from sdfast.precision import Precision
from sdfast.web.access import Access

if TYPE_CHECKING:
    from sdfast.engine import Engine
    from sdfast.web.model_cache import ModelCache


def register(app: typer.Typer) -> None:
    app.command()(ui)


@shared_flags
def ui(
    *,
    host: Annotated[
        str, typer.Option(metavar="ADDRESS", help="Where to listen. Other than loopback, it needs --auth.")
    ] = "127.0.0.1",
    port: Annotated[
        int | None, typer.Option(min=1, max=65535, metavar="N", help="Default: the first free one from 7860.")
    ] = None,
    auth: Annotated[
        str | None, typer.Option(metavar="USER:PASSWORD", envvar="SDFAST_AUTH", help="Ask for this login.")
    ] = None,
    no_auth: Annotated[
        bool, typer.Option("--no-auth", help="Let in anyone who can reach the address, with no login.")
    ] = False,
    browse: Annotated[bool, typer.Option("--open", help="Open the page in your browser.")] = False,
    precision: Annotated[
        Precision | None,
        typer.Option(case_sensitive=False, help="fast starts the page with its Fast precision switch on."),
    ] = None,
    model: ModelFlags,
) -> None:
    """Draw in the browser, and compare stock with accelerated."""
    access = Access.from_flags(host, port, auth, no_auth)

    from sdfast.web.server import serve

    model_cache = model_cache_for(model, precision)
    server = None
    with _stoppable(), ExitStack() as stack:
        server = stack.enter_context(serve(model_cache, access))
        print(f"sdfast is at {server.url}", flush=True)
        if browse:
            webbrowser.open(server.url)
        server.opening.result()
        if model_cache.banner:
            print(f"note: opening on {model_cache.first}.", model_cache.banner, file=sys.stderr)
        print(f"{model_cache.first} is ready. Ctrl+C stops the server.", flush=True)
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


def model_cache_for(flags: ModelFlags, precision: Precision | None = None) -> "ModelCache":
    """The configured models and the folder's, and the flags' own, which alone gets their other parts."""
    from sdfast.models import ModelFolder, read_catalog
    from sdfast.models.family import FAMILIES
    from sdfast.models.sources.locations import label
    from sdfast.web.menu import Menu
    from sdfast.web.model_cache import ModelCache, ModelChoice

    catalog, folder = read_catalog(flags.config), ModelFolder(flags.models) if flags.models else None
    source = flags.model or "sd15"
    name = {known.lower(): known for known in catalog.models}.get(source.lower())
    if folder and not name:
        file = Path(folder.resolve("checkpoint", source)).absolute()
        name = {path: listed for listed, path in folder.files("checkpoint").items()}.get(file)
    name = name or label(source)
    if flags.preset:
        catalog.preset(flags.preset)

    def flags_for(model: str, preset: str | None) -> ModelFlags:
        if model == name:
            return dataclasses.replace(flags, preset=preset)
        source = str(menu.checkpoints.get(model, model))
        return dataclasses.replace(
            flags, model=source, preset=preset, controlnet=None, vae=None, lora=None, prediction=None
        )

    def load(choice: ModelChoice) -> "Engine":
        engine = flags_for(*choice).load(model_cache.lender(choice), precision)
        model = engine.model  # those of --lora stay, whatever a visitor picks
        model.own_loras, model.loras = model.own_loras + model.loras, ()
        return engine

    def own_loras(model: str, preset: str | None) -> list[str]:
        """In either family, since only its tensors may tell, and a picture's label is no path to look at."""
        preset, listed = preset if preset in menu.presets else None, model in catalog.models
        recipes = [catalog.recipe(model if listed else family, preset, family) for family in FAMILIES]
        loras = dict.fromkeys(lora for recipe in recipes for lora in recipe.loras)
        return [*loras, *(flags_for(model, None).lora or ())]

    presets = {known.lower(): preset.family for known, preset in catalog.presets.items()}
    menu = Menu(list(dict.fromkeys([name, *catalog.models])), presets, folder, own_loras)
    as_shipped = not (flags.model or flags.controlnet or flags.vae or flags.lora or flags.prediction)
    model_cache = ModelCache(
        load,
        menu,
        first=ModelChoice(name, flags.preset and flags.preset.lower()),
        fall_back=as_shipped,
        room=1 if flags.low_memory else ModelCache.room,
        shares=not flags.low_memory,
    )
    return model_cache
