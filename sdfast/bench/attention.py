"""One multi-head attention block on a backend, beside the same block in plain PyTorch."""

import statistics
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from sdfast.backends.graphs import GraphCache, Recordable
from sdfast.backends.operands import Linear
from sdfast.backends.protocol import Backend
from sdfast.bench.timing import microseconds


class Block(NamedTuple):
    """Weights are [outputs, inputs]."""

    x: Tensor  # [tokens, width]
    context: Tensor | None  # where the keys and values come from, if not from `x`
    query: Tensor
    key: Tensor
    value: Tensor
    out_weight: Tensor
    out_bias: Tensor

    def to(self, device: torch.device, dtype: torch.dtype) -> "Block":
        return Block._make(
            None if tensor is None else tensor.to(device, dtype).contiguous() for tensor in self
        )


class Outcome(NamedTuple):
    side: str
    output: Tensor
    median_us: float
    relative_error: float  # the norm of the difference from the float64 result, over that result's norm
    largest_error: float


def compare(
    block: Block, heads: int, backend: Backend, device: torch.device, dtype: torch.dtype, rounds: int
) -> list[Outcome]:
    """The backend's outcome and then eager PyTorch's. A time is the wall time of a call, waited for."""
    exact = _plain(block.to(torch.device("cpu"), torch.float64), heads)
    block = block.to(device, dtype)
    fused = _Fused(block, heads, backend)
    ours, eager = partial(fused.ours, backend, block.x), partial(_plain, block, heads)
    sides: dict[str, Callable[[], Tensor]] = {f"sdfast on {backend.name}": ours, "PyTorch, eager": eager}
    if device.type == "cuda":  # where launches cost more than the kernels do
        graphs = GraphCache(device)
        sides = {
            f"sdfast on {backend.name}, as a graph": graphs.bind(fused.ours, x=block.x),
            "PyTorch, eager": eager,
            "PyTorch, as a graph": graphs.bind(fused.plain, x=block.x),
        }
    return [_measure(side, run, exact, rounds) for side, run in sides.items()]


def _plain(block: Block, heads: int) -> Tensor:
    context = block.x if block.context is None else block.context
    pairs = ((block.x, block.query), (context, block.key), (context, block.value))
    query, key, value = (
        F.linear(x, weight).view(1, len(x), heads, -1).transpose(1, 2) for x, weight in pairs
    )
    merged = F.scaled_dot_product_attention(query, key, value)[0].transpose(0, 1).flatten(1)
    return F.linear(merged, block.out_weight, block.out_bias)


class _Fused(Recordable):
    """Projections that read one input are one product."""

    def __init__(self, block: Block, heads: int, ops: Backend) -> None:
        self.block, self.heads, self.ops = block, heads, ops
        joint = torch.cat([block.query] * (block.context is None) + [block.key, block.value])
        layers = Linear(joint), Linear(block.query), Linear(block.out_weight, block.out_bias)
        self.joint, self.query, self.out = map(ops.pack, layers)

    def ours(self, ops: Backend, x: Tensor) -> Tensor:
        context, inner = self.block.context, len(self.block.query)
        if context is None:
            query, key, value = ops.linear(x[None], self.joint).tensor.split(inner, dim=-1)
        else:
            query = ops.linear(x[None], self.query).tensor
            key, value = ops.linear(context[None], self.joint).tensor.split(inner, dim=-1)
        return ops.linear(ops.attention(query, key, value, self.heads), self.out).tensor[0]

    def plain(self, ops: Backend, x: Tensor) -> Tensor:
        return _plain(self.block._replace(x=x), self.heads)


def _measure(side: str, run: Callable[[], Tensor], exact: Tensor, rounds: int) -> Outcome:
    output = run()

    def run_and_wait() -> None:
        if run().is_cuda:
            torch.cuda.synchronize()

    median = statistics.median(microseconds(run_and_wait, torch.device("cpu"), rounds))
    error = output.cpu().double() - exact
    relative = error.norm() / exact.norm().clamp(min=torch.finfo(exact.dtype).tiny)
    return Outcome(side, output.cpu().float(), median, relative.item(), error.abs().max().item())
