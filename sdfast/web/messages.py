"""Errors as visitors get them: in plain words, and without the server's paths."""

import re
import sys
import traceback
from collections.abc import Sequence
from typing import Any

import torch

from sdfast.errors import SdfastError
from sdfast.inputs.request import RequestError
from sdfast.web.controls import SETTINGS

_ANY_PATH = re.compile(r"[/\\]")
_ABSOLUTE_PATH = re.compile(r"""(?:^|[\s'"`(=])(?:~?/\S|[A-Za-z]:[/\\]|\\\\)""")


class SettingsError(SdfastError):
    """An error about some of the fields of `Request`, which the page shows under its own labels."""

    def __init__(self, message: str, fields: Sequence[str]) -> None:
        super().__init__(message)
        self.fields = list(fields)


def in_plain_words(error: Exception) -> SdfastError:
    """An error for people, and free of a traceback's tensors. An unforeseen one is logged whole."""
    if isinstance(error, SettingsError):
        return SettingsError(str(error), error.fields)
    if isinstance(error, RequestError):
        words = re.findall(r"\w+", re.sub(r", not [^;]*", "", str(error)))  # less the values that it quotes
        return SettingsError(str(error), [word for word in dict.fromkeys(words) if word in SETTINGS])
    if isinstance(error, SdfastError):
        return SdfastError(str(error))
    if isinstance(error, torch.OutOfMemoryError):
        return SdfastError("the server's GPU is out of memory")
    traceback.print_exception(error)
    return SdfastError(f"the server ran into a fault ({type(error).__name__}); its log has the details")


def error_event(error: Exception) -> dict[str, Any]:
    error = in_plain_words(error)
    if isinstance(error, SettingsError):
        return {"error": str(error), "fields": error.fields}
    return {"error": without_paths(str(error))}


def why_not_loaded(model: object, message: str) -> str:
    """Here a relative path is the server's too, and a hub id cannot be told from one."""
    message = re.sub(r"cannot download \S+:", "cannot download it:", message)
    return f"{model} could not be loaded: {without_paths(message, _ANY_PATH)}"


def without_paths(message: str, path: re.Pattern[str] = _ABSOLUTE_PATH) -> str:
    """A message less the clauses that hold a path, and logged whole if there are any.

    Whole clauses go because a path may hold spaces, so that nothing marks its end.
    """
    if not path.search(message):
        return message
    print("note:", message, file=sys.stderr)
    kept = ": ".join(clause for clause in message.split(": ") if not path.search(clause))
    return kept or "the server's log has the details"
