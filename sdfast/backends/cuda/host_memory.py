"""Tensors in the computer's memory that a GPU reads and writes as its own, across the bus."""

import weakref

import torch
from torch import Tensor

from sdfast.backends.cuda.driver import checked, current, driver
from sdfast.backends.streams import WHOLE_DEVICE


def in_host_memory(x: Tensor) -> Tensor:
    """A dense tensor's values, with the same device and strides. Any operation takes it, but slowly."""
    if is_in_host_memory(x):
        return x
    memory = torch.as_tensor(_Mapped(x.nbytes, x.device), device=x.device)
    return memory.view(x.dtype).as_strided(x.shape, x.stride()).copy_(x)


def is_in_host_memory(x: Tensor) -> bool:
    return not x.untyped_storage().resizable()  # as all of the allocator's own storage is


class _Mapped:
    """Page-locked memory, with one address for the host and the GPU. A tensor made from this holds it."""

    def __init__(self, size: int, device: torch.device) -> None:
        with current(device):
            address = int(checked(driver.cuMemHostAlloc(size, driver.CU_MEMHOSTALLOC_DEVICEMAP)))
        self.__cuda_array_interface__ = {
            "shape": (size,),
            "typestr": "|u1",
            "data": (address, False),
            "version": 2,
        }
        weakref.finalize(self, _free, address, device).atexit = False


def _free(address: int, device: torch.device) -> None:
    with WHOLE_DEVICE, current(device):
        checked(driver.cuCtxSynchronize())  # queued work may still read it
        checked(driver.cuMemFreeHost(address))
