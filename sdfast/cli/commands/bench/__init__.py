"""`sdfast bench`. Every module here has a `register(bench)` that adds its part of the command."""

import pkgutil
from importlib import import_module

import typer


def register(app: typer.Typer) -> None:
    bench = typer.Typer(rich_markup_mode=None)
    for module in pkgutil.iter_modules(__path__):
        import_module(f"{__name__}.{module.name}").register(bench)
    app.add_typer(bench, name="bench")
