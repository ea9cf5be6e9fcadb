"""Counts the arithmetic and the memory traffic of whatever runs, on our kernels or on PyTorch's."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from sdfast.inputs.request import Request

if TYPE_CHECKING:
    from sdfast.backends.cuda.call import Call

# Multiplications and additions, from a function's output and tensor arguments. Norms only move bytes.
_FLOPS: dict[Callable[..., Tensor], Callable[..., int]] = {
    F.conv2d: lambda output, x, weight, *_: 2 * output.numel() * weight[0].numel(),
    F.linear: lambda output, x, *_: 2 * output.numel() * x.shape[-1],
    Tensor.addmm_: lambda output, _, x, weight: 2 * output.numel() * x.shape[-1],
    F.scaled_dot_product_attention: lambda output, query, key, *_: 4 * query.numel() * key.shape[-2],
    F.group_norm: lambda *_: 0,
    torch.group_norm: lambda *_: 0,
    F.layer_norm: lambda *_: 0,
}


class Work(NamedTuple):
    flops: int = 0
    our_flops: int = 0  # the part that our kernels did
    bytes_moved: int = 0  # with each operation's inputs read once and its output written once


class WorkCounter(TorchFunctionMode):
    """Sees PyTorch's functions as they are called, and a backend's calls as it serves them."""

    def __init__(self) -> None:
        super().__init__()
        self.total = Work()

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        output = function(*args, **kwargs)
        if function in _FLOPS:
            tensors = [x for x in (output, *args, *kwargs.values()) if isinstance(x, Tensor)]
            self.add(Work(_FLOPS[function](*tensors), 0, sum(x.nbytes for x in tensors)))
        return output

    def add(self, work: Work) -> None:
        self.total = Work(*map(sum, zip(self.total, work, strict=True)))


@contextmanager
def counting(backend: Any = None) -> Iterator[WorkCounter]:
    """A graph's replay is not seen, so a backend that can show its calls runs them outside graphs."""
    counter = WorkCounter()

    def count(call: "Call") -> None:
        if backend.planner.plan(call) is not None:  # the vendor's calls are PyTorch's
            counter.add(Work(call.flops, call.flops, call.bytes_moved))

    with backend.observed(count) if hasattr(backend, "observed") else nullcontext(), counter:
        yield counter


def job_work(generate: Callable[..., Any], request: Request, backend: Any = None) -> Work:
    """Counted over the whole job, since a painting skips steps and a ControlNet may act in only some."""
    with counting(backend) as counter:
        generate(request, progress=None)
    return counter.total
