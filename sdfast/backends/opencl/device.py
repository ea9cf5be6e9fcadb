"""One OpenCL device: its memory, its compiled kernels and its queue."""

import math
import os
import threading
import warnings
import weakref
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any, NamedTuple

# pyopencl reads this on import. Its caches raise if damaged or read-only, and drivers keep their own.
os.environ.setdefault("PYOPENCL_NO_CACHE", "1")

import numpy as np
import pyopencl as cl
import torch
from pyopencl.tools import ImmediateAllocator, MemoryPool
from torch import Tensor

from sdfast.backends.opencl.cache import prepare_pocl
from sdfast.errors import SdfastError
from sdfast.resources import resource

STORAGE = {torch.float32: "float", torch.float16: "half"}
_MOST_ELEMENTS = 2**31 - 1  # the kernels index with an int


class DeviceFull(SdfastError, torch.OutOfMemoryError):
    """The engine answers PyTorch's error by splitting the batch; elsewhere it is one line for the user."""


class Array(NamedTuple):
    """A contiguous tensor on the device."""

    buffer: Any
    shape: tuple[int, ...]
    dtype: torch.dtype
    event: Any = None  # of the command that fills it. An upload's keeps the host's bytes alive

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def view(self, *shape: int) -> "Array":
        return self._replace(shape=shape)


class Device:
    """Commands run in order, and only `download` waits for them."""

    def __init__(self, device: cl.Device) -> None:
        self.name = device.name.strip()
        self.is_cpu = bool(device.type & cl.device_type.CPU)
        self.compute_units, self.most_items = device.max_compute_units, device.max_work_group_size
        self._largest_buffer = device.max_mem_alloc_size
        self._context = cl.Context([device])
        self.queue = cl.CommandQueue(self._context, properties=cl.command_queue_properties.PROFILING_ENABLE)
        self._pool = MemoryPool(ImmediateAllocator(self.queue))
        self._spare_pinned: defaultdict[int, list[np.ndarray]] = defaultdict(list)
        self._kernels: dict[tuple[str, ...], cl.Kernel] = {}
        self._lock = threading.Lock()  # a kernel holds its arguments until it is queued

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> Array:
        array = Array(None, tuple(shape), dtype)
        if math.prod(shape) > _MOST_ELEMENTS or array.nbytes > self._largest_buffer:
            raise DeviceFull(f"a tensor of {array.nbytes / 2**30:.1f} GiB is too large for {self.name}")
        with self._reporting():
            return array._replace(buffer=self._pool.allocate(array.nbytes))

    def upload(self, tensor: Tensor) -> Array:
        """Starts the copy and returns. The tensor must stay as it is until the next download."""
        array, host = self.empty(tensor.shape, tensor.dtype), tensor.detach().cpu()
        if not host.is_contiguous():
            host = self.pinned(host.shape, host.dtype).copy_(host)
        with self._reporting():
            event = cl.enqueue_copy(self.queue, array.buffer, host.numpy(), is_blocking=False)
            self.queue.flush()
        return array._replace(event=event)

    def keep(self, tensor: Tensor) -> Array:
        """Uploads weights: outside the pool, so that their memory is freed with them."""
        with self._reporting():
            buffer = cl.Buffer(self._context, cl.mem_flags.READ_ONLY, tensor.nbytes)
            cl.enqueue_copy(self.queue, buffer, tensor.numpy())
        return Array(buffer, tuple(tensor.shape), tensor.dtype)

    def download(self, array: Array) -> Tensor:
        host = self.pinned(array.shape, array.dtype)
        with self._reporting():
            cl.enqueue_copy(self.queue, host.numpy(), array.buffer)
        return host

    def pinned(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """An empty tensor in host memory that the device can reach without the driver copying it first."""
        size = math.prod(shape) * dtype.itemsize
        capacity = 1 << (size - 1).bit_length()
        spare = self._spare_pinned[capacity]
        with self._lock, self._reporting():
            block = spare.pop() if spare else self._pin(capacity)
        lease = block[:size]
        weakref.finalize(lease, spare.append, block)
        return torch.from_numpy(lease).view(dtype).view(*shape)

    def launch(
        self,
        files: Sequence[str],
        defines: dict[str, Any],
        groups: Sequence[int],
        items: int,
        *arguments: Any,
    ) -> Any:
        """Queues the kernel that is named after the last of `files`, and returns its event."""
        options = [f"-D{name}={STORAGE.get(value) or int(value)}" for name, value in defines.items()]
        local = (items, *[1] * (len(groups) - 1))
        values = [argument.buffer if isinstance(argument, Array) else argument for argument in arguments]
        with self._lock, self._reporting():
            if (key := (*files, *options)) not in self._kernels:
                self._kernels[key] = self._compile(files, options)
            kernel = self._kernels[key]
            kernel.set_args(*values)
            return cl.enqueue_nd_range_kernel(self.queue, kernel, (groups[0] * items, *groups[1:]), local)

    def _compile(self, files: Sequence[str], options: list[str]) -> cl.Kernel:
        source = "\n".join(resource("kernels", "opencl", f"{file}.cl").read_text() for file in files)
        with warnings.catch_warnings(action="ignore", category=cl.CompilerWarning):  # some log every success
            program = cl.Program(self._context, source).build(["-cl-std=CL1.2", "-w", *options])
        return cl.Kernel(program, files[-1])

    def _pin(self, size: int) -> np.ndarray:
        buffer = cl.Buffer(self._context, cl.mem_flags.ALLOC_HOST_PTR, size)
        access: Any = cl.map_flags.READ | cl.map_flags.WRITE
        return cl.enqueue_map_buffer(self.queue, buffer, access, 0, (size,), np.dtype(np.uint8))[0]

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except cl.MemoryError as error:
            raise DeviceFull(f"{self.name} is out of memory") from error
        except cl.Error as error:
            raise SdfastError(f"OpenCL failed on {self.name}: {' '.join(str(error).split())}") from error


def default_device() -> Device:
    """The one that PYOPENCL_CTX names, or else the first that is not the CPU, or else the CPU."""
    prepare_pocl()
    if choice := os.environ.get("PYOPENCL_CTX"):
        try:
            return _open(cl.choose_devices(interactive=False)[0])
        except (cl.Error, RuntimeError):
            raise SdfastError(f"PYOPENCL_CTX={choice} names no OpenCL device") from None
    devices = []
    with suppress(cl.Error):  # the loader's way to say that there is no driver
        devices = [device for platform in cl.get_platforms() for device in platform.get_devices()]
    if not devices:
        raise SdfastError("there is no OpenCL device: install your GPU's OpenCL driver, or PoCL for the CPU")
    return _open(min(devices, key=lambda device: bool(device.type & cl.device_type.CPU)))


_open = cache(Device)
