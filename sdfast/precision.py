"""How much the kernels may round. Requests and backends both name it, and neither imports the other."""

from typing import Literal, get_args

from sdfast.errors import SdfastError

Precision = Literal["exact", "fast"]


def checked_precision(precision: str) -> Precision:
    for known in get_args(Precision):
        if str(precision).strip().lower() == known:
            return known
    raise SdfastError(f"precision should be exact or fast, not {precision!r}")
