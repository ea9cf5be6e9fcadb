"""Notices when a module is no longer what was packed."""

from typing import Any

from peft.tuners.lora import LoraLayer
from torch import Tensor, nn

from sdfast.backends.protocol import Backend
from sdfast.readers.variants import IP_PROCESSORS


class Watch:
    """It runs for every call, so it compares flat lists, and never walks the module tree."""

    def __init__(self, root: nn.Module, ops: Backend | None) -> None:
        """Without `ops` values may change: for a module whose graphs read its weights where they lie."""
        self._weights = list(root.parameters())
        self._tables: list[Any] = [
            table for module in root.modules() for table in _tables(module, module is root)
        ]
        self._copies = [table.copy() for table in self._tables]
        self._places = self._read_places()
        # If a weight's memory were freed, a new tensor could get its address and look unchanged.
        self._held = [weight.detach() for weight in self._weights]
        self._checksum = ops.checksum(self._held) if ops else None
        self._sums = self._checksum() if self._checksum else None

    def values_differ(self) -> Tensor | bool:
        """The device may still be at work on the answer. An edit through `.data` shows in nothing else."""
        return self._checksum().ne(self._sums).any() if self._checksum and self._sums is not None else False

    def structure_differs(self) -> bool:
        try:
            return self._tables != self._copies or self._read_places() != self._places
        except RuntimeError:  # a tensor was replaced, and comparing it with the old one has no single answer
            return True

    def _read_places(self) -> list[Any]:
        return [*map(Tensor.data_ptr, self._weights), *map(Tensor.stride, self._weights)]


def _tables(module: nn.Module, is_root: bool) -> list[Any]:
    """The dicts and lists that say what a module does. The root's hooks run outside our forward."""
    tables: list[Any] = [module._parameters, module._modules]
    if not is_root:
        tables += [module._forward_hooks, module._forward_pre_hooks]
    if not isinstance(module, IP_PROCESSORS):  # whose scale is an input
        tables.append(vars(module))
    return tables + ([module.scaling, module.merged_adapters] if isinstance(module, LoraLayer) else [])
