"""Keeps one copy of a model's weights on its device, and gives stock code its own weights back when it asks.

A packed layer is mostly a view of the model's parameter, whose values are put in channels-last order inside
their own memory. Where packing computes new values, the parameter is parked: the backend moves it to the
computer's memory. It still counts as being on its device, so loading, fusing and saving work as ever.
"""

from collections.abc import Container, Iterator
from contextlib import contextmanager, suppress

import torch
from torch import Tensor, nn

from sdfast.backends.reference import Backend


class Originals:
    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._reordered: set[Tensor] = set()
        self._parked: dict[Tensor, Tensor] = {}  # a parameter, and the memory that it was given
        self._unmoved: dict[int, Tensor] = {}  # the weights of the block at hand, by their addresses

    def __getstate__(self) -> dict[str, object]:
        """A copy of the model has all its weights on the device."""
        return vars(self) | {"_parked": {}}

    def to_channels_last(self) -> None:
        """Readies the model for packing, and forgets the parameters that it has replaced."""
        present = set(self._model.parameters())
        self._parked = {weight: parked for weight, parked in self._still_parked() if weight in present}
        self._reordered &= present
        for weight in _weights(self._model):
            wide = weight.ndim == 4 and not weight.is_contiguous(memory_format=torch.channels_last)
            if wide and weight.is_contiguous():
                _reorder(_unshared(weight), torch.channels_last)
                self._reordered.add(weight)

    @contextmanager
    def packing(self, module: nn.Module, ops: Backend, viewed: Container[int]) -> Iterator[None]:
        """Has a module's weights on the device, and then parks those whose addresses are not `viewed`."""
        weights = _weights(module)
        known = {weight: self._parked.pop(weight) for weight in weights if weight in self._parked}
        for weight in known:
            weight.data = weight.data.clone()
        self._unmoved = {weight.data_ptr(): weight for weight in weights}
        try:
            yield
        finally:
            self._unmoved = {}
        for weight in weights:
            if weight.data_ptr() not in viewed:
                self._leave(weight, known[weight] if weight in known else ops.park(weight.data))

    def park_all(self, ops: Backend) -> None:
        for weight in _weights(self._model):
            self._leave(weight, ops.park(weight.data))

    def moved(self, tensor: Tensor, ops: Backend) -> Tensor:
        """A block's packed weight, in lasting memory. A parameter that it is a view of moves with it."""
        if ops.is_parked(tensor):
            return tensor
        memory = ops.lasting(tensor)
        if (weight := self._unmoved.pop(tensor.data_ptr(), None)) is not None:
            weight.data = memory.as_strided(weight.shape, weight.stride())
        return memory

    def restore(self) -> None:
        """Every parameter is on the device again, in PyTorch's order."""
        for weight, parked in self._still_parked():
            weight.data = parked.clone()
        for weight in self._reordered:
            _reorder(_unshared(weight), torch.contiguous_format)
        self._reordered, self._parked = set(), {}

    @contextmanager
    def restored(self) -> Iterator[None]:
        """The same for a while. Afterwards each weight has its address again, so that graphs stay valid."""
        parked = self._still_parked()
        with suppress(torch.OutOfMemoryError):  # stock code can read the rest where it lies
            for weight, memory in parked:
                weight.data = memory.clone()
        reordered = list(self._reordered)
        try:
            for weight in reordered:
                _reorder(weight, torch.contiguous_format)
            yield
        finally:
            for weight in reordered:
                _reorder(weight, torch.channels_last)
            for weight, memory in parked:
                weight.data = memory

    def _leave(self, weight: Tensor, parked: Tensor) -> None:
        if parked.data_ptr() != weight.data_ptr():
            weight.data = self._parked[weight] = parked

    def _still_parked(self) -> list[tuple[Tensor, Tensor]]:
        return [
            (weight, parked)
            for weight, parked in self._parked.items()
            if weight.data_ptr() == parked.data_ptr()
        ]


def _weights(module: nn.Module) -> list[Tensor]:
    """Its matrices and filters. A LoRA's factors are small, and PEFT takes views of them."""
    return [weight for name, weight in module.named_parameters() if weight.ndim > 1 and "lora_" not in name]


def _unshared(weight: Tensor) -> Tensor:
    """Gives a weight new memory if a state dict, say, also views its own: reordering would scramble that."""
    storage = weight.untyped_storage()
    parked = weight.is_cuda and not storage.resizable()  # a copy would land on the card
    if not parked and torch._C._storage_Use_Count(storage._cdata) > 2:  # the weight, and `storage`
        weight.data = weight.data.clone()
    return weight


def _reorder(weight: Tensor, memory_format: torch.memory_format) -> None:
    reordered = weight.data.clone(memory_format=memory_format)
    weight.data = weight.data.as_strided(weight.shape, reordered.stride())
    weight.data.copy_(reordered)
