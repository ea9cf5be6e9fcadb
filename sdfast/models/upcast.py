"""SDXL's own VAE overflows half precision. Its config says `force_upcast`, and stock runs it in float32."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from sdfast.models.family import family_of


class _Waived:
    """A `force_upcast` that reads as false. Pipelines read a config's attribute, and save its item."""

    def __bool__(self) -> bool:
        return False


def overflows_in_half(pipe: Any) -> bool:
    """SD 1.5's VAEs say `force_upcast` too, but only by default, and its pipelines ignore that."""
    flag = getattr(pipe.vae.config, "force_upcast", False)
    return family_of(pipe).heeds_vae_config and (bool(flag) or isinstance(flag, _Waived))


def needs_upcast(pipe: Any) -> bool:
    return overflows_in_half(pipe) and next(pipe.vae.parameters()).dtype == torch.float16


def waive_upcast(pipe: Any, waived: bool) -> None:
    """Stops the pipeline from converting its VAE there and back for each picture, or lets it again."""
    if overflows_in_half(pipe):
        vars(pipe.vae.config)["force_upcast"] = _Waived() if waived else True


@contextmanager
def in_float32(module: torch.nn.Module) -> Iterator[Any]:
    """As `.float()` and back, but each weight gets its address again, so that graphs stay valid."""
    narrow = [(weight, weight.data) for weight in module.parameters()]
    try:
        for weight, values in narrow:
            weight.data = values.float()
        yield module
    finally:
        for weight, values in narrow:
            weight.data = values
