"""One GPU: loads kernels and launches them on PyTorch's current stream, where its graphs record them."""

import copy
import ctypes
from collections.abc import Iterable, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from sdfast.backends.cuda.arch import RESERVED_BYTES, Arch
from sdfast.backends.cuda.compiler import Build, compilers
from sdfast.backends.cuda.driver import checked, current, driver
from sdfast.backends.cuda.sources import Kernel, arguments_type

_MOST_STREAMS = 256  # twice as many as PyTorch has


class Launch(NamedTuple):
    """All of a launch but its arguments."""

    kernel: Kernel
    grid: Sequence[int]
    threads: int
    shared_bytes: int = 0
    cluster: int = 1
    entry: str | None = None  # in a file that has several


class Device:
    def __init__(self, device: torch.device, dtype: torch.dtype, backend: str = "cuda") -> None:
        properties = torch.cuda.get_device_properties(device)
        self.torch, self.dtype, self.name = device, dtype, properties.name
        self.arch = Arch.of(properties, backend)
        self._real_shared_bytes = properties.shared_memory_per_multiprocessor
        self.launches, self.overlaps_launches = True, self.arch.dependent_launch
        self._modules: dict[Kernel, Any] = {}
        self._functions: dict[tuple[Kernel, str | None], tuple[Any, int]] = {}
        self._awaited: list[Launch] = []
        # Made now: while a graph is recorded, they would get memory that other graphs use for their work.
        self._counters = torch.zeros(_MOST_STREAMS, 1 << 10, dtype=torch.int32, device=device)
        self._streams: dict[int, int] = {}

    @property
    def stream(self) -> int:
        return torch.cuda.current_stream(self.torch).cuda_stream

    def precompiling(self) -> Self:
        """The same device, on which a launch only orders its kernel."""
        view = copy.copy(self)
        view.launches = False
        return view

    def order(self, kernels: Iterable[Kernel], urgent: bool = True) -> list[Future[bytes]]:
        """Starts compiling in the background."""
        bfloat16 = self.dtype == torch.bfloat16
        return [compilers().order(Build(kernel, self.arch, bfloat16), urgent) for kernel in kernels]

    def wait_for_kernels(self) -> None:
        """Loads what precompiling has ordered."""
        with current(self.torch):
            while self._awaited:
                self._function(self._awaited.pop())

    def wait_for_stream(self) -> None:
        torch.cuda.current_stream(self.torch).synchronize()

    def counters(self, count: int) -> Tensor:
        """Zeros that a kernel counts on and resets. Each stream has its own, as streams run at once."""
        row = self._streams.setdefault(self.stream, len(self._streams) % _MOST_STREAMS)
        return self._counters[row].narrow(0, 0, count)

    def launch(self, launch: Launch, arguments: dict[str, Any], maps: bytes = b"") -> None:
        """`arguments` fill the kernel's `struct Arguments`, and `maps` its second parameter."""
        if not self.launches:
            if (launch.kernel, launch.entry) not in self._functions:
                self.order([launch.kernel])
                self._awaited.append(launch)
            return
        config = driver.CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = (*launch.grid, 1, 1)[:3]
        config.blockDimX, config.blockDimY, config.blockDimZ = launch.threads, 1, 1
        function, config.sharedMemBytes = self._function(launch)
        config.hStream = driver.CUstream(self.stream)
        attributes = [_dependent_launch()] if self.overlaps_launches else []
        attributes += [_cluster_of(launch.cluster)] if launch.cluster > 1 else []
        if attributes:
            config.attrs, config.numAttrs = attributes, len(attributes)

        fields = {name: _plain(value) for name, value in arguments.items()}
        values, map_bytes = arguments_type(launch.kernel.name)(**fields), ctypes.create_string_buffer(maps)
        pointers = (ctypes.c_void_p * 2)(ctypes.addressof(values), ctypes.addressof(map_bytes))
        checked(driver.cuLaunchKernelEx(config, function, ctypes.addressof(pointers), 0))

    def _function(self, launch: Launch) -> tuple[Any, int]:
        """The loaded kernel, and the shared memory to launch it with."""
        kernel, entry, attributes = launch.kernel, launch.entry, driver.CUfunction_attribute
        if (kernel, entry) not in self._functions:
            if kernel not in self._modules:
                self._modules[kernel] = checked(driver.cuModuleLoadData(self.order([kernel])[0].result()))
            function = checked(
                driver.cuModuleGetFunction(self._modules[kernel], (entry or kernel.name).encode())
            )
            size = launch.shared_bytes
            if self._real_shared_bytes > self.arch.shared_bytes:
                declared = checked(
                    driver.cuFuncGetAttribute(attributes.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, function)
                )
                size = self._as_crowded(size + declared, launch.threads) - declared
            limit = attributes.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            checked(driver.cuFuncSetAttribute(function, limit, size))
            self._functions[kernel, entry] = function, size
        return self._functions[kernel, entry]

    def _as_crowded(self, shared_bytes: int, threads: int) -> int:
        """On a card that stands in for a smaller one, a block takes the share that it would take there."""
        share = max(
            (shared_bytes + self.arch.reserved_bytes) / self.arch.shared_bytes, threads / self.arch.threads
        )
        return int(share * self._real_shared_bytes) // 128 * 128 - RESERVED_BYTES


def _plain(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return tuple(map(_plain, value))
    return value.data_ptr() if isinstance(value, Tensor) else value


def _dependent_launch() -> Any:
    attribute = driver.CUlaunchAttribute()
    attribute.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    attribute.value.programmaticStreamSerializationAllowed = 1
    return attribute


def _cluster_of(blocks: int) -> Any:
    attribute = driver.CUlaunchAttribute()
    attribute.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
    shape = attribute.value.clusterDim
    shape.x, shape.y, shape.z = blocks, 1, 1
    return attribute
