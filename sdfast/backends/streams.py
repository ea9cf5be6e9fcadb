"""One engine's CUDA streams. On other devices the same calls simply run."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from threading import RLock
from typing import TypeVar

import torch

First = TypeVar("First")
Second = TypeVar("Second")

# Held by whatever waits for a whole GPU, as freeing memory does: that would spoil another thread's recording.
WHOLE_DEVICE = RLock()

_POOL_SIZE = 32  # PyTorch hands out this many streams in turn
_lent: set[torch.cuda.Stream] = set()
# These are used again first, because cuBLAS keeps a workspace for each stream that it has seen.
_returned: list[torch.cuda.Stream] = []


class Streams:
    """A main stream and a side one, which no other living `Streams` has."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.on_gpu = device, device.type == "cuda"
        if self.on_gpu:
            self.main, self.side = _borrow(device), _borrow(device)
            weakref.finalize(self, _give_back, self.side, self.main)

    @contextmanager
    def working(self) -> Iterator[None]:
        """Moves to the main stream, after the caller's earlier work and before its later work."""
        if not self.on_gpu:
            yield
            return
        callers = torch.cuda.current_stream(self.device)
        self.main.wait_stream(callers)
        try:
            with torch.cuda.stream(self.main):
                yield
        finally:
            callers.wait_stream(self.main)

    def side_by_side(self, first: Callable[[], First], second: Callable[[], Second]) -> tuple[First, Second]:
        """Runs two independent computations on two streams, so that each fills the other's idle units."""
        if not self.on_gpu:
            return first(), second()
        current = torch.cuda.current_stream(self.device)
        self.side.wait_stream(current)
        try:
            with torch.cuda.stream(self.side):
                second_result = second()
            return first(), second_result
        finally:
            current.wait_stream(self.side)


def _borrow(device: torch.device) -> torch.cuda.Stream:
    with WHOLE_DEVICE:
        known = [stream for stream in reversed(_returned) if stream.device == device]
        fresh = (torch.cuda.Stream(device) for _ in range(_POOL_SIZE))
        stream = next((each for each in known or fresh if each not in _lent), None) or torch.cuda.Stream(
            device
        )
        _returned[:] = [other for other in _returned if other != stream]
        _lent.add(stream)
        return stream


def _give_back(*streams: torch.cuda.Stream) -> None:
    _lent.difference_update(streams)
    _returned.extend(streams)
