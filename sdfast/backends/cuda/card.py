"""One GPU: loads kernels and launches them on PyTorch's current stream, where its graphs record them."""

import ctypes
import os
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import torch
from cuda.bindings import driver
from torch import Tensor

from sdfast.backends.cuda.compiler import Variant, arguments_type, compile_variant
from sdfast.backends.graphs import rehearsing


def checked(result: tuple[Any, ...]) -> Any:
    """The value that a driver call returns after its status."""
    if result[0] != driver.CUresult.CUDA_SUCCESS:
        raise RuntimeError(f"the CUDA driver reports {result[0].name}")
    return result[-1]


class Card:
    def __init__(self, device: torch.device, hopper: bool = True) -> None:
        """`hopper=False` keeps an H100 or H200 on the kernels that every other card runs."""
        properties = torch.cuda.get_device_properties(device)
        self.device, self.name = device, properties.name
        self.multiprocessors: int = properties.multi_processor_count
        self.hopper = hopper and properties.major == 9
        self.architecture = "sm_90a" if self.hopper else f"sm_{properties.major}{properties.minor}"
        self._context = checked(
            driver.cuDevicePrimaryCtxRetain(checked(driver.cuDeviceGet(device.index or 0)))
        )
        self._compilers = ThreadPoolExecutor(os.cpu_count())
        self._cubins: dict[Variant, Future[bytes]] = {}
        self._modules: dict[Variant, Any] = {}
        self._functions: dict[tuple[Variant, str], Any] = {}
        self._counters: dict[int, Tensor] = {}

    @contextmanager
    def current(self) -> Iterator[None]:
        """Driver calls need the context, which PyTorch sets only lazily in each thread."""
        checked(driver.cuCtxPushCurrent(self._context))
        try:
            yield
        finally:
            checked(driver.cuCtxPopCurrent())

    @property
    def stream(self) -> int:
        return torch.cuda.current_stream(self.device).cuda_stream

    def order(self, variants: Iterable[Variant]) -> None:
        """Starts compiling, in the background, those that are neither loaded nor ordered."""
        for variant in set(variants) - self._modules.keys() - self._cubins.keys():
            self._cubins[variant] = self._compilers.submit(compile_variant, variant, self.architecture)

    def load(self, variants: Iterable[Variant]) -> None:
        """Loads these and all that were ordered, so that no compiler disturbs a race."""
        self.order(variants)
        with self.current():
            while self._cubins:
                variant, compiling = self._cubins.popitem()
                cubin = compiling.result()
                self._modules[variant] = checked(driver.cuModuleLoadData(cubin))

    def counters(self, count: int) -> Tensor:
        """Zeros that a kernel counts on and resets. Each stream has its own, as streams run at once."""
        if self.stream not in self._counters:
            self._counters[self.stream] = torch.zeros(1 << 16, dtype=torch.int32, device=self.device)
        return self._counters[self.stream][:count]

    def launch(
        self,
        variant: Variant,
        arguments: dict[str, Any],
        grid: Sequence[int],
        threads: int,
        *,
        shared_bytes: int = 0,
        cluster: int = 1,
        maps: bytes = b"",
        entry: str | None = None,
    ) -> None:
        if rehearsing.get():
            self.order([variant])
            return
        config = driver.CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = (*grid, 1, 1)[:3]
        config.blockDimX, config.blockDimY, config.blockDimZ = threads, 1, 1
        config.sharedMemBytes = shared_bytes
        config.hStream = driver.CUstream(self.stream)
        if self.hopper:
            attributes = [_early_start()] + ([_cluster_of(cluster)] if cluster > 1 else [])
            config.attrs, config.numAttrs = attributes, len(attributes)

        values = arguments_type(variant.name)(**{name: _plain(value) for name, value in arguments.items()})
        map_bytes = ctypes.create_string_buffer(maps)
        pointers = (ctypes.c_void_p * 2)(ctypes.addressof(values), ctypes.addressof(map_bytes))
        function = self._function(variant, entry or variant.name, shared_bytes)
        checked(driver.cuLaunchKernelEx(config, function, ctypes.addressof(pointers), 0))

    def _function(self, variant: Variant, entry: str, shared_bytes: int) -> Any:
        if (variant, entry) not in self._functions:
            self.load([variant])
            function = checked(driver.cuModuleGetFunction(self._modules[variant], entry.encode()))
            limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            checked(driver.cuFuncSetAttribute(function, limit, shared_bytes))
            self._functions[variant, entry] = function
        return self._functions[variant, entry]


def _plain(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return tuple(map(_plain, value))
    return value.data_ptr() if isinstance(value, Tensor) else value


def _early_start() -> Any:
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
