"""The time of one denoising step by kind of operation, on stock code or on ours.

The step runs once while its calls are noted. Each kind's calls are then timed by themselves, one after
another: on a GPU as one CUDA graph, so that the time is the GPU's and not Python's.
"""

import dataclasses
from collections.abc import Callable, Hashable
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map

from sdfast.backends.operands import Epilogue
from sdfast.backends.protocol import Backend
from sdfast.bench.timing import microseconds
from sdfast.engine import Engine, PreparedRequest
from sdfast.errors import Cancelled
from sdfast.sampling.prepared import make_batch

_NAMES = {  # of PyTorch's functions and of a backend's operations
    "attention": ("scaled_dot_product_attention", "attention", "prompt_attention"),
    "convolution": ("conv2d",),
    "linear": ("linear",),
    "norm": ("group_norm", "layer_norm"),
    "other": ("add", "sub", "mul", "div", "silu", "gelu", "cat", "interpolate", "contiguous", "sampler_step"),
}
KINDS = tuple(_NAMES)
_KIND_OF = {name: kind for kind, names in _NAMES.items() for name in names}


def time_kinds(engine: Engine, job: PreparedRequest, kernels: bool) -> dict[str, float]:
    """Milliseconds by kind, for one image."""
    device, ops = engine.model.device, engine.backend
    notes = _Notes(device)

    def after_step(done: int, total: int) -> None:
        if done > 1:
            raise Cancelled
        if total > 1:  # the first step also does what is done once for a picture
            notes.calls.clear()

    with engine.stages(job, kernels) as stages:
        batch = make_batch(stages, [(job, 0)])
        with ExitStack() as undo, suppress(Cancelled), notes:
            undo.enter_context(patch.object(ops, "capturable", False))  # a graph's replay calls nothing
            undo.enter_context(patch.object(type(ops), "chain", Backend.chain))  # its layers are of two kinds
            for name in filter(partial(hasattr, ops), _KIND_OF):
                undo.enter_context(patch.object(type(ops), name, notes.operation(ops, name)))
            stages.denoise(batch, after_step)

        def milliseconds(calls: list[Callable[[], object]]) -> float:
            def run() -> None:
                for call in calls:
                    call()

            return min(microseconds(run, device)) / 1e3 if calls else 0.0  # other work only ever adds

        return {kind: milliseconds([call for its, call in notes.calls if its == kind]) for kind in KINDS}


class _Notes(TorchFunctionMode):
    """Keeps each call with its arguments, but not the calls that it makes in turn."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.calls: list[tuple[str, Callable[[], object]]] = []
        self._device, self._inside = device, False
        self._examples: dict[Hashable, Tensor] = {}

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(function, "__name__", "").strip("_"), kwargs or {}
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
        # A scheduler's arithmetic on single numbers is on the host, which a graph could not repeat.
        if name in _KIND_OF and all(x.ndim and x.device.type == self._device.type for x in tensors):
            self._note(name, function, args, kwargs)
        return function(*args, **kwargs)

    def operation(self, ops: Backend, name: str) -> Callable[..., Any]:
        method = getattr(type(ops), name)

        def noted(view: Backend, *args: Any, **kwargs: Any) -> Any:
            # A `paired` view would leave the GPU half idle.
            self._note(name, partial(method, ops), args, kwargs)
            outer, self._inside = self._inside, True
            try:
                return method(view, *args, **kwargs)
            finally:
                self._inside = outer

        return noted

    def _note(self, name: str, function: Any, args: Any, kwargs: Any) -> None:
        if not self._inside:
            args, kwargs = tree_map(self._example, (args, kwargs))
            self.calls.append((_KIND_OF[name], partial(function, *args, **kwargs)))

    def _example(self, x: Any) -> Any:
        """One activation stands for all of its shape, since a whole step's would not fit in memory."""
        if isinstance(x, Epilogue):
            return dataclasses.replace(x, **tree_map(self._example, vars(x)))
        if not isinstance(x, Tensor) or isinstance(x, torch.nn.Parameter):
            return x
        return self._examples.setdefault((x.shape, x.stride(), x.dtype), x)
