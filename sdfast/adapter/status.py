"""What of an accelerated pipeline runs on the kernels, what does not, and why."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

from sdfast.adapter.swap import parts_of
from sdfast.adapter.tracker import Tracker, tracker_of
from sdfast.backends.precision import granted
from sdfast.readers.support import Unsupported


@dataclass(frozen=True)
class Status:
    backend: str | None  # None if the pipeline is not accelerated
    precision: str
    packed: list[str]  # the networks that run on the backend, in whole or in part
    stock: dict[str, str]  # the reason for each `network` or `network:block` that runs on stock code
    notices: list[str]

    def __str__(self) -> str:
        if self.backend is None:
            return "Not accelerated."
        lines = [f"On the {self.backend} backend, {self.precision}: {', '.join(self.packed) or 'nothing'}."]
        places = Counter((*name.partition(":")[:2], reason) for name, reason in self.stock.items())
        for (network, is_block, reason), count in places.items():
            part = f"{count} of the blocks of {network}" if is_block else network
            lines.append(f"On stock code: {part} ({reason}).")
        return "\n".join(lines + self.notices)


def status(pipe: Any) -> Status:
    """Of the pipeline as it is now, and of its last call. It packs nothing."""
    trackers = {
        name: tracker_of(module) for name, (module, _) in parts_of(pipe).items() if "text" not in name
    }
    if (main := next(iter(trackers.values()), None)) is None:
        return Status(None, "exact", [], dict.fromkeys(trackers, "it is not accelerated"), [])
    packed, stock = [], {}
    for name, tracker in trackers.items():
        if reason := _why_stock(tracker):
            stock[name] = reason
        elif tracker:
            packed.append(name)
            stock |= {f"{name}:{block}": reason for block, reason in tracker.stock_blocks.items()}
    accelerator, weight = main.accelerator, next(main.module.parameters())
    precision, notices = granted(accelerator.precision, main.backend)
    notices += accelerator.backends.notices(weight.device, weight.dtype)
    if accelerator.slower_loop:
        notices.append(f"The last call took diffusers' loop, which is slower: {accelerator.slower_loop}.")
    return Status(main.backend.name, precision, packed, stock, notices)


def _why_stock(tracker: Tracker | None) -> str | None:
    if tracker is None:
        return "it is unknown, hooked, or newer than `accelerate`"
    try:
        reading = tracker.current().reading
    except Unsupported as reason:
        return str(reason)
    if isinstance(reading, str):
        return reading
    return tracker.stock_reason and f"in its last call, {tracker.stock_reason}"
