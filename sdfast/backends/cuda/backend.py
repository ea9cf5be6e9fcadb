"""Routes each operation to our kernel or the vendor's."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, Self

import torch
from torch import Tensor

from sdfast.backends.cuda import residence, tables
from sdfast.backends.cuda.attention import Attention
from sdfast.backends.cuda.call import Call
from sdfast.backends.cuda.device import Device
from sdfast.backends.cuda.driver import current
from sdfast.backends.cuda.filters import pack_layer
from sdfast.backends.cuda.gemm import Gemm
from sdfast.backends.cuda.group_norm import GroupNorm
from sdfast.backends.cuda.host_memory import in_host_memory, is_in_host_memory
from sdfast.backends.cuda.layer_norm import LayerNorm
from sdfast.backends.cuda.planner import Planner
from sdfast.backends.cuda.prompt_attention import PromptAttention
from sdfast.backends.cuda.sampler import SamplerStep
from sdfast.backends.operands import PLAIN, Activation, Conv, Epilogue, Linear, Norm, Weights
from sdfast.backends.reference import Backend


class CudaBackend(Backend):
    def __init__(
        self, device: torch.device, dtype: torch.dtype, *, force: bool = False, wgmma: bool = True
    ) -> None:
        """Starts compiling the standard kernels, which goes on in the background."""
        self.device = Device(device, dtype, wgmma)
        arch = self.device.arch
        self.name = "cuda" if arch.wgmma else "cuda-sm80"
        self.fp8, self.half_sums = arch.fp8, arch.half_sums and dtype == torch.float16
        table = tables.read_table(tables.shipped_table(arch))
        table |= tables.read_table(tables.tuned_table(arch, self.device.name))
        self.planner = Planner(arch, tables.standard_kernels(arch), table, force)
        self._compiling = self.device.order(self.planner.kernels, urgent=False)
        self._paired = False
        self._headroom: int | None = None
        self._observers: list[Callable[[Call], None]] = []

    def pack(self, layer: Weights) -> Weights:
        packed = pack_layer(layer)
        if self._headroom is not None and not isinstance(packed, Norm):
            packed = residence.placed(packed, self._headroom)
        # By dependent launch a kernel reads its weights early, so nothing may still be writing them.
        self.device.wait_for_stream()
        return packed

    def lasting(self, weight: Tensor) -> Tensor:
        return residence.among_weights(weight)

    def park(self, weight: Tensor) -> Tensor:
        return in_host_memory(weight)

    def is_parked(self, weight: Tensor) -> bool:
        return is_in_host_memory(weight)

    def leave_free(self, headroom: int) -> None:
        self._headroom = headroom
        self.device.overlaps_launches = False  # a visiting layer's weights are written just before its kernel
        self.planner.force = True  # the vendor's would read some weights across the bus

    def paired(self) -> Self:
        view = copy.copy(self)
        view._paired = True
        return view

    def precompiling(self) -> Self:
        view = copy.copy(self)
        view.device = self.device.precompiling()
        return view

    def wait_for_kernels(self) -> None:
        self.device.wait_for_kernels()

    def settle(self) -> None:
        for build in self._compiling:
            build.exception()

    def linear(
        self, x: Tensor, layer: Linear, epilogue: Epilogue = PLAIN, row_statistics: Tensor | None = None
    ) -> Activation:
        layer = layer if self._headroom is None else residence.fetched(layer)
        call = Gemm(x, layer, epilogue, row_statistics, paired=self._paired)
        # The norm is a pass of its own if it rounds to FP8, has no statistics, or comes before the vendor's.
        if layer.norm and (layer.fp8 or row_statistics is None or self.planner.plan(call) is None):
            call = replace(
                call, x=self.layer_norm(x, layer.norm), layer=replace(layer, norm=None), row_statistics=None
            )
        return self._serve(call)

    def conv2d(self, x: Tensor, layer: Conv, epilogue: Epilogue = PLAIN) -> Activation:
        return self._serve(Gemm(x, layer if self._headroom is None else residence.fetched(layer), epilogue))

    def attention(self, query: Tensor, key: Tensor, value: Tensor, heads: int) -> Tensor:
        return self._serve(Attention(query, key, value, heads))

    def prompt_attention(
        self,
        x: Tensor,
        layer: Linear,
        key: Tensor,
        value: Tensor,
        heads: int,
        row_statistics: Tensor | None = None,
    ) -> Tensor:
        layer = layer if self._headroom is None else residence.fetched(layer)
        call = PromptAttention(Gemm(x, layer, PLAIN, row_statistics), key, value, heads, paired=self._paired)
        if self.planner.takes(call):
            return self._serve(call)
        return super().prompt_attention(x, layer, key, value, heads, row_statistics)

    def group_norm(self, parts: Sequence[Activation], norm: Norm, *, silu: bool = False) -> Tensor:
        return self._serve(GroupNorm(parts, norm, silu))

    def layer_norm(self, x: Tensor, norm: Norm) -> Tensor:
        return self._serve(LayerNorm(x, norm))

    def sampler_step(
        self, prediction: Tensor, guidance: Tensor, terms: Tensor, weights: Tensor, mask: Tensor | None = None
    ) -> Tensor:
        return self._serve(SamplerStep(prediction, guidance, terms, weights, mask))

    def routes(self) -> dict[str, str]:
        return dict(self.planner.routes)

    @contextmanager
    def observed(self, observer: Callable[[Call], None]) -> Iterator[None]:
        """Shows every call, with its tensors, to `observer`. They run outside graphs meanwhile."""
        self._observers.append(observer)
        capturable, self.capturable = self.capturable, False
        try:
            yield
        finally:
            self._observers.pop()
            self.capturable = capturable

    def _serve(self, call: Call) -> Any:
        call.paired = self._paired
        for observer in self._observers:
            observer(call)
        if (plan := self.planner.plan(call)) is None:
            return call.run_vendor()
        with current(self.device.torch):
            return call.run(self.device, plan)
