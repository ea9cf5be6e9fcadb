"""The tensors of PyTorch's modules, with PEFT's LoRAs merged."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn

from sdfast.backends.transfers import upload


def has_hooks(module: nn.Module) -> bool:
    """But for the idle ones that transformers leaves behind once it has returned hidden states."""
    hooks = (*module._forward_hooks.values(), *module._forward_pre_hooks.values())
    return any(getattr(hook, "__module__", "") != "transformers.utils.output_capturing" for hook in hooks)


def is_hooked(module: nn.Module) -> bool:
    """Whether calling it does anything but its class's `forward`."""
    return has_hooks(module) or "forward" in vars(module)


def walk(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """All that is inside a module, by name. A layer with LoRAs counts as one, under its own name."""
    for name, child in module._modules.items():
        if child is not None:
            yield prefix + name, child
            if not isinstance(child, LoraLayer):
                yield from walk(child, f"{prefix}{name}.")


def base_of(layer: Any) -> Any:
    return layer.get_base_layer() if isinstance(layer, LoraLayer) else layer


def unmerged_loras(layer: Any) -> list[str]:
    """The adapters that a layer adds to its weight's work."""
    if not isinstance(layer, LoraLayer) or layer.merged or layer.disable_adapters:
        return []
    return [name for name in layer.active_adapters if name in layer.lora_A]


class ModuleWeights(Mapping[str, Tensor]):
    """Each tensor comes to the device when it is asked for. LoRAs go into a copy, so nothing drifts."""

    def __init__(
        self, layers: Mapping[str, Any], device: torch.device, lora_scale: float = 1, shares: bool = True
    ) -> None:
        """Unless it `shares`, tensors that are on the device already are copied too."""
        self._device, self._lora_scale, self._shares = device, lora_scale, shares
        self._places = {
            f"{name}.{role}".lstrip("."): (layer, role)
            for name, layer in layers.items()
            for role, parameter in base_of(layer)._parameters.items()
            if parameter is not None
        }

    def __getitem__(self, name: str) -> Tensor:
        layer, role = self._places[name]
        own = getattr(base_of(layer), role).detach()
        tensor = upload(own, self._device)
        if role != "weight" or not (loras := unmerged_loras(layer)):
            return own.clone() if tensor is own and not self._shares else tensor
        merged = tensor.to(torch.float32, copy=True, memory_format=torch.contiguous_format)
        for lora in loras:
            up, down = (
                upload(half[lora].weight.detach(), self._device).float().flatten(1)
                for half in (layer.lora_B, layer.lora_A)
            )
            merged.flatten(1).addmm_(up, down, alpha=layer.scaling[lora] * self._lora_scale)
        return merged.to(own.dtype)

    def __iter__(self) -> Iterator[str]:
        return iter(self._places)

    def __len__(self) -> int:
        return len(self._places)
