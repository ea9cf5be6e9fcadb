"""A model's tensors as ComfyUI would load them: with its LoRAs and merges applied."""

from collections.abc import Iterator, Mapping
from typing import Any

import comfy.lora
import torch
from torch import Tensor

from sdfast.backends.transfers import upload


class PatchedWeights(Mapping[str, Tensor]):
    """Under our names. Each is a copy, made when it is asked for: ComfyUI moves and overwrites its own."""

    def __init__(self, patcher: Any, names: Mapping[str, str], dtype: torch.dtype) -> None:
        self._names, self._device, self._dtype = names, patcher.load_device, dtype
        # The weights from before any patch, even while another clone's patches are in the layers.
        self._sources = patcher.get_key_patches()

    def __getitem__(self, name: str) -> Tensor:
        key = self._names[name]
        (original, _), *patches = self._sources[key]
        weight, shared = upload(original.detach(), self._device), original.device.type == self._device.type
        if not patches:
            return weight.to(self._dtype, copy=shared)
        return comfy.lora.calculate_weight(patches, weight.to(torch.float32, copy=shared), key).to(
            self._dtype
        )

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)
