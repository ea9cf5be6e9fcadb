"""Routes each operation to our kernel or the vendor's."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from sdfast.backends.cuda import row_sums
from sdfast.backends.cuda.attention import Attention
from sdfast.backends.cuda.call import Call, Plan
from sdfast.backends.cuda.card import Card
from sdfast.backends.cuda.choices import Choices
from sdfast.backends.cuda.gemm import Gemm
from sdfast.backends.cuda.norms import GroupNorm, LayerNorm
from sdfast.backends.cuda.sampler import SamplerStep
from sdfast.backends.graphs import paired, rehearsing
from sdfast.backends.reference import Backend
from sdfast.backends.weights import Conv, Linear, Norm


class CudaBackend(Backend):
    def __init__(self, device: torch.device, *, force: bool = False, hopper: bool = True) -> None:
        self.card = Card(device, hopper)
        self.name = "cuda" if self.card.hopper else "cuda-sm80"
        self._choices = Choices(self.card, force)
        self._plans: dict[str, Plan | None] = {}
        self._routes: dict[str, str] = {}
        self._recorded: list[Call] | None = None

    def linear(self, x: Tensor, layer: Linear, **epilogue: Any) -> Tensor:
        call = Gemm(x, layer, **epilogue)
        call.paired = paired.get()
        # Without its input's sums, or where the vendor multiplies, the norm alone may still be ours.
        if layer.norm and (row_sums.of(x) is None or self.plan_for(call) is None):
            call = Gemm(self.layer_norm(x, layer.norm), replace(layer, norm=None), **epilogue)
        return self._serve(call)

    def conv2d(self, x: Tensor, layer: Conv, **epilogue: Any) -> Tensor:
        return self._serve(Gemm(x, layer, **epilogue))

    def attention(self, query: Tensor, key: Tensor, value: Tensor, heads: int) -> Tensor:
        return self._serve(Attention(query, key, value, heads))

    def group_norm(self, parts: Sequence[Tensor], norm: Norm, *, silu: bool = False) -> Tensor:
        return self._serve(GroupNorm(parts, norm, silu))

    def layer_norm(self, x: Tensor, norm: Norm) -> Tensor:
        return self._serve(LayerNorm(x, norm))

    def sampler_step(self, prediction: Tensor, guidance: Tensor, terms: Tensor, weights: Tensor) -> Tensor:
        return self._serve(SamplerStep(prediction, guidance, terms, weights))

    def routes(self) -> dict[str, str]:
        return dict(self._routes)

    def plan_for(self, call: Call) -> Plan | None:
        """None if the vendor serves this call."""
        key = call.table_key
        if key not in self._plans:
            if rehearsing.get():
                return self._choices.plan_for(call)  # a guess, if the shape has yet to be raced
            plan = self._plans[key] = self._choices.plan_for(call)
            if plan is not None:
                self._routes[key] = call.variant(self.card, plan).name
            else:
                self._routes[key] = "vendor (faster)" if call.plans(self.card) else "vendor (not covered)"
        return self._plans[key]

    @contextmanager
    def recording(self) -> Iterator[list[Call]]:
        """Collects every call, with its tensors, and runs them outside graphs meanwhile."""
        self._recorded, self.capturable = [], False
        try:
            yield self._recorded
        finally:
            self._recorded, self.capturable = None, True

    def _serve(self, call: Call) -> Tensor:
        call.paired = paired.get()
        if self._recorded is not None:
            self._recorded.append(call)
        if (plan := self.plan_for(call)) is None:
            return call.run_vendor()
        with self.card.current():
            return call.run(self.card, plan)
