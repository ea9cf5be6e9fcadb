"""Puts the fused forwards into a pipeline, and takes them out."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from diffusers.models.autoencoders.vae import Decoder, DecoderTiny
from diffusers.models.controlnets.controlnet import ControlNetModel
from diffusers.models.unets.unet_2d_condition import UNet2DConditionModel
from transformers.models.vit.modeling_vit import ViTModel

from sdfast.blocks.forwards import (
    Accelerator,
    ControlNetForward,
    DecoderForward,
    FusedForward,
    TinyDecoderForward,
    UNetForward,
)
from sdfast.blocks.layout import reorder
from sdfast.blocks.vit import ViTForward, find_vit
from sdfast.errors import SdfastError

Pipeline = TypeVar("Pipeline")

FORWARDS: dict[type, type[FusedForward]] = {
    UNet2DConditionModel: UNetForward,
    ControlNetModel: ControlNetForward,
    Decoder: DecoderForward,
    DecoderTiny: TinyDecoderForward,
    ViTModel: ViTForward,
}


def accelerate(pipe: Pipeline, *, backend: str | None = None, force: bool = False) -> Pipeline:
    """Makes a diffusers pipeline or a transformers ViT fast, in place. `pipe(...)` works as before.

    `backend` defaults to the best one for the pipeline's device. `force` uses our kernels even for the
    shapes where the vendor's are faster. Whatever stays on stock code is logged to the `sdfast` logger.
    """
    install(pipe, Accelerator(backend, force))
    return pipe


def restore(pipe: Pipeline) -> Pipeline:
    """Undoes `accelerate`: the pipeline is stock again and gives the stock results."""
    for model, slot, forward in _installed(pipe):
        reorder(forward.reordered, torch.contiguous_format)
        forward.accelerator.graphs.clear()
        setattr(model, slot, forward.stock_forward)
        if slot == "forward":
            del model.forward
    return pipe


def install(pipe: Any, accelerator: Accelerator) -> None:
    main = find_vit(pipe) or getattr(pipe, "unet", None)
    if not isinstance(main, UNet2DConditionModel | ViTModel):
        raise SdfastError(
            f"cannot accelerate {type(pipe).__name__}: it has no uncompiled UNet2DConditionModel or ViTModel"
        )
    accelerator.backend_for(next(main.parameters()))  # a wrong backend fails with the pipeline untouched
    restore(pipe)
    for model in _networks(pipe):
        if type(model) in FORWARDS and "forward" not in vars(model):
            model.forward = FORWARDS[type(model)](model, accelerator)
        else:
            accelerator.report(
                f"{type(model).__name__} runs on stock code: it is unknown, hooked or offloaded"
            )


def is_installed(pipe: Any, accelerator: Accelerator) -> bool:
    """False also when a network has been replaced since."""
    forwards = [vars(model).get("forward") for model in _networks(pipe) if type(model) in FORWARDS]
    return all(f is not None and getattr(f, "accelerator", accelerator) is accelerator for f in forwards)


def fused_forward(model: Any) -> FusedForward | None:
    forward = vars(model).get("forward")
    return forward if isinstance(forward, FusedForward) else None


@contextmanager
def stock(pipe: Any) -> Iterator[None]:
    """The pipeline is stock for a while, on the same weights; packed layers and graphs stay valid."""
    installed = list(_installed(pipe))
    for model, slot, forward in installed:
        reorder(forward.reordered, torch.contiguous_format)
        setattr(model, slot, forward.stock_forward)
    try:
        yield
    finally:
        for model, slot, forward in installed:
            reorder(forward.reordered, torch.channels_last)
            setattr(model, slot, forward)


def _networks(pipe: Any) -> list[Any]:
    if vit := find_vit(pipe):
        return [vit]
    controlnet = getattr(pipe, "controlnet", None)
    vae = getattr(pipe, "vae", None)
    decoder = vae if hasattr(vae, "_hf_hook") else getattr(vae, "decoder", None)  # offloading moves it whole
    candidates = [getattr(pipe, "unet", None), *getattr(controlnet, "nets", [controlnet]), decoder]
    return list(dict.fromkeys(model for model in candidates if model is not None))


def _installed(pipe: Any) -> Iterator[tuple[Any, str, FusedForward]]:
    for model in _networks(pipe):
        for slot in ("forward", "_old_forward"):  # offloading hooks move the forward that they wrap
            if isinstance(forward := vars(model).get(slot), FusedForward):
                yield model, slot, forward
