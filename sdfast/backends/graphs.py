"""Runs packed networks' methods as graphs where the device has them, and directly elsewhere."""

import threading
from collections.abc import Callable, Hashable, Iterator
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from sdfast.backends import recorder
from sdfast.backends.protocol import Backend
from sdfast.backends.streams import Streams


class Recordable:
    """The owner of graphs. Its methods take a backend, and then plain values, tensors, lists and dicts."""

    ops: Backend
    architecture: Hashable = None  # owners of one class and one architecture take the same kernels

    @property
    def capturable(self) -> bool:
        return self.ops.capturable


class Graph:
    """A method, recorded once. A call replaces the inputs that it names and keeps the rest."""

    def __init__(self, method: Any, inputs: dict[str, Any], graphs: "GraphCache", precompile: bool) -> None:
        assert graphs.recorder is not None
        ops = method.__self__.ops
        with torch.inference_mode(False), torch.no_grad():
            self._inputs = {name: _clone(value) for name, value in inputs.items()}
            if precompile:  # all kernels then compile at once, and the vendor's libraries set themselves up
                with graphs.streams.working():
                    method(ops.precompiling(), **self._inputs)
                ops.wait_for_kernels()
            self._replay, self._outputs = graphs.recorder.record(lambda: method(ops, **self._inputs))

    def load(self, inputs: dict[str, Any]) -> None:
        for name, value in inputs.items():
            for buffer, tensor in zip(_tensors(self._inputs[name]), _tensors(value), strict=True):
                buffer.copy_(tensor)

    def __call__(self, **changed: Any) -> Any:
        self.load(changed)
        self._replay()
        # Graphs share their working memory, so the next replay of any of them may overwrite the outputs.
        return _clone(self._outputs)


class GraphCache:
    """One device's graphs, by method and input shapes. They end with their owner, whose weights they read.

    No tensor's values are part of a key, so new values never record again.
    """

    CAPACITY = 32

    def __init__(self, device: torch.device) -> None:
        self.streams = Streams(device)
        self.recorder = recorder.recorder_for(self.streams)
        self.recordings = 0
        self._precompiled: set[tuple[Any, ...]] = set()
        self._graphs: WeakKeyDictionary[Recordable, dict[Hashable, Graph]] = WeakKeyDictionary()

    def bind(self, method: Any, **inputs: Any) -> Callable[..., Any]:
        """A method of a `Recordable`, with these inputs as its defaults."""
        owner = method.__self__
        if self.recorder is None or not owner.capturable:
            return lambda **changed: method(owner.ops, **inputs | changed)
        key = _key(method, inputs)
        if graph := self._graphs.get(owner, {}).get(key):
            graph.load(inputs)
            return graph
        if len(self) >= self.CAPACITY:
            self.clear()  # the shared memory is released only with the last graph that uses it
        # New weights need no precompiling again, but a new thread does: the vendor's handles are its own.
        work = type(owner), owner.architecture, threading.current_thread(), key
        graph = Graph(method, inputs, self, work not in self._precompiled)
        self._precompiled.add(work)
        self._graphs.setdefault(owner, {})[key] = graph
        self.recordings += 1
        return graph

    def run(self, method: Any, **inputs: Any) -> Any:
        return self.bind(method, **inputs)()

    def clear(self) -> None:
        self._graphs.clear()

    @property
    def pool(self) -> Hashable:
        """The allocator's name for the working memory that these graphs share."""
        return self.recorder and self.recorder.pool

    def __len__(self) -> int:
        return sum(map(len, self._graphs.values()))


def _key(method: Any, inputs: dict[str, Any]) -> Hashable:
    return method.__name__, *map(_signature, inputs.values())


def _signature(value: Any) -> Hashable:
    if isinstance(value, Tensor):
        return value.shape, value.dtype, value.device
    if isinstance(value, dict):
        return tuple((name, _signature(item)) for name, item in value.items())
    return tuple(map(_signature, value)) if isinstance(value, list) else value


def _tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _tensors(item)


def _clone(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.clone()
    if isinstance(value, dict):
        return {name: _clone(item) for name, item in value.items()}
    return list(map(_clone, value)) if isinstance(value, list) else value
