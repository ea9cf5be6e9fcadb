"""Errors as visitors get them: in plain words, with a status, and without the server's paths."""

import re
from collections.abc import Sequence
from typing import Any

from starlette.exceptions import HTTPException

from sdfast.errors import Cancelled, KernelError, OutOfMemory, SdfastError
from sdfast.inputs.request import Request
from sdfast.server import log

STATUSES = {  # by code
    "bad_request": 400,
    "unauthorized": 401,
    "forbidden": 403,
    "not_found": 404,
    "method_not_allowed": 405,
    "too_large": 413,
    "busy": 429,
    "cancelled": 499,  # as nginx logs a client that has left
    "fault": 500,
    "load_failed": 500,
    "out_of_memory": 500,
    "loading": 503,
    "stopping": 503,
    "replica_lost": 503,
}
_CODES = {status: code for code, status in reversed(STATUSES.items())}
_ABSOLUTE_PATH = re.compile(r"""(?:^|[\s'"`(=])(?:~?/\S|[A-Za-z]:[/\\]|\\\\)""")


class Failure(SdfastError):
    """An error that is fit to send. `fields` are those of the request that it is about."""

    def __init__(self, code: str, message: str, fields: Sequence[str] = ()) -> None:
        super().__init__(code, message, fields)  # all three, so that it can be pickled
        self.code, self.message, self.fields = code, message, list(fields)

    def __str__(self) -> str:
        return self.message

    @property
    def status(self) -> int:
        return STATUSES[self.code]

    def describe(self) -> dict[str, Any]:
        """OpenAI's error object, and `fields` besides."""
        return {
            "message": self.message,
            "type": "invalid_request_error" if self.status < 429 else "server_error",
            "code": self.code,
            "param": next(iter(self.fields), None),
            "fields": self.fields,
        }


def invalid(field: str, message: str) -> Failure:
    return Failure("bad_request", message, [field])


def busy(reason: str) -> Failure:
    return Failure("busy", f"the server is busy {reason}: try again in a moment")


def stopped() -> Failure:
    return Failure("stopping", "the server stopped before this was done")


def failure_of(error: Exception, fields: Sequence[str] = ()) -> Failure:
    """A new exception, free of a traceback's tensors. An unforeseen error is logged whole."""
    if isinstance(error, Failure):
        return Failure(error.code, error.message, error.fields)
    if isinstance(error, HTTPException):
        return Failure(_CODES.get(error.status_code, "bad_request"), error.detail)
    if not isinstance(error, SdfastError):
        log.fault(error)
        kind = type(error).__name__
        return Failure("fault", f"the server ran into a fault ({kind}); its log has the details")
    message = without_paths(error.without_paths())
    for kind_of_error, code in (
        (Cancelled, "cancelled"),
        (OutOfMemory, "out_of_memory"),
        (KernelError, "fault"),
    ):
        if isinstance(error, kind_of_error):
            return Failure(code, message)
    return Failure("bad_request", message, fields or _fields_in(message))


def load_failure(name: object, error: Exception) -> Failure:
    """The log gets the paths, which whoever runs the server needs to mend it."""
    failure = failure_of(error)
    if isinstance(error, Failure | Cancelled):
        return failure
    if isinstance(error, SdfastError):
        log.note(f"{name} could not be loaded: {error}")
    return Failure("load_failed", f"{name} could not be loaded: {failure}")


def without_paths(message: str) -> str:
    """A last guard, for a path that its error does not carry, such as one inside a library's message.

    Whole clauses go because a path may hold spaces, so that nothing marks its end.
    """
    kept = ": ".join(clause for clause in message.split(": ") if not _ABSOLUTE_PATH.search(clause))
    return kept or "a file on the server cannot be used"


def _fields_in(message: str) -> list[str]:
    unknown = re.findall(r"unknown setting '(\w+)'", message)
    # Less quoted values.
    words = re.findall(r"\w+", re.sub(r", not [^;]*|unknown setting [^;]*", "", message))
    return unknown + [word for word in dict.fromkeys(words) if word in Request.model_fields]
