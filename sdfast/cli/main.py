"""Gathers the commands, and ends them with one line when something is wrong.

Commands import torch and diffusers inside their functions, so that help and bad input are answered at once.
"""

import io
import logging
import os
import pkgutil
import sys
import warnings
from collections.abc import Sequence
from importlib import import_module
from typing import Any, NoReturn

import typer
from typer.core import TyperGroup

from sdfast.cli import commands
from sdfast.errors import SdfastError
from sdfast.terminal import printable


class _Commands(TyperGroup):
    def invoke(self, ctx: Any) -> Any:
        try:
            return super().invoke(ctx)
        except typer.BadParameter as error:
            _fail(error.format_message(), 2)
        except SdfastError as error:
            _fail(str(error), 1)
        except BrokenPipeError:
            raise  # as in `sdfast ... | head`, which typer ends quietly
        except OSError as error:
            _fail(f"{error.filename}: {error.strerror}" if error.filename else str(error), 1)
        except MemoryError:
            _fail("out of memory", 1)
        except KeyboardInterrupt:
            _fail("interrupted", 130)


def _fail(message: str, status: int) -> NoReturn:
    print("error:", printable(" ".join(message.splitlines())), file=sys.stderr)
    raise typer.Exit(status)


def _create_app() -> typer.Typer:
    app = typer.Typer(
        cls=_Commands,
        callback=lambda: None,  # keeps this a group of commands, however few there are
        help="Draw a scribble, get a picture: SD 1.5 or SDXL with a ControlNet, on fused CUDA kernels.",
        no_args_is_help=True,
        add_completion=False,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
    )
    for module in pkgutil.iter_modules(commands.__path__):
        import_module(f"{commands.__name__}.{module.name}").register(app)
    return app


app = _create_app()


def main(arguments: Sequence[str] | None = None) -> None:
    """Run a command line, by default this process's own, and exit with its status."""
    for library in ("TRANSFORMERS", "DIFFUSERS", "HF_HUB"):  # their advice is meant for programmers
        os.environ.setdefault(f"{library}_VERBOSITY", "error")
    if not sys.warnoptions:
        warnings.simplefilter("ignore")
    logging.getLogger("sdfast").addHandler(logging.NullHandler())  # commands show a result's notices instead
    if isinstance(sys.stdout, io.TextIOWrapper):  # a pipe on Windows cannot spell every file's name
        sys.stdout.reconfigure(errors="backslashreplace")
    app(arguments, prog_name="sdfast")
