"""What fast precision comes to on a backend."""

from sdfast.backends.protocol import Backend
from sdfast.precision import Precision


def gains_from_fast_precision(ops: Backend) -> bool:
    return ops.name != "torch" and (ops.fp8 or ops.half_sums)


def granted(wanted: Precision, ops: Backend | None) -> tuple[Precision, list[str]]:
    """The precision that a picture will have, and what its user should know. Stock code has no `ops`."""
    if wanted == "exact" or (ops and gains_from_fast_precision(ops)):
        return wanted, []
    if ops is None:
        return "exact", ["Fast precision needs the kernels, so the picture is exact."]
    if ops.fp8:
        return "fast", ["Fast precision is only emulated here: it shows the picture, but saves no time."]
    return "exact", ["This device has no faster arithmetic for this model, so the picture is exact."]
