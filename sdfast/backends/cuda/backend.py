"""Routes each operation to our kernel or the vendor's."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, Self

import torch
from torch import Tensor

from sdfast.backends.cuda import checksum, tables
from sdfast.backends.cuda.attention import Attention
from sdfast.backends.cuda.call import Call
from sdfast.backends.cuda.chain import Chain
from sdfast.backends.cuda.device import Device
from sdfast.backends.cuda.driver import current
from sdfast.backends.cuda.filters import pack_layer
from sdfast.backends.cuda.gemm import Gemm
from sdfast.backends.cuda.group_norm import GroupNorm
from sdfast.backends.cuda.layer_norm import LayerNorm
from sdfast.backends.cuda.planner import Planner
from sdfast.backends.cuda.prompt_attention import PromptAttention
from sdfast.backends.cuda.quantise import QuantiseCells, QuantiseRows
from sdfast.backends.cuda.sampler import SamplerStep
from sdfast.backends.operands import (
    PLAIN,
    Activation,
    AnyLayer,
    Attending,
    Conv,
    Epilogue,
    Linear,
    Norm,
    Quantised,
)
from sdfast.backends.protocol import Backend, Checksum

_FEWEST_INT8_KEYS = 1024  # for fewer, the pass that rounds them costs more than it saves


class CudaBackend(Backend):
    def __init__(
        self, device: torch.device, dtype: torch.dtype, *, force: bool = False, name: str = "cuda"
    ) -> None:
        """Starts compiling the standard kernels, which goes on in the background."""
        self.device = Device(device, dtype, name)
        arch = self.device.arch
        self.name, self.capturable, self.int8_speedup = arch.backend, True, arch.int8_speedup
        table = tables.read_table(tables.shipped_table(arch))
        table |= tables.read_table(tables.tuned_table(arch, self.device.name))
        self.planner = Planner(arch, tables.standard_kernels(arch), table, force)
        # Winograd's kernels exist only in fp16.
        usable = (
            k for k in self.planner.kernels if dtype == torch.float16 or "WINOGRAD" not in dict(k.constants)
        )
        self._compiling = self.device.order(usable, urgent=False)
        self._paired = False
        self._observers: list[Callable[[Call], None]] = []

    def pack(self, layer: AnyLayer) -> AnyLayer:
        packed = pack_layer(layer)
        if self.device.overlaps_launches:  # a kernel then reads its weights early, so they must be written
            self.device.wait_for_stream()
        return packed

    def paired(self) -> Self:
        view = copy.copy(self)
        view._paired = True
        return view

    def in_order(self) -> Self:
        view = copy.copy(self)
        view.device = copy.copy(self.device)
        view.device.overlaps_launches = False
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
        if layer.int8:
            rows = self._serve(QuantiseRows(x, layer.norm))
            return self._serve(Gemm(rows, replace(layer, norm=None), epilogue))
        call = Gemm(x, layer, epilogue, row_statistics, paired=self._paired)
        # The norm is a pass of its own if it has no statistics, or comes before the vendor's kernel.
        if layer.norm and (row_statistics is None or self.planner.plan(call) is None):
            call = replace(
                call, x=self.layer_norm(x, layer.norm), layer=replace(layer, norm=None), row_statistics=None
            )
        return self._serve(call)

    def conv2d(self, x: Tensor | Quantised, layer: Conv, epilogue: Epilogue = PLAIN) -> Activation:
        return self._serve(Gemm(x, layer, epilogue))

    def attention(self, query: Tensor, key: Tensor, value: Tensor, heads: int, int8: bool = False) -> Tensor:
        if int8 and key.shape[1] >= _FEWEST_INT8_KEYS:
            call = Attention(query, key, value, heads, int8=True, paired=self._paired)
            if self.planner.takes(call):
                return self._serve(call)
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
        call = PromptAttention(Gemm(x, layer, PLAIN, row_statistics), key, value, heads, paired=self._paired)
        if self.planner.takes(call):
            return self._serve(call)
        return super().prompt_attention(x, layer, key, value, heads, row_statistics)

    def chain(
        self,
        x: Tensor,
        first: Linear,
        last: Linear,
        residual: Tensor | None = None,
        attending: Attending | None = None,
    ) -> tuple[Tensor, Tensor]:
        call = Chain(x, first, last, residual, attending, paired=self._paired)
        if self.planner.takes(call):
            return self._serve(call)
        return super().chain(x, first, last, residual, attending)

    def group_norm(self, parts: Sequence[Activation], norm: Norm, *, silu: bool = False) -> Tensor:
        return self._serve(GroupNorm(parts, norm, silu))

    def conv_input(self, parts: Sequence[Activation], norm: Norm, layer: Conv) -> Tensor | Quantised:
        return self._serve((QuantiseCells if layer.int8 else GroupNorm)(parts, norm, silu=True))

    def layer_norm(self, x: Tensor, norm: Norm) -> Tensor:
        return self._serve(LayerNorm(x, norm))

    def sampler_step(
        self, prediction: Tensor, guidance: Tensor, terms: Tensor, weights: Tensor, mask: Tensor | None = None
    ) -> Tensor:
        return self._serve(SamplerStep(prediction, guidance, terms, weights, mask))

    def checksum(self, tensors: Sequence[Tensor]) -> Checksum:
        return checksum.prepare(self.device, tensors)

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
