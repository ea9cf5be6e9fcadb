"""Compiles kernels with NVRTC, on all cores and through a cache on disk. Needs no GPU."""

import atexit
import gzip
import hashlib
import itertools
import os
import threading
import zlib
from concurrent.futures import Future
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from queue import PriorityQueue
from typing import NamedTuple, TextIO

from cuda.bindings import nvrtc
from cuda.core import Program, ProgramOptions
from cuda.core.utils import FileStreamProgramCache
from cuda.pathfinder import DynamicLibNotFoundError

from sdfast.backends.cuda.arch import Arch
from sdfast.backends.cuda.sources import Kernel
from sdfast.errors import KernelError
from sdfast.resources import cache_folder

_CACHE_BYTES = 256 << 20


class Build(NamedTuple):
    """A kernel for one kind of card and one type of number."""

    kernel: Kernel
    arch: Arch
    bfloat16: bool = False

    def compile(self, log: TextIO | None = None) -> bytes:
        """The cubin. With `log`, the assembler's report goes there."""
        source, target = self.kernel.source(self.arch, self.bfloat16), self.arch.target
        options = partial(ProgramOptions, std="c++17", device_as_default_execution_space=True)
        if self.arch.turing and target != "sm_75":  # a stand-in gets no instruction that Turing lacks
            ptx = Program(source, "c++", options(arch="compute_75")).compile("ptx").code
            program = Program(bytes(ptx).decode(), "ptx", ProgramOptions(arch=target))
        else:
            program = Program(source, "c++", options(arch=target, ptxas_options="-v" if log else None))
        return bytes(program.compile("cubin", logs=log).code)

    def cubin(self) -> bytes:
        """From the cache if gzip's checksum says that it is whole. A cache that fails is done without."""
        recipe = self.kernel.source(self.arch, self.bfloat16), self.arch.target, nvrtc.nvrtcVersion()[1:]
        key = hashlib.sha256(repr(recipe).encode()).hexdigest()
        with suppress(KeyError, OSError, EOFError, zlib.error):
            if cubin := gzip.decompress(_disk(cache_folder())[key]):
                return cubin
        cubin = self.compile()
        with suppress(OSError):
            _disk(cache_folder())[key] = gzip.compress(cubin, 1)
        return cubin


class Compilers:
    """Threads that take what a picture is waiting for before what a later one may need."""

    def __init__(self, count: int) -> None:
        self._builds: dict[Build, Future[bytes]] = {}
        self._queue: PriorityQueue[tuple[bool, int, Build]] = PriorityQueue()
        self._turns, self._claiming = itertools.count(), threading.Lock()
        # Daemons, so that a short command does not wait for kernels that it never used.
        for _ in range(count):
            threading.Thread(target=self._work, name="sdfast-compiler", daemon=True).start()
        atexit.register(self._stop)

    def order(self, build: Build, urgent: bool = True) -> Future[bytes]:
        future = self._builds.setdefault(build, Future())
        if not future.done():
            self._queue.put((not urgent, next(self._turns), build))
        return future

    def _work(self) -> None:
        while True:
            *_, build = self._queue.get()
            future = self._builds[build]
            with self._claiming:
                if future.running() or future.done():
                    continue
                future.set_running_or_notify_cancel()
            try:
                future.set_result(build.cubin())
            except DynamicLibNotFoundError:
                future.set_exception(KernelError("they need NVRTC: pip install nvidia-cuda-nvrtc"))
            except Exception as error:
                cause = next(iter(str(error).strip().splitlines()), type(error).__name__)
                future.set_exception(KernelError(f"{build.kernel.name} does not compile: {cause}"))

    def _stop(self) -> None:
        """NVRTC must not be unloaded while it works."""
        with self._claiming:
            running = [future for future in list(self._builds.values()) if not future.cancel()]
        for future in running:
            future.exception()


@cache
def compilers() -> Compilers:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return Compilers(cores or 1)


@cache
def _disk(folder: Path) -> FileStreamProgramCache:
    return FileStreamProgramCache(folder / "kernels", max_size_bytes=_CACHE_BYTES)
