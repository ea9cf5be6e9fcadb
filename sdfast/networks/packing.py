"""From a network's named tensors to layers that a backend takes."""

import math
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from sdfast.backends import int8
from sdfast.backends.offloading import Offloading, offload
from sdfast.backends.operands import AnyLayer, Conv, Linear, Norm
from sdfast.backends.protocol import Backend
from sdfast.precision import Precision

# On the device, with any LoRAs merged. A lazy mapping lets packing go a layer at a time. Packing writes to no
# tensor, and shares those that the backend can read as they lie.
Weights = Mapping[str, Tensor]
# A block that the host runs itself. It takes and returns channels first, with what its fused form would read.
HostBlock = Callable[..., Tensor]

_LARGE_LAYER = 640 * 1920  # weights
_LARGEST_STACK = 1 << 27  # bytes: packing copies a stack whole, and so does each call if it is offloaded


class Packer:
    """The state of packing one network. Layers are read, folded into each other, and then kept."""

    def __init__(
        self,
        weights: Weights,
        ops: Backend,
        precision: Precision = "exact",
        *,
        hosted: Mapping[str, HostBlock] | None = None,
        room: float = math.inf,
        pin: bool = False,
    ) -> None:
        """Layers past the first `room` bytes are offloaded, with `pin` to pinned memory where possible."""
        self.weights, self.hosted, self._room, self._pin = weights, hosted or {}, room, pin
        self.ops: Backend = ops if room == math.inf else Offloading(ops)  # type: ignore[assignment]
        self.int8_speedup = ops.int8_speedup if precision == "fast" else 0
        self.rounds_all = self.int8_speedup >= 4
        self.capturable = not self.hosted  # a graph would not repeat the host's Python
        packer = weakref.proxy(self)  # a cycle would hold weights on the GPU until the garbage collector runs
        self.time, self.text = Projections(lambda layer: layer), Projections(lambda layer: packer.keep(layer))
        self.kept: list[Hashable] = [ops]  # all that decides which kernels the network needs
        self._names: set[str] = set()
        for name in (*weights, *self.hosted):
            while name and name not in self._names:
                self._names.add(name)
                name = name.rpartition(".")[0]

    def has(self, name: str) -> bool:
        return name in self._names

    def numbered(self, name: str) -> list[str]:
        """`name.0`, `name.1` and so on, as far as they go."""
        names: list[str] = []
        while self.has(following := f"{name}.{len(names)}"):
            names.append(following)
        return names

    def linear(self, name: str) -> Linear:
        """A linear layer or a 1x1 convolution, which is the same thing on channels-last data."""
        return Linear(self.weights[f"{name}.weight"].flatten(1).contiguous(), self._bias(name))

    def conv(self, name: str, stride: int = 1, padded: bool = True) -> Conv:
        weight = self.weights[f"{name}.weight"].permute(0, 2, 3, 1).contiguous()
        padding = weight.shape[1] // 2 * padded
        return Conv(weight, self._bias(name), (stride, stride), (padding, padding))

    def norm(self, name: str, eps: float, groups: int = 1) -> Norm:
        return Norm(self.weights[f"{name}.weight"], self.weights[f"{name}.bias"], eps, groups)

    def keep(self, layer: AnyLayer) -> AnyLayer:
        """The finished layer, in the backend's form."""
        if not isinstance(layer, Norm):
            self.kept.append((layer.weight.shape, layer.weight.dtype))
            self._room -= layer.nbytes
            if self._room < 0:
                layer, self._pin = offload(layer, self._pin)
                self.capturable &= self._pin
        return self.ops.pack(layer)

    def keep_conv(self, layer: Conv) -> Conv:
        """For one that reads `Backend.conv_input`: in fast precision it is in INT8."""
        return self.keep(int8.quantise_layer(layer) if self.int8_speedup and int8.takes(layer) else layer)

    def keep_linear(self, layer: Linear, norm: Norm | None = None, small: bool = False) -> Linear:
        """Behind any LayerNorm. In fast precision it is in INT8, if that pays for quantising its input.

        It always does where INT8 is four times as fast. Where it is twice as fast, the layer must be large.
        """
        large = not small and layer.weight.numel() >= _LARGE_LAYER
        if int8.takes(layer) and (self.rounds_all or (self.int8_speedup and large)):
            return self.keep(int8.quantise_after(layer, norm) if norm else int8.quantise_layer(layer))
        return self.keep(layer.after(norm) if norm else layer)

    def vary(self, kept: AnyLayer, **changes: Any) -> AnyLayer:
        """Another use of a kept layer's weights."""
        return self.ops.pack(replace(kept, **changes))

    def _bias(self, name: str) -> Tensor | None:
        return self.weights[f"{name}.bias"] if self.has(f"{name}.bias") else None


def stack(layers: Sequence[Linear]) -> Linear:
    """One linear layer whose output is those of `layers`, side by side."""
    weight = torch.cat([layer.weight for layer in layers])
    if all(layer.bias is None for layer in layers):
        return Linear(weight)
    return Linear(weight, torch.cat([layer.bias_or_zeros for layer in layers]))


class Projections:
    """Collects the layers that read one input, to run them as a few large ones."""

    def __init__(self, keep: Callable[[Linear], Linear]) -> None:
        self._keep, self._outputs = keep, 0
        self._stacks: list[Linear] = []
        self._waiting: list[Linear] = []

    def add(self, layer: Linear) -> slice:
        """Returns where this layer's output will be in the joint one: at a whole vector, for the kernels."""
        if sum(each.nbytes for each in self._waiting) + layer.nbytes > _LARGEST_STACK:
            self.stacks()
        start, (outputs, inputs) = self._outputs, layer.weight.shape
        self._waiting.append(layer)
        if outputs % 8:
            self._waiting.append(Linear(layer.weight.new_zeros(-outputs % 8, inputs)))
        self._outputs += outputs + -outputs % 8
        return slice(start, start + outputs)

    def stacks(self) -> list[Linear]:
        """Their outputs, side by side, are the joint one."""
        if self._waiting:
            self._stacks.append(self._keep(stack(self._waiting)))
            self._waiting = []
        return self._stacks
