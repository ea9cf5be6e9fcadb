"""The low-memory mode's two arrangements of a pipeline. Both keep its weights in the computer's memory."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from sdfast.adapter.swap import restore
from sdfast.backends.reference import Backend
from sdfast.models.devices.choice import offload

_SMALLEST_PARKED = 1 << 16  # bytes


def headroom(size: tuple[int, int]) -> int:
    """The bytes that the weights leave free for one picture's steps. Decoding can go in strips."""
    return (1 << 29) + 512 * size[0] * size[1]


def arrange_for_kernels(pipe: Any, ops: Backend, device: torch.device) -> None:
    """The card sees all weights where they lie, and packing brings it as many as it has room for."""
    if not is_offloaded(pipe):
        return
    pipe.remove_all_hooks()
    parts = [part for part in pipe.components.values() if isinstance(part, nn.Module)]
    for part in parts:
        vars(part).pop("forward", None)  # which a removed hook leaves behind
        part.cpu()  # stock code that ran out of memory has left the card full
    bring_within_reach(parts, ops, device)


def bring_within_reach(networks: Iterable[nn.Module], ops: Backend, device: torch.device) -> None:
    """Lets the card read those that are on the CPU with no offloading, as stock code and ours both can."""

    def place(tensor: Tensor) -> Tensor:
        on_card = tensor.to(device)
        return ops.park(on_card) if tensor.nbytes >= _SMALLEST_PARKED else on_card

    for network in networks:
        if next(network.parameters()).is_cpu and not hasattr(network, "_hf_hook"):
            network._apply(place)


def arrange_for_stock(pipe: Any, device: torch.device) -> None:
    """With diffusers' own offloading."""
    if not is_offloaded(pipe):
        offload(restore(pipe), device)


def is_offloaded(pipe: Any) -> bool:
    return hasattr(pipe.unet, "_hf_hook")
