"""Where a pipeline's weights wait. With a GPU that is host memory, and the file itself where possible."""

from collections.abc import Iterable
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakTensorKeyDictionary

from sdfast.backends.transfers import download_into, upload
from sdfast.errors import SdfastError
from sdfast.models.pipeline import networks

HOST = torch.device("cpu")


def home_of(device: torch.device) -> torch.device:
    """Other devices than CUDA's have no memory of their own, so their weights need not wait elsewhere."""
    return HOST if device.type == "cuda" else device


def device_of(pipe: Any) -> torch.device:
    """Where a pipeline computes. An engine leaves its buffers there, even while the weights are away."""
    buffers = chain.from_iterable(network.buffers() for network in networks(pipe))
    return next((buffer.device for buffer in buffers if buffer.is_cuda), pipe._execution_device)


def weight_bytes(network: Any, device: torch.device | None = None) -> int:
    """Of all its weights, or of those on one device."""
    return sum(weight.nbytes for weight in network.parameters() if device in (None, weight.device))


def note_files(network: nn.Module, files: Iterable[Path]) -> None:
    """For a network whose weights are mapped from these files."""
    vars(network)["_mapped_files"] = {file: file.stat() for file in files}


def check_files(network: Any) -> None:
    """Writing into a mapped file changes the weights. Deleting or replacing it leaves them as they are."""
    for file, then in vars(network).get("_mapped_files", {}).items():
        now = file.stat() if file.exists() else then
        if now.st_ino == then.st_ino and (now.st_size, now.st_mtime_ns) != (then.st_size, then.st_mtime_ns):
            raise SdfastError(f"{file.name} was overwritten while it was in use: load the model again")


class Residence:
    """Brings stock networks to a GPU and sends them home. Their host copies stay, so that leaving is free."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._at_home = device, WeakTensorKeyDictionary()
        self.present: set[Any] = set()

    def bring(self, network: Any) -> None:
        self.present.add(network)
        if home_of(self._device) == self._device or next(network.parameters()).device == self._device:
            return
        check_files(network)
        self.move_buffers(network)
        for weight in reversed(list(network.parameters())):  # the first one tells that all have arrived
            if weight.device != self._device:
                self._at_home[weight] = weight.data
                weight.data = upload(weight.data, self._device)

    def send_home(self, network: Any) -> None:
        self.present.discard(network)
        self.move_buffers(network)
        for weight in network.parameters():
            if weight.is_cuda:
                at_home = self._at_home.pop(weight, None)
                weight.data = _download(weight.data) if at_home is None else at_home

    def move_buffers(self, network: Any) -> None:
        """They are tiny, and a network whose weights are fetched one by one needs them on the device."""
        for buffer in network.buffers():
            buffer.data = buffer.data.to(self._device)


def _download(x: Tensor) -> Tensor:
    download_into(copy := torch.empty_like(x, device=HOST), x)
    return copy
