"""Arrays of numbers in .npy files, or raw as little-endian float32."""

import io
import math
from pathlib import Path

import numpy as np

from sdfast.errors import SdfastError
from sdfast.inputs.files.writing import write_atomically

_RAW = np.dtype("<f4")


def read_array(path: Path, role: str, *shape: int) -> np.ndarray:
    """Float32 values of this shape, of which one side may be -1 for any length. Errors name `role`."""
    name, content = f"{role} {path}", path.read_bytes()
    known = math.prod(side for side in shape if side != -1)
    wanted = " x ".join("N" if side == -1 else str(side) for side in shape)
    multiple = "a multiple of " * (-1 in shape)

    def fits(count: float) -> bool:
        return count > 0 and count % known == 0 if multiple else count == known

    if content.startswith(np.lib.format.MAGIC_PREFIX) or path.suffix.lower() == ".npy":
        values = _parse_npy(content, name)
        flat = values.ndim == 1  # says no more of its layout than a raw file does
        if not (
            fits(values.size) and (flat or values.reshape(shape).squeeze().shape == values.squeeze().shape)
        ):
            found = " x ".join(map(str, values.shape or (1,)))
            raise SdfastError(f"{name} is {found}, but should be {wanted}")
    elif fits(len(content) / _RAW.itemsize):
        values = np.frombuffer(content, _RAW)
    else:
        expected = f"{multiple}{known * _RAW.itemsize:,}"
        raise SdfastError(f"{name} has {len(content):,} bytes, but {wanted} float32 values take {expected}")
    values = values.astype(np.float32, order="C").reshape(shape)
    if not np.isfinite(values).all():
        raise SdfastError(f"{name} has values that are NaN or infinite as float32")
    return values


def write_array(path: Path, values: np.ndarray) -> None:
    """As .npy if the name ends so, and otherwise raw."""
    content, values = io.BytesIO(), values.astype(_RAW)
    if path.suffix.lower() == ".npy":
        np.save(content, values)
    else:
        content.write(values.tobytes())
    write_atomically(path, content.getvalue())


def _parse_npy(content: bytes, name: str) -> np.ndarray:
    try:
        values = np.lib.format.read_array(io.BytesIO(content), allow_pickle=False)
    except Exception as error:  # NumPy parses the header as Python, which can fail in many ways
        raise SdfastError(f"{name} is not a readable .npy file: {error}") from None
    if values.dtype.kind not in "fiu":
        raise SdfastError(f"{name} holds {values.dtype}, not real numbers")
    return values
