"""Notices when a model is no longer what was packed or captured."""

from itertools import chain
from operator import attrgetter
from typing import Any

import torch
from diffusers.models.attention_processor import Attention
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn

from sdfast.blocks.networks import FREEU_FACTORS

SAMPLED_VALUES = 16


class Watch:
    """Runs before every call, so it walks flat lists made once, never the module tree."""

    def __init__(self, model: nn.Module) -> None:
        self._modules = modules = list(model.modules())  # held, so that no id is reused
        self._parameters = list(model.parameters())
        self._memory = [parameter.detach() for parameter in self._parameters]  # graphs may still read it
        self._versioned = [parameter for parameter in self._parameters if not parameter.is_inference()]
        self._tables: list[Any] = [table for m in modules for table in (m._modules, m._parameters)]
        self._hooks = [hooks for m in modules for hooks in (m._forward_hooks, m._forward_pre_hooks)]
        self._attributes = [vars(module) for module in modules[1:]]
        self._attentions = [module for module in modules if isinstance(module, Attention)]
        self._convs = [module for module in modules if isinstance(module, nn.Conv2d)]
        self._loras: list[Any] = [module for module in modules if isinstance(module, LoraLayer)]
        self._up_stages = list(getattr(model, "up_blocks", ()))
        # Fusing a LoRA changes neither a weight's address nor its version, but it does move its values.
        self._samples = [_first_bytes(parameter) for parameter in self._parameters if parameter.ndim > 1]
        self._structure, self._values = self._read_structure(), torch.cat(self._samples)

    def changed(self) -> bool:
        return self._read_structure() != self._structure or not torch.equal(
            torch.cat(self._samples), self._values
        )

    def _read_structure(self) -> list[list[Any]]:
        return [
            list(map(id, chain.from_iterable(map(dict.values, self._tables)))),
            list(map(len, self._hooks)),
            ["forward" in attributes for attributes in self._attributes],
            list(map(Tensor.data_ptr, self._parameters)),
            list(map(attrgetter("_version"), self._versioned)),
            [type(attention.processor) for attention in self._attentions],
            [conv.padding_mode for conv in self._convs],
            [(m.disable_adapters, m.merged, *m.active_adapters, *m.scaling.values()) for m in self._loras],
            [vars(stage).get(factor) for stage in self._up_stages for factor in FREEU_FACTORS],
        ]


def _first_bytes(parameter: Tensor) -> Tensor:
    return parameter.detach().as_strided([min(parameter.numel(), SAMPLED_VALUES)], [1]).view(torch.uint8)
