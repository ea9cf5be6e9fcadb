"""Layers whose weights wait in host memory, and visit the GPU for each call."""

import mmap
import weakref
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Self

import torch
from torch import Tensor

from sdfast.backends.operands import AnyLayer, Norm, SomeMatMul
from sdfast.backends.protocol import Backend
from sdfast.backends.streams import WHOLE_DEVICE


def offload(layer: SomeMatMul, pin: bool) -> tuple[SomeMatMul, bool]:
    """The layer in host memory, and whether that is pinned: a CUDA graph can copy from no other."""
    weight, pinned = _to_host(layer.weight, pin)
    bypass, pinned = (None, pinned) if layer.bypass is None else _to_host(layer.bypass, pinned)
    return replace(layer, weight=weight, bypass=bypass, offloaded=True), pinned


def _to_host(x: Tensor, pin: bool) -> tuple[Tensor, bool]:
    if not (pin and x.is_cuda):
        return x.cpu(), False
    # PyTorch's own pinned memory comes in powers of two, and is never given back.
    pages = mmap.mmap(-1, x.nbytes)
    copy = torch.frombuffer(pages, dtype=torch.uint8).view(x.dtype).view(x.shape)
    pinned = _pin(copy, x.device)
    if pinned:
        weakref.finalize(copy, _unpin, copy.data_ptr(), x.device, pages).atexit = False
    return copy.copy_(x), pinned


def _pin(x: Tensor, device: torch.device) -> bool:
    """False if the system refuses, as WSL does past a small limit."""
    from sdfast.backends.cuda.driver import current, driver  # absent on a Mac

    with current(device):
        return driver.cuMemHostRegister(x.data_ptr(), x.nbytes, 0)[0] == driver.CUresult.CUDA_SUCCESS


def _unpin(address: int, device: torch.device, pages: mmap.mmap) -> None:
    """Holding `pages` keeps the memory mapped until the driver has let go of it."""
    from sdfast.backends.cuda.driver import current, driver

    with WHOLE_DEVICE, current(device):
        torch.cuda.synchronize(device)  # a queued copy may still read it
        driver.cuMemHostUnregister(address)


class Offloading:
    """A backend that also takes offloaded layers."""

    def __init__(self, ops: Backend) -> None:
        self._ops = ops

    def __getattr__(self, name: str) -> Any:
        if name not in ("linear", "conv2d", "prompt_attention"):
            return getattr(self._ops, name)
        return self._fetching(name)

    def pack(self, layer: AnyLayer) -> AnyLayer:
        return layer if not isinstance(layer, Norm) and layer.offloaded else self._ops.pack(layer)

    def chain(self, *arguments: Any) -> tuple[Tensor, Tensor]:
        """In parts, so that one layer's weights are on the GPU at a time."""
        return Backend.chain(self, *arguments)  # type: ignore[arg-type]

    def paired(self) -> Self:
        return type(self)(self._ops.paired())

    def precompiling(self) -> Self:
        return type(self)(self._ops.precompiling())

    def _fetching(self, operation: str) -> Callable[..., Any]:
        def run(x: Tensor, layer: SomeMatMul, *arguments: Any, **options: Any) -> Any:
            ops = self._ops
            if layer.offloaded:
                weight, bypass = (
                    None if each is None else each.to(x.device, non_blocking=True)
                    for each in (layer.weight, layer.bypass)
                )
                ops = ops.in_order()
                layer = ops.pack(replace(layer, weight=weight, bypass=bypass, offloaded=False))  # type: ignore[arg-type]
            return getattr(ops, operation)(x, layer, *arguments, **options)

        return run
