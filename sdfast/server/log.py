"""The server's log. All that it writes passes here, since any of it may quote a visitor."""

import logging
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from sdfast.terminal import printable

_logger = logging.getLogger("sdfast.server")


def request(line: str) -> None:
    _logger.info(printable(line))


def note(message: str) -> None:
    _logger.warning("note: %s", printable(message))


def fault(error: BaseException) -> None:
    """The lines after the first are indented, so that none can pass for an entry of its own."""
    lines = "".join(traceback.format_exception(error)).rstrip().split("\n")
    _logger.error("\n    ".join(map(printable, lines)))


@contextmanager
def to_stderr() -> Iterator[None]:
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    _logger.setLevel(logging.INFO)
    _logger.addHandler(handler)
    try:
        yield
    finally:
        _logger.removeHandler(handler)
