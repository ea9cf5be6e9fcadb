"""What the accelerated networks of one pipeline share."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar
from weakref import WeakSet

import torch

from sdfast import memory
from sdfast.backends import BackendChoice
from sdfast.backends.graphs import GraphCache
from sdfast.errors import KernelError
from sdfast.precision import Precision
from sdfast.readers.support import Unsupported
from sdfast.sampling.loop import Denoisers

logger = logging.getLogger("sdfast")

Outcome = TypeVar("Outcome")


class Accelerator:
    def __init__(self, backends: BackendChoice, precision: Precision) -> None:
        self.backends, self.precision = backends, precision
        self.trackers: WeakSet[Any] = WeakSet()
        self.checked: set[Any] | None = (
            None  # during a pipeline's call: the trackers that have looked for edits
        )
        self.slower_loop: str | None = None  # why the last call took diffusers' loop
        self.vae_modes = memory.Plans[memory.VaeMode]()
        self.logged: list[str] = []
        self._devices: dict[torch.device, tuple[GraphCache, Denoisers]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        """A copied pipeline starts with empty caches."""
        return Accelerator, (self.backends, self.precision)

    def graphs(self, device: torch.device) -> GraphCache:
        if device not in self._devices:
            self._devices[device] = (graphs := GraphCache(device)), Denoisers(graphs)
        return self._devices[device][0]

    def denoisers(self, device: torch.device) -> Denoisers:
        self.graphs(device)
        return self._devices[device][1]

    def forget(self, network: object) -> None:
        """Lets go of all that is built on a packed network, so that its weights and graphs are freed."""
        for _, denoisers in self._devices.values():
            denoisers.forget(network)

    def log(self, *fallbacks: str) -> None:
        for fallback in fallbacks:
            if fallback not in self.logged:
                self.logged.append(fallback)
                logger.warning(fallback)

    @contextmanager
    def one_call(self) -> Iterator[None]:
        """No code of the user's runs in this block, so each network has to look for edits only once."""
        outer, self.checked = self.checked, set()
        try:
            yield
        finally:
            self.checked = outer

    def guarded(self, work: Callable[[], Outcome]) -> Outcome:
        """Raises Unsupported, so that stock code takes over, if the kernels fail or memory runs out."""
        try:
            return memory.as_last_resort(work, self._give_up_memory)
        except KernelError as error:
            self.backends.do_without_kernels(error)
            raise Unsupported(str(error)) from None

    def _give_up_memory(self) -> None:
        for tracker in self.trackers:
            tracker.drop()
        memory.release()
        raise Unsupported("memory ran out")
