"""Choosing the device and the dtype."""

import sys
from functools import cache

import torch

from sdfast.errors import SdfastError
from sdfast.models.devices.nvidia import has_broken_fp16, why_unusable

_DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16, "fp32": torch.float32}
_DTYPES |= {str(dtype).removeprefix("torch."): dtype for dtype in _DTYPES.values()}


# The CPU in place of an NVIDIA card that cannot be used. Its identity tells it from a CPU that was asked for.
_STAND_IN = torch.device("cpu")
_ON_THE_CPU = "sdfast runs on the CPU, which is far slower than a GPU."


def choose_device(name: str | torch.device | None) -> torch.device:
    """The device asked for, if this machine has it; by default the fastest that works."""
    if not name and (obstacle := why_unusable()):
        _announce(obstacle)
        return _STAND_IN
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0  # ROCm's are called cuda too
    counts = {"cuda": gpus, "mps": int(torch.backends.mps.is_available()), "cpu": 1}
    present = [kind for kind, count in counts.items() if count]
    kind, _, index = str(name or present[0]).lower().partition(":")
    numbered = (index or "0").isdecimal()
    if kind == "cuda" and numbered and (obstacle := why_unusable(int(index or 0))):
        raise SdfastError(obstacle)
    if not numbered or int(index or 0) >= counts.get(kind, 0):
        raise SdfastError(f"there is no device {str(name)!r}; PyTorch sees {', '.join(present)}")
    return torch.device(kind, int(index)) if index else torch.device(kind)


def choose_dtype(name: str | torch.dtype | None, device: torch.device) -> torch.dtype:
    """The precision asked for; by default fp16, or fp32 on a CPU and on cards whose fp16 is broken."""
    if name is None:
        return torch.float32 if device.type == "cpu" or has_broken_fp16(device) else torch.float16
    if dtype := _DTYPES.get(str(name).lower().removeprefix("torch.")):
        return dtype
    raise SdfastError(f"dtype should be fp16, bf16 or fp32, not {str(name)!r}")


def device_notices(device: torch.device) -> list[str]:
    """What the user should know about a device from `choose_device`."""
    if device is _STAND_IN and (obstacle := why_unusable()):
        return [f"{_ON_THE_CPU} {obstacle}"]
    untested = "Apple's MPS" if device.type == "mps" else None
    if device.type == "cuda" and torch.version.hip:
        untested = "AMD's ROCm"
    return [f"{untested} runs on PyTorch's own operations, and is untested."] if untested else []


@cache  # once a process, however many models it loads
def _announce(obstacle: str) -> None:
    """A notice comes with the first picture, which is gigabytes of download and minutes of work away."""
    print("note:", _ON_THE_CPU, obstacle, file=sys.stderr, flush=True)


def indexed(device: torch.device) -> torch.device:
    """As a tensor on it names it: `cuda` is not equal to `cuda:0`."""
    return torch.empty(0, device=device).device
