"""Moves convolution weights between PyTorch's order and channels-last, inside their own memory.

A second copy would cost 1.5 GB, and a new address would invalidate every captured graph.
"""

import torch
from torch import Tensor, nn


def wide_conv_weights(model: nn.Module) -> list[Tensor]:
    """The weights that are still in PyTorch's order and differ from their channels-last form."""
    convs = {name: module for name, module in model.named_modules() if isinstance(module, nn.Conv2d)}
    weights = (conv.weight for name, conv in convs.items() if ".lora_" not in name)  # peft views those
    return [
        w for w in weights if w.is_contiguous() and not w.is_contiguous(memory_format=torch.channels_last)
    ]


def reorder(weights: list[Tensor], memory_format: torch.memory_format) -> None:
    for weight in weights:
        reordered = weight.data.clone(memory_format=memory_format)
        weight.data = weight.data.as_strided(weight.shape, reordered.stride())
        weight.data.copy_(reordered)
