"""Keeps one module of a pipeline packed, through whatever its owner does to it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from sdfast.adapter.watch import Watch
from sdfast.blocks.network import Network
from sdfast.blocks.originals import Originals
from sdfast.blocks.packing import Packer, Unsupported, require

if TYPE_CHECKING:
    from sdfast.adapter.accelerator import Accelerator

Pack = Callable[[Any, Packer], Network]


class Tracker:
    """Set as the module's `_apply`, through which `.to()` and its kin all pass."""

    def __init__(
        self, module: Any, owner: Any, kind: Pack, accelerator: "Accelerator", always_exact: bool
    ) -> None:
        """`owner` is the part of the pipeline that holds the module, such as the VAE of a decoder."""
        self.module, self.owner, self.kind, self.accelerator = module, owner, kind, accelerator
        self.stands_aside = False  # for stock code
        self._always_exact = always_exact
        self._originals, self._parks = Originals(module), True
        self._watch: Watch | None = None
        self._packed: Network | str = ""  # or why the module cannot be packed
        self._recipe: tuple[object, ...] = ()  # all that it was packed by

    def __getstate__(self) -> dict[str, Any]:
        """A copied pipeline packs itself anew."""
        return vars(self) | {"_watch": None, "_packed": ""}

    def __call__(self, convert: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any) -> Any:
        weight = next(self.module.parameters())
        probe = weight.new_empty(2, 2, 2, 2)
        if convert(probe) is not probe:
            self.release()
        return type(self.module)._apply(self.module, convert, *args, **kwargs)

    def network(self, lora_scale: float = 1.0, trusting: bool = False) -> Any:
        """The module, packed: as it is now or, if `trusting`, as it was last seen. May raise Unsupported."""
        require(not hasattr(self.owner, "_hf_hook"), "its weights are offloaded")
        if (
            self._watch is None
            or self._recipe != self._recipe_for(lora_scale)
            or (not trusting and self._watch.look())
        ):
            self._pack(lora_scale)
        if isinstance(self._packed, str):
            raise Unsupported(self._packed)
        require(lora_scale == 1 or not self._packed.fallbacks, "a LoRA scale for layers that stay stock")
        return self._packed

    @property
    def last_packed(self) -> Network | None:
        return self._packed if isinstance(self._packed, Network) else None

    def look_for_edits(self) -> bool | Tensor:
        """Whether what was packed is out of date. Reading the answer may wait for the device."""
        return self._watch is not None and self._watch.look()

    def drop(self) -> None:
        self.accelerator.forget(self._packed)
        self._watch, self._packed = None, ""

    def park(self) -> None:
        """For a module that keeps its stock layers: all its matrices leave the device."""
        self.drop()
        self._originals.park_all(self.accelerator.backend_for(next(self.module.parameters())))

    def release(self) -> None:
        """Frees what was packed, and leaves the weights as stock has them."""
        self.drop()
        self._originals.restore()

    def keep_originals(self) -> None:
        """For a module that stock code and ours take turns on: it holds both kinds of weights from now on."""
        if self._parks and isinstance(self._packed, Network):
            self._parks = False
            self.release()

    @contextmanager
    def stock(self) -> Iterator[None]:
        """The module is stock for a while, on the same weights. What was packed stays valid."""
        already = self.stands_aside
        with nullcontext() if already else self._originals.restored():
            self.stands_aside = True
            try:
                yield
            finally:
                self.stands_aside = already

    @property
    def _fast(self) -> bool:
        return self.accelerator.precision == "fast" and not self._always_exact

    def _recipe_for(self, lora_scale: float) -> tuple[object, ...]:
        return lora_scale, self._fast, *self.accelerator.recipe

    def _pack(self, lora_scale: float) -> None:
        self.drop()  # first, so that the old and the new weights are never on the card together
        weight = next(self.module.parameters())
        originals = self._originals if self._parks else None
        packer = Packer(self.accelerator.backend_for(weight), lora_scale, originals, self._fast)
        with torch.inference_mode(weight.is_inference()), torch.no_grad():
            try:
                self._originals.to_channels_last()
                self._packed = self.kind(self.module, packer)
            except Unsupported as reason:
                self._packed = str(reason)
                self._originals.restore()
            self._watch = Watch(self.module, self.accelerator.graphs_for(weight.device, Watch))
        self._recipe = self._recipe_for(lora_scale)
        for fallback in packer.fallbacks:
            self.accelerator.report(f"layers of {type(self.module).__name__} run on stock code: {fallback}")


def tracker_of(module: Any) -> Tracker | None:
    tracker = vars(module).get("_apply")
    return tracker if isinstance(tracker, Tracker) else None
