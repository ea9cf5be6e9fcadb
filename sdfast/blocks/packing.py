"""Reads diffusers layers into the weights that backends take, with any LoRA applied."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn

from sdfast.backends.operands import Conv, Linear, Norm, Weights
from sdfast.backends.reference import Backend
from sdfast.blocks.originals import Originals


class Unsupported(Exception):
    """Something that no fused forward reproduces. It runs on stock code instead."""


def require(condition: Any, otherwise: str) -> None:
    if not condition:
        raise Unsupported(otherwise)


def expect(module: Any, *types: type) -> None:
    """Subclasses, hooks and patched forwards all change what a module does, so only exact types pass."""
    name = type(module).__name__
    require(type(module) in types, f"unknown {name}")
    require(not (has_hooks(module) or "forward" in vars(module)), f"hooked {name}")


def has_hooks(module: nn.Module) -> bool:
    """But for the idle ones that transformers leaves behind once it has returned hidden states."""
    hooks = (*module._forward_hooks.values(), *module._forward_pre_hooks.values())
    return any(getattr(hook, "__module__", "") != "transformers.utils.output_capturing" for hook in hooks)


def stack(layers: Sequence[Linear]) -> Linear:
    """One linear layer whose output is those of `layers`, side by side."""
    weight = torch.cat([layer.weight for layer in layers])
    if all(layer.bias is None for layer in layers):
        return Linear(weight)
    return Linear(weight, torch.cat([layer.bias_or_zeros for layer in layers]))


class Projections:
    """Collects the layers that read one input, to run them all as a single product."""

    def __init__(self) -> None:
        self._layers: list[Linear] = []

    def add(self, layer: Linear) -> slice:
        """Returns where this layer's output will be in the joint one: at a whole vector, for the kernels."""
        start, (outputs, inputs) = sum(len(earlier.weight) for earlier in self._layers), layer.weight.shape
        self._layers.append(layer)
        if outputs % 8:
            self._layers.append(Linear(layer.weight.new_zeros(-outputs % 8, inputs)))
        return slice(start, start + outputs)

    def take(self) -> Linear | None:
        layers, self._layers = self._layers, []
        return stack(layers) if layers else None


class Packer:
    """The state of packing one network. Layers are read, folded into each other, and then kept."""

    def __init__(
        self, ops: Backend, lora_scale: float = 1.0, originals: Originals | None = None, fast: bool = False
    ) -> None:
        """With `originals`, the weights that a block no longer needs leave the device."""
        self.ops, self.lora_scale, self._originals = ops, lora_scale, originals
        self.fast, self.fp8, self._half_sums = fast, fast and ops.fp8, fast and ops.half_sums
        self.time = Projections()
        self.text = Projections()
        self.fallbacks: list[str] = []  # why each layer that stays stock does so
        self._viewed: set[int] | None = None  # the addresses that the block at hand reads

    def keep(self, layer: Weights) -> Weights:
        """The finished layer, in the backend's form."""
        if self._half_sums and not isinstance(layer, Norm) and not layer.fp8:
            layer = replace(layer, half_sums=True)
        if self._originals is None or self._viewed is None or isinstance(layer, Norm):
            return self.ops.pack(layer)
        bypass = None if layer.bypass is None else self._originals.moved(layer.bypass, self.ops)
        layer = self.ops.pack(
            replace(layer, weight=self._originals.moved(layer.weight, self.ops), bypass=bypass)
        )
        self._viewed |= {weight.data_ptr() for weight in (layer.weight, layer.bypass) if weight is not None}
        return layer

    def vary(self, kept: Weights, **changes: Any) -> Weights:
        """Another use of a kept layer's weights."""
        return self.ops.pack(replace(kept, **changes))

    @contextmanager
    def block(self, module: nn.Module) -> Iterator[None]:
        """Around the packing of a module whose own code will not run."""
        if self._originals is None:
            yield
            return
        self._viewed = set()
        try:
            with self._originals.packing(module, self.ops, self._viewed):
                yield
        finally:
            self._viewed = None

    def linear(self, layer: Any) -> Linear:
        """A linear layer or a 1x1 convolution, which is the same thing on channels-last data."""
        base, weight = self._merge_lora(layer)
        expect(base, nn.Linear, nn.Conv2d)
        require(weight.shape[2:].numel() == 1, "a wide convolution in place of a projection")
        return Linear(weight.flatten(1).contiguous(), _detach(base.bias))

    def conv(self, layer: Any) -> Conv:
        base, weight = self._merge_lora(layer)
        expect(base, nn.Conv2d)
        plain = base.groups == 1 and base.dilation == (1, 1) and base.padding_mode == "zeros"
        require(plain and not isinstance(base.padding, str), "a grouped, dilated or wrapping convolution")
        weight = weight.permute(0, 2, 3, 1).contiguous()
        return Conv(weight, _detach(base.bias), base.stride, base.padding)

    def norm(self, layer: Any) -> Norm:
        expect(layer, nn.GroupNorm, nn.LayerNorm)
        require(layer.weight is not None and layer.bias is not None, "a norm without weight and bias")
        return Norm(layer.weight.detach(), layer.bias.detach(), layer.eps, getattr(layer, "num_groups", 1))

    def _merge_lora(self, layer: Any) -> tuple[Any, Tensor]:
        """The plain layer and its effective weight. LoRAs go into a copy, so the original never drifts."""
        if not isinstance(layer, LoraLayer):
            require(isinstance(layer, nn.Linear | nn.Conv2d), f"unknown {type(layer).__name__}")
            return layer, layer.weight.detach()
        lora: Any = layer
        base = lora.get_base_layer()
        require(not (lora.merged and lora.disable_adapters), "a LoRA that is both fused and disabled")
        active = [name for name in lora.active_adapters if name in lora.lora_A]
        if lora.merged or lora.disable_adapters or not active:
            return base, base.weight.detach()
        require(
            not any(name in lora.lora_variant or lora.lora_bias[name] for name in active), "a LoRA variant"
        )
        weight = base.weight.detach().to(torch.float32, copy=True)
        for name in active:
            up, down = (half[name].weight.detach().float().flatten(1) for half in (lora.lora_B, lora.lora_A))
            weight += (up @ down).view(weight.shape) * (lora.scaling[name] * self.lora_scale)
        return base, weight.to(base.weight.dtype)


def _detach(parameter: Tensor | None) -> Tensor | None:
    return None if parameter is None else parameter.detach()
