"""How a reader declines."""

from typing import Any


class Unsupported(Exception):
    """Something that no network of ours reproduces. It runs on stock code instead."""


def require(condition: Any, otherwise: str) -> None:
    if not condition:
        raise Unsupported(otherwise)
