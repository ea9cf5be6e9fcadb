"""The CUDA driver's calls, with their status checked."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from cuda.bindings import driver

from sdfast.errors import KernelError

__all__ = ["checked", "current", "driver"]


def checked(result: tuple[Any, ...]) -> Any:
    """The value that a driver call returns after its status."""
    if result[0] == driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
        raise torch.OutOfMemoryError("the CUDA driver is out of memory")
    if result[0] != driver.CUresult.CUDA_SUCCESS:
        raise KernelError(f"the driver reports {result[0].name}")
    return result[-1]


@contextmanager
def current(device: torch.device) -> Iterator[None]:
    """Driver calls need the device's context, which PyTorch sets only lazily in each thread."""
    checked(driver.cuCtxPushCurrent(_context(device.index or 0)))
    try:
        yield
    finally:
        checked(driver.cuCtxPopCurrent())


@cache
def _context(index: int) -> Any:
    return checked(driver.cuDevicePrimaryCtxRetain(checked(driver.cuDeviceGet(index))))
