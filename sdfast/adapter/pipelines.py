"""Subclasses of diffusers' text-to-image pipelines, whose ordinary calls run on our loop.

Python looks `__call__` up on the class, so unlike a `forward` it cannot be replaced on one instance.
"""

import inspect
import logging
from functools import wraps
from typing import Any

import diffusers

from sdfast.adapter.call import OrdinaryCall
from sdfast.adapter.tracker import tracker_of
from sdfast.blocks.packing import Unsupported
from sdfast.errors import KernelError

logger = logging.getLogger("sdfast")

_SUBCLASSES: dict[type, type] = {}


def _subclass(stock: Any) -> type:
    signature = inspect.signature(stock.__call__)

    @wraps(stock.__call__)
    def call(pipe: Any, /, *args: Any, **kwargs: Any) -> Any:
        given, tracker = signature.bind(pipe, *args, **kwargs), tracker_of(pipe.unet)
        if tracker and not tracker.stands_aside:
            try:
                return OrdinaryCall(pipe, given, tracker.accelerator).run()
            except Unsupported as reason:
                logger.info("this call runs on diffusers' loop: %s", reason)
            except KernelError as error:
                tracker.accelerator.do_without_kernels(error)
        return stock.__call__(*given.args, **given.kwargs)

    # The name is stock's, since diffusers saves it and looks pipelines up by it.
    _SUBCLASSES[stock] = type(stock.__name__, (stock,), {"__call__": call, "__doc__": stock.__doc__})
    return _SUBCLASSES[stock]


# Pickle finds them here.
StableDiffusionPipeline = _subclass(diffusers.StableDiffusionPipeline)
StableDiffusionControlNetPipeline = _subclass(diffusers.StableDiffusionControlNetPipeline)
StableDiffusionXLPipeline = _subclass(diffusers.StableDiffusionXLPipeline)
StableDiffusionXLControlNetPipeline = _subclass(diffusers.StableDiffusionXLControlNetPipeline)


def take_over_calls(pipe: Any) -> None:
    """Any other class is left alone, a user's subclass included, since its call may do anything."""
    if subclass := _SUBCLASSES.get(type(pipe)):
        pipe.__class__ = subclass


def give_back_calls(pipe: Any) -> None:
    if type(pipe) in _SUBCLASSES.values():
        pipe.__class__ = type(pipe).__base__
