"""Scribble to picture on SD 1.5 or SDXL and a ControlNet, with fused CUDA kernels."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from sdfast.adapter.status import status
    from sdfast.adapter.swap import accelerate, restore
    from sdfast.engine import Engine, Result
    from sdfast.errors import Cancelled, SdfastError
    from sdfast.inputs.request import Request

__all__ = ["Cancelled", "Engine", "Request", "Result", "SdfastError", "accelerate", "restore", "status"]
__version__ = "0.2.0"

_HOMES = {
    "Cancelled": "errors",
    "Engine": "engine",
    "Request": "inputs.request",
    "Result": "engine",
    "SdfastError": "errors",
    "accelerate": "adapter.swap",
    "restore": "adapter.swap",
    "status": "adapter.status",
}


def __getattr__(name: str) -> Any:
    """Imports on first use: diffusers takes seconds, which `sdfast --help` should not."""
    if name not in _HOMES:
        raise AttributeError(f"module 'sdfast' has no attribute {name!r}")
    return getattr(import_module(f"sdfast.{_HOMES[name]}"), name)
