"""Our networks as models that ComfyUI's memory manager loads, counts and unloads like its own."""

import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import torch
from comfy import model_management
from comfy.model_patcher import ModelPatcher

from sdfast.backends.precision import granted
from sdfast.backends.protocol import Backend
from sdfast.comfyui.card import card_of
from sdfast.comfyui.inspection import check_layers, check_patcher
from sdfast.comfyui.notices import log, tell
from sdfast.comfyui.reading import Reading, read
from sdfast.comfyui.weights import PatchedWeights
from sdfast.errors import KernelError
from sdfast.networks.packing import HostBlock, Packer
from sdfast.precision import Precision
from sdfast.readers.support import Unsupported, require

_NO_ROOM = "it does not fit the free memory whole"
_PACKED_SHARE = 1.06  # of its weights' bytes: upsamplers and last projections are kept in two forms


class Recipe(NamedTuple):
    """All that decides what packing a model gives."""

    patches: Any  # ComfyUI's id of its LoRAs
    ops: Backend
    dtype: torch.dtype
    precision: Precision
    hosted: Mapping[str, HostBlock]


class SdfastNetwork(torch.nn.Module):
    """ComfyUI keeps track of a model by its module, and logs this name."""


class Packed(ModelPatcher):
    """One serves a model and its clones, and does not keep them alive. It loads whole or not at all."""

    def __init__(self, reading: Reading, source: Any) -> None:
        self.reading, self.card = reading, card_of(source.load_device)
        self.networks: list[Any] = []
        self.why_empty = _NO_ROOM
        self._source = weakref.ref(source)
        self._recipe: Recipe | None = None
        self._bytes = 0
        super().__init__(SdfastNetwork(), source.load_device, source.offload_device)

    def prepare(
        self,
        source: Any,
        dtype: torch.dtype,
        precision: Precision = "exact",
        *,
        working: float = 0,
        hosted: Mapping[str, HostBlock] | None = None,
    ) -> None:
        """Says what the next load packs. `working` is the least memory that the job needs beside it."""
        ops = self.card.backend(dtype)
        precision, notices = granted(precision, ops)
        for notice in notices:
            tell(notice)
        recipe = Recipe(source.patches_uuid, ops, dtype, precision, hosted or {})
        if recipe != self._recipe:
            self.drop()
            self._recipe, self._bytes = recipe, int(self.reading.parameters * dtype.itemsize * _PACKED_SHARE)
        self._source, self.why_empty = weakref.ref(source), _NO_ROOM
        # Asking in vain would push ComfyUI's own copy off the GPU before every run.
        require(self._bytes <= _room(self.load_device, working), _NO_ROOM)

    def loaded(self) -> list[Any]:
        """The networks. The memory manager may have refused them, or taken them back since."""
        require(self.networks, self.why_empty)
        return self.networks

    def drop(self) -> None:
        if self.networks:
            self.networks = []
            self.card.release()

    @contextmanager
    def guarded(self) -> Iterator[None]:
        """Turns a failure of ours into a reason to leave the work to ComfyUI, and makes room for that."""
        try:
            yield
        except (KernelError, torch.OutOfMemoryError) as error:
            if isinstance(error, KernelError):
                self.why_empty = self.card.failure = str(error)
            else:
                self.why_empty = "it ran out of memory on the kernels"
            self.card.graphs.clear()
            self.drop()
            raise Unsupported(self.why_empty) from None

    # What the memory manager calls.

    def model_size(self) -> int:
        return self._bytes

    def loaded_size(self) -> int:
        return self._bytes if self.networks else 0

    def current_loaded_device(self) -> torch.device:
        return self.load_device

    def partially_load(self, device_to: torch.device, extra_memory: float = 0, **_: Any) -> int:
        if self.networks or extra_memory < self._bytes or (source := self._source()) is None:
            return 0
        with suppress(Unsupported), self.guarded(), torch.inference_mode(False), torch.no_grad():
            self._pack(source)
        return self.loaded_size()

    def partially_unload(self, *_: Any, **__: Any) -> int:
        return 0  # the manager then detaches it

    def detach(self, unpatch_all: bool = True) -> torch.nn.Module:
        """Without `unpatch_all`, the manager is only about to load it again."""
        if unpatch_all:
            self.drop()
        return self.model

    def _pack(self, source: Any) -> None:
        assert self._recipe is not None
        _, ops, dtype, precision, hosted = self._recipe
        before = self._allocated()
        self.networks = [
            kind(config, Packer(PatchedWeights(source, names, dtype), ops, precision, hosted=hosted))
            for kind, config, names in self.reading.parts
        ]
        if (taken := self._allocated() - before) > 0:
            self._bytes = taken
        kinds = " and ".join(type(each).__name__ for each in self.networks)
        log.info("sdfast: packed the %s for %s, %s, %d MB", kinds, ops.name, precision, self._bytes >> 20)

    def _allocated(self) -> int:
        return torch.cuda.memory_allocated(self.load_device) if self.load_device.type == "cuda" else 0


_known: weakref.WeakKeyDictionary[torch.nn.Module, Packed] = weakref.WeakKeyDictionary()


def packed_for(source: Any, path: str = "") -> Packed:
    """For a patcher's model, or its part at `path`. Raises Unsupported if only ComfyUI can run it."""
    module = getattr(source.model, path, source.model)
    check_patcher(source)
    if module not in _known or _known[module].load_device != source.load_device:
        _known[module] = Packed(read(module, path and f"{path}."), source)
    check_layers(module)
    return _known[module]


def load_instead(source: Any, packed: Packed | None, working: float = 0) -> None:
    """Loads ComfyUI's own copy in the middle of a run. `packed` stays only if there is room for both."""
    in_use = model_management.loaded_models(only_currently_used=True)
    # Clones share their layers, so another one would put its LoRAs in the place of these.
    others = [model for model in in_use if model not in (None, packed) and not source.is_clone(model)]
    model_management.load_models_gpu([source, *others], memory_required=working)


def _room(device: torch.device, working: float) -> float:
    """For weights, if all other models leave."""
    loaded = [each for each in model_management.loaded_models() if each and each.load_device == device]
    free = model_management.get_free_memory(device) + sum(each.loaded_size() for each in loaded)
    reserved = working + model_management.extra_reserved_memory()
    return free - max(reserved, model_management.minimum_inference_memory())
