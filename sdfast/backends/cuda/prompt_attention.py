"""Attention to a prompt, in the epilogue of the GEMM that projects its queries."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

from torch import Tensor

from sdfast.backends.contracts import check_attention
from sdfast.backends.cuda import gemm_launch, gemm_sm90
from sdfast.backends.cuda.arch import Arch
from sdfast.backends.cuda.attention_plans import PROMPT_TILE
from sdfast.backends.cuda.call import VENDOR, Call, Layout, Plan
from sdfast.backends.cuda.device import Device, Launch
from sdfast.backends.cuda.gemm import Gemm
from sdfast.backends.cuda.gemm_problem import Problem
from sdfast.backends.operands import PLAIN, Linear


@dataclass(eq=False)
class PromptAttention(Call):
    projection: Gemm  # of [batch, height, width, channels], to as many channels
    keys: Tensor  # [batch, keys, channels], as are the values. Both may be slices of wider rows
    values: Tensor
    heads: int

    def __post_init__(self) -> None:
        x, layer = self.projection.x, self.projection.layer
        assert isinstance(x, Tensor)
        like_queries = x[..., :1].expand(layer.output_shape(x.shape)).flatten(1, -2)
        check_attention(like_queries, self.keys, self.values, self.heads)
        layout = Layout("attention", x)
        layout.rows("the key", self.keys)
        layout.rows("the value", self.values)

    @cached_property
    def problem(self) -> Problem:
        return self.projection.problem._replace(head=self.keys.shape[2] // self.heads)

    @property
    def shape(self) -> str:
        batch, keys, _ = self.keys.shape
        return f"{self.projection.shape} attend {batch}x{self.heads} {self._queries}x{keys}"

    @property
    def flops(self) -> int:
        return self.projection.flops + 4 * self.keys.numel() * self._queries

    @property
    def weight_bytes(self) -> int:
        return self.projection.weight_bytes

    @property
    def bytes_moved(self) -> int:
        return self.projection.bytes_moved + 2 * self.keys.nbytes

    def with_copied_weights(self) -> Self:
        return replace(self, projection=self.projection.with_copied_weights())

    def run_vendor(self) -> Tensor:
        x, layer = self.projection.x, self.projection.layer
        assert isinstance(layer, Linear) and isinstance(x, Tensor)
        return VENDOR.prompt_attention(x, layer, self.keys, self.values, self.heads)

    def plans(self, arch: Arch) -> list[Plan]:
        problem, (batch, keys, _) = self.problem, self.keys.shape
        alike = batch == self.projection.x.shape[0] and 64 < keys <= PROMPT_TILE
        if not (alike and arch.wgmma and problem.normalise and self.projection.plans(arch)):
            return []
        plans = gemm_sm90.rank_plans(problem, arch, self.paired)
        return [plan for plan in plans if self._queries % plan.rows == 0]  # a tile has one prompt

    def launch(self, arch: Arch, plan: Plan) -> Launch:
        return plan.launch(self.problem, arch)

    def run(self, device: Device, plan: Plan) -> Tensor:
        call, prompt = self.projection, (self.keys, self.values)
        return gemm_launch.run(
            device, plan, self.problem, call.x, call.layer, PLAIN, call.row_statistics, prompt
        ).tensor

    @property
    def _queries(self) -> int:
        return self.projection.x.shape[1:-1].numel()
