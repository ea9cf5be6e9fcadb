"""Subclasses of diffusers' pipelines, which know when a call begins and run the ordinary ones on our loop.

Python looks `__call__` up on the class, so unlike a `forward` it cannot be replaced on one instance.
"""

import inspect
from contextlib import nullcontext
from functools import cache, wraps
from typing import Any

import diffusers

from sdfast.adapter.accelerator import logger
from sdfast.adapter.call import OrdinaryCall
from sdfast.adapter.tracker import tracker_of
from sdfast.models.pipeline import networks
from sdfast.readers.modules import has_hooks
from sdfast.readers.support import Unsupported


@cache
def _subclass(stock: Any) -> type:
    signature = inspect.signature(stock.__call__)

    @wraps(stock.__call__)
    def call(pipe: Any, /, *args: Any, **kwargs: Any) -> Any:
        if (tracker := tracker_of(pipe.unet)) is None:
            return stock.__call__(pipe, *args, **kwargs)
        accelerator, given = tracker.accelerator, signature.bind(pipe, *args, **kwargs)
        try:
            with accelerator.one_call():
                accelerator.slower_loop = None
                return OrdinaryCall(pipe, given, accelerator).run()
        except Unsupported as reason:
            accelerator.slower_loop = str(reason)
            logger.info("this call runs on diffusers' loop: %s", reason)
        may_edit = any(map(callable, (*args, *kwargs.values()))) or any(map(has_hooks, networks(pipe)))
        with nullcontext() if may_edit else accelerator.one_call():
            return stock.__call__(pipe, *args, **kwargs)

    # The name is stock's, since diffusers saves it and looks pipelines up by it.
    return type(stock.__name__, (stock,), {"__call__": call, "__doc__": stock.__doc__})


def __getattr__(name: str) -> type:
    """Pickle looks for the subclasses here."""
    if not name.endswith("Pipeline"):
        raise AttributeError(name)
    return _subclass(getattr(diffusers, name))


def take_over_calls(pipe: Any) -> None:
    """A user's subclass is left alone, since its call may do anything."""
    if type(pipe) is getattr(diffusers, type(pipe).__name__, None):
        pipe.__class__ = _subclass(type(pipe))  # type: ignore[arg-type]


def give_back_calls(pipe: Any) -> None:
    if type(pipe).__module__ == __name__:
        pipe.__class__ = type(pipe).__base__
