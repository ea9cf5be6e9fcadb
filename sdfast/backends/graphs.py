"""CUDA graphs and streams. On other devices the same calls simply run."""

from collections.abc import Callable, Hashable, Iterable
from contextvars import ContextVar
from functools import cache
from typing import Any, TypeVar

import torch
from torch import Tensor

First = TypeVar("First")
Second = TypeVar("Second")

paired = ContextVar("paired", default=False)  # whether what runs now has only half of the GPU
rehearsing = ContextVar("rehearsing", default=False)  # whether it runs only to show which kernels it needs


@cache
def named_stream(device: torch.device, purpose: str) -> torch.cuda.Stream:
    """Streams are reused because cuBLAS keeps a workspace for each one it has seen."""
    return torch.cuda.Stream(device)


def side_by_side(
    device: torch.device, first: Callable[[], First], second: Callable[[], Second], alike: bool = True
) -> tuple[First, Second]:
    """Runs two independent computations on two streams, so that each fills the other's idle units.

    If they are `alike`, each is planned for half of the GPU.
    """
    if device.type != "cuda":
        return first(), second()
    main, side = torch.cuda.current_stream(device), named_stream(device, "side")
    side.wait_stream(main)
    token = paired.set(alike)
    try:
        with torch.cuda.stream(side):
            second_result = second()
        return first(), second_result
    finally:
        paired.reset(token)
        main.wait_stream(side)


def rehearse(function: Callable[..., Any], inputs: dict[str, Any]) -> None:
    """Starts compiling all of a function's kernels at once. None is launched, so its result is rubbish."""
    token = rehearsing.set(True)
    try:
        function(**inputs)
    finally:
        rehearsing.reset(token)


class Graph:
    """A function of tensors, recorded once. A call replaces the inputs that it names and keeps the rest."""

    def __init__(self, function: Callable[..., Any], inputs: dict[str, Any], pool: Any) -> None:
        device = _tensors(inputs.values())[0].device
        stream = named_stream(device, "capture")
        self.graph = torch.cuda.CUDAGraph()
        with torch.inference_mode(False), torch.no_grad(), torch.cuda.device(device):
            self.inputs = {name: _clone(value) for name, value in inputs.items()}
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                rehearse(function, self.inputs)
                function(**self.inputs)  # loads and chooses kernels, which a recording cannot do
            with torch.cuda.graph(self.graph, pool, stream, capture_error_mode="thread_local"):
                self.outputs = function(**self.inputs)

    def load(self, inputs: dict[str, Any]) -> None:
        buffers = _tensors(self.inputs[name] for name in inputs)
        for buffer, tensor in zip(buffers, _tensors(inputs.values()), strict=True):
            buffer.copy_(tensor)

    def __call__(self, **changed: Any) -> Any:
        self.load(changed)
        self.graph.replay()
        # Graphs share their working memory, so the next replay of any of them may overwrite the outputs.
        return _clone(self.outputs)


class GraphCache:
    """Graphs by function and input shapes. No value is part of a key, so new values never recapture."""

    CAPACITY = 24

    def __init__(self) -> None:
        self._graphs: dict[Hashable, Graph] = {}
        self.captures = 0

    def bind(
        self, function: Callable[..., Any], capturable: bool = True, **inputs: Any
    ) -> Callable[..., Any]:
        """`function` with these inputs, each a tensor or a list of tensors, as its defaults."""
        tensors = _tensors(inputs.values())
        if not (capturable and tensors[0].is_cuda):
            return lambda **changed: function(**inputs | changed)
        key = _key(function, tensors)
        if key in self._graphs:
            self._graphs[key].load(inputs)
            return self._graphs[key]
        if len(self._graphs) >= self.CAPACITY:
            self.clear()  # the shared memory is released only with the last graph that uses it
        pool = next((other.graph.pool() for other in self._graphs.values()), None)
        self._graphs[key] = Graph(function, inputs, pool)
        self.captures += 1
        return self._graphs[key]

    def has(self, function: Callable[..., Any], **inputs: Any) -> bool:
        return _key(function, _tensors(inputs.values())) in self._graphs

    def clear(self) -> None:
        self._graphs.clear()

    def __len__(self) -> int:
        return len(self._graphs)


def _key(function: Callable[..., Any], tensors: list[Tensor]) -> Hashable:
    return function, *((tensor.shape, tensor.dtype, tensor.device) for tensor in tensors)


def _tensors(values: Iterable[Tensor | list[Tensor]]) -> list[Tensor]:
    return [tensor for value in values for tensor in ([value] if isinstance(value, Tensor) else value)]


def _clone(value: Tensor | list[Tensor]) -> Tensor | list[Tensor]:
    return value.clone() if isinstance(value, Tensor) else [tensor.clone() for tensor in value]
