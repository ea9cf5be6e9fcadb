"""Notices when a model is no longer what was packed."""

from itertools import chain, repeat
from operator import attrgetter, contains
from typing import Any

import torch
from diffusers.models.attention_processor import Attention
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn

from sdfast.backends.graphs import GraphCache, Recordable
from sdfast.backends.reference import Backend
from sdfast.blocks.unet import FREEU_FACTORS

SAMPLED_VALUES = 16  # of a matrix. A norm's or a bias's are all compared

_LORA_STATE = attrgetter("_disable_adapters", "merged_adapters", "_active_adapter", "scaling")


class Watch(Recordable):
    """Runs before every picture, so it walks flat lists made once, never the module tree."""

    ops = Backend()

    def __init__(self, model: nn.Module, graphs: GraphCache) -> None:
        modules, self._parameters, self._graphs = list(model.modules()), list(model.parameters()), graphs
        self._versioned = [parameter for parameter in self._parameters if not parameter.is_inference()]
        self._owned: list[Any] = [module._parameters for module in modules if module._parameters]
        self._attributes = [vars(module) for module in modules[1:]]
        self._attentions = [module for module in modules if isinstance(module, Attention)]
        self._convs = [module for module in modules if isinstance(module, nn.Conv2d)]
        self._up_stages = list(getattr(model, "up_blocks", ()))
        self._loras = [module for module in modules if isinstance(module, LoraLayer)]
        self._children = [module._modules for module in modules if module._modules]
        self._hooks = [
            hooks for module in modules for hooks in (module._forward_hooks, module._forward_pre_hooks)
        ]
        # Fusing a LoRA changes neither a weight's address nor its version, but it does move its values.
        # The samples also hold the weights' memory, so that no address is used again.
        self._samples = list(map(_sample, self._parameters))
        self._structure, self._values = _copy(self._read_structure()), torch.cat(self._samples)

    def look(self) -> bool | Tensor:
        """Whether the model has changed. The device may still be at work on the answer."""
        differ = self._graphs.run(self.values_differ)
        return self._read_structure() != self._structure or differ

    def values_differ(self, ops: Backend) -> Tensor:
        return (torch.cat(self._samples) != self._values).any()

    def _read_structure(self) -> list[Any]:
        return [
            self._children,
            list(map(len, self._hooks)),
            list(map(contains, self._attributes, repeat("forward"))),
            list(map(id, chain.from_iterable(map(dict.values, self._owned)))),
            list(map(Tensor.data_ptr, self._parameters)),
            list(map(attrgetter("_version"), self._versioned)),
            [type(attention.processor) for attention in self._attentions],
            [conv.padding_mode for conv in self._convs],
            list(map(_LORA_STATE, self._loras)),
            [vars(stage).get(factor) for stage in self._up_stages for factor in FREEU_FACTORS],
        ]


def _sample(parameter: Tensor) -> Tensor:
    count = min(parameter.numel(), SAMPLED_VALUES) if parameter.ndim > 1 else parameter.numel()
    return parameter.detach().as_strided([count], [1]).view(torch.uint8)


def _copy(value: Any) -> Any:
    """Of the containers, which the model edits in place, and not of the modules in them."""
    if isinstance(value, list | tuple):
        return type(value)(map(_copy, value))
    return value.copy() if isinstance(value, dict) else value
