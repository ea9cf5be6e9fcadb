"""Keeps one module of a pipeline packed, through whatever its owner does to it. It writes to no weight."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from sdfast import memory
from sdfast.adapter.accelerator import Accelerator
from sdfast.adapter.watch import Watch
from sdfast.backends.protocol import Backend
from sdfast.networks.image_prompt import ImagePromptProjection
from sdfast.readers.pipeline import KINDS, Reading, read
from sdfast.readers.support import Unsupported, require
from sdfast.sampling.encoders import TextEncoder


@dataclass
class Snapshot:
    """What was made of a module since it last changed."""

    watch: Watch
    reading: Reading | str  # or why it cannot be packed
    network: Any = None
    image_prompt: ImagePromptProjection | None = None
    recipe: tuple[Backend, float] | None = None  # with the LoRAs' scale
    left_out: frozenset[str] = frozenset()  # the blocks whose copies did not fit
    copied: int = 0  # the bytes of the others'
    budgets: memory.Plans[int] = field(default_factory=memory.Plans)


class Tracker:
    """Set as the module's `_apply`, through which `.to()` and its kin all pass."""

    def __init__(self, module: Any, owner: Any, accelerator: Accelerator, overflows: bool = False) -> None:
        """`owner` is the part of the pipeline that holds the module, such as the VAE of a decoder."""
        self.module, self.owner, self.accelerator, self.overflows = module, owner, accelerator, overflows
        self.stock_reason: str | None = None  # why its last call ran on stock code
        self.snapshot: Snapshot | None = None

    def __getstate__(self) -> dict[str, Any]:
        """A copied pipeline packs itself anew."""
        return vars(self) | {"snapshot": None}

    def __call__(self, convert: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any) -> Any:
        probe = self._weight.new_empty(2, 2, 2, 2)
        if convert(probe) is not probe:  # the old weights' memory should be free at once
            self.drop()
        return type(self.module)._apply(self.module, convert, *args, **kwargs)

    @property
    def _weight(self) -> Tensor:
        return next(self.module.parameters())

    @property
    def backend(self) -> Backend:
        weight = self._weight
        return self.accelerator.backends.get(weight.device, weight.dtype)

    def current(self) -> Snapshot:
        """Of the module as it is now. May raise Unsupported."""
        require(not hasattr(self.owner, "_hf_hook"), "its weights are offloaded")
        look_for_edits([self])
        if self.snapshot is None:
            packs = type(self.module) in KINDS
            try:
                reading: Reading | str = read(self.module, overflows=self.overflows) if packs else ""
            except Unsupported as reason:
                reading = str(reason)
            self.snapshot = Snapshot(
                Watch(self.module, self.backend if isinstance(reading, Reading) else None), reading
            )
            self.accelerator.trackers.add(self)
        return self.snapshot

    def text_encoder(self) -> TextEncoder:
        snapshot = self.current()
        snapshot.network = snapshot.network or TextEncoder(self.module, self._weight.device)
        return snapshot.network

    def network(self, lora_scale: float = 1.0, working: int = 0) -> Any:
        """Packed as far as leaves so many bytes of `working` memory free. May raise Unsupported."""
        now = self.current()
        if isinstance(now.reading, str):
            raise Unsupported(now.reading)
        left_out = self._left_out(now, now.reading, working)
        if (now.recipe, now.left_out) != ((self.backend, lora_scale), left_out):
            self._pack(now, now.reading, lora_scale, left_out)
        require(lora_scale == 1 or not now.network.hosts_blocks, "a LoRA scale for layers that stay stock")
        return now.network

    def _left_out(self, now: Snapshot, reading: Reading, working: int) -> frozenset[str]:
        """The blocks whose copies do not fit. A little more room is not worth packing again."""
        device = self._weight.device
        pool = self.accelerator.graphs(device).pool
        free = now.budgets.get(None, device, lambda: memory.measure(device, pool).free + now.copied)
        room = max(free - memory.MARGIN - working, 0)
        if now.network and (
            memory.worth_keeping(now.copied, room) or (not now.left_out and now.copied <= room)
        ):
            return now.left_out
        return memory.left_out(reading.copied_bytes, room)

    def _pack(self, now: Snapshot, reading: Reading, lora_scale: float, left_out: frozenset[str]) -> None:
        accelerator, weight = self.accelerator, self._weight
        accelerator.forget(now.network)  # first, so that the old and the new are never there together
        now.network = now.image_prompt = now.recipe = None
        weights = reading.weights(weight.device, lora_scale)
        with torch.inference_mode(weight.is_inference()), torch.no_grad():
            now.network = reading.pack(weights, self.backend, accelerator.precision, left_out)
            if "encoder_hid_proj" in reading.layers and not now.network.hosts_blocks:
                now.image_prompt = ImagePromptProjection(now.network, weights)
        now.recipe, now.left_out = (self.backend, lora_scale), left_out
        now.copied = sum(size for name, size in reading.copied_bytes.items() if name not in left_out)
        accelerator.log(*accelerator.backends.notices(weight.device, weight.dtype))
        for reason in self.stock_blocks.values():
            accelerator.log(f"layers of {type(self.module).__name__} run on stock code: {reason}")

    @property
    def stock_blocks(self) -> dict[str, str]:
        """The blocks that run as they are, and why."""
        if not (self.snapshot and isinstance(self.snapshot.reading, Reading)):
            return {}
        return self.snapshot.reading.stock_blocks | dict.fromkeys(
            sorted(self.snapshot.left_out), "their packed copies do not fit in memory"
        )

    def drop(self) -> None:
        if self.snapshot:
            self.accelerator.forget(self.snapshot.network)
        self.snapshot = None

    def detach(self) -> None:
        """Leaves the module as stock has it."""
        self.drop()
        attributes = vars(self.module)
        del attributes["_apply"]
        if hasattr(type(attributes.get("forward")), "stock_forward"):
            del attributes["forward"]
        if hasattr(type(attributes.get("_old_forward")), "stock_forward"):  # under an offloading hook
            attributes["_old_forward"] = attributes["_old_forward"].stock_forward


def tracker_of(module: Any) -> Tracker | None:
    tracker = vars(module).get("_apply")
    return tracker if isinstance(tracker, Tracker) else None


def look_for_edits(trackers: Iterable[Tracker]) -> bool:
    """Drops what is out of date, and says if anything was. The device sums while the host compares."""
    due = {
        each: each.snapshot.watch
        for each in trackers
        if each.snapshot and each not in (each.accelerator.checked or ())
    }
    values = [watch.values_differ() for watch in due.values()]
    structures = [watch.structure_differs() for watch in due.values()]
    edited = [tracker for tracker, *answers in zip(due, structures, values, strict=True) if any(answers)]
    for tracker in due:
        if tracker.accelerator.checked is not None and not tracker.stock_blocks:  # whose Python may edit it
            tracker.accelerator.checked.add(tracker)
    for tracker in edited:
        tracker.drop()
    return bool(edited)
