"""Convolutions, linears and attention on an OpenCL 1.2 device. Importing this needs no pyopencl."""

from importlib.util import find_spec
from typing import TYPE_CHECKING

from sdfast.errors import SdfastError

if TYPE_CHECKING:
    from sdfast.backends.opencl.backend import OpenCLBackend


def opencl_backend() -> "OpenCLBackend":
    """Raises SdfastError if this machine has no OpenCL."""
    if find_spec("pyopencl") is None:
        raise SdfastError("the OpenCL backend needs pyopencl: install sdfast with its `opencl` extra")
    from sdfast.backends.opencl.backend import OpenCLBackend
    from sdfast.backends.opencl.device import default_device

    return OpenCLBackend(default_device())
