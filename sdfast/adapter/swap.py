"""Puts the fused forwards into a pipeline, and takes them out."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, TypeVar

from diffusers.models.autoencoders import vae as stock_vae
from diffusers.models.controlnets.controlnet import ControlNetModel
from diffusers.models.controlnets.controlnet_union import ControlNetUnionModel
from diffusers.models.unets.unet_2d_condition import UNet2DConditionModel
from transformers import CLIPTextModel, CLIPTextModelWithProjection
from transformers.models.vit.modeling_vit import ViTModel

from sdfast.adapter.accelerator import Accelerator
from sdfast.adapter.forwards import (
    CoderForward,
    ControlNetForward,
    FusedForward,
    RescaledCoderForward,
    UNetForward,
    UnionForward,
    ViTForward,
)
from sdfast.adapter.pipelines import give_back_calls, take_over_calls
from sdfast.adapter.tracker import Pack, Tracker, tracker_of
from sdfast.backends.precision import granted
from sdfast.blocks import vae
from sdfast.blocks.controlnet import ControlNet, UnionControlNet
from sdfast.blocks.network import Network
from sdfast.blocks.rescaling import pack_rescaled
from sdfast.blocks.text import TextEncoder
from sdfast.blocks.unet import UNet
from sdfast.blocks.vit import VisionTransformer, find_vit
from sdfast.errors import SdfastError
from sdfast.inputs.request import Precision, checked_precision
from sdfast.models.pipeline import controlnets
from sdfast.models.upcast import overflows_in_half, waive_upcast

Pipeline = TypeVar("Pipeline")

# What each kind of module is packed into, and what then stands in for its forward.
KINDS: dict[type, tuple[type[Network], type[FusedForward] | None]] = {
    UNet2DConditionModel: (UNet, UNetForward),
    ControlNetModel: (ControlNet, ControlNetForward),
    ControlNetUnionModel: (UnionControlNet, UnionForward),
    stock_vae.Encoder: (vae.Encoder, CoderForward),
    stock_vae.Decoder: (vae.Decoder, CoderForward),
    stock_vae.EncoderTiny: (vae.TinyEncoder, CoderForward),
    stock_vae.DecoderTiny: (vae.TinyDecoder, CoderForward),
    ViTModel: (VisionTransformer, ViTForward),
    CLIPTextModel: (TextEncoder, None),  # only our own loop replays these
    CLIPTextModelWithProjection: (TextEncoder, None),
}
# A VAE's rounding would show in the pixels, and a text encoder takes too little time to gain.
_ROUNDABLE = (UNet, ControlNet, UnionControlNet, VisionTransformer)
_TEXT_ENCODERS = ("text_encoder", "text_encoder_2")


def accelerate(
    pipe: Pipeline, *, backend: str | None = None, force: bool = False, precision: Precision = "exact"
) -> Pipeline:
    """Makes a diffusers pipeline or a transformers ViT fast, in place. `pipe(...)` works as before.

    `backend` defaults to the best one for the pipeline's device. `force` uses our kernels even for the
    shapes where the vendor's are faster. Whatever stays on stock code is logged to the `sdfast` logger.
    With `precision="fast"` the result is no longer stock's: see docs/precision.md.
    """
    install(pipe, Accelerator(backend, force, checked_precision(precision)))
    return pipe


def restore(pipe: Pipeline) -> Pipeline:
    """Undoes `accelerate`: the pipeline is stock again and gives the stock results."""
    for module, _ in _modules(pipe):
        _detach(module)
    _update_upcast(pipe)
    give_back_calls(pipe)
    return pipe


def install(pipe: Any, accelerator: Accelerator) -> None:
    """Gives the accelerator each of the pipeline's networks that it does not have yet."""
    main = find_vit(pipe) or getattr(pipe, "unet", None)
    if not isinstance(main, UNet2DConditionModel | ViTModel):
        raise SdfastError(
            f"cannot accelerate {type(pipe).__name__}: it has no uncompiled UNet2DConditionModel or ViTModel"
        )
    ops = accelerator.backend_for(next(main.parameters()))  # a wrong one fails with the pipeline untouched
    for notice in granted(accelerator.precision, ops)[1]:
        accelerator.report(notice)
    for module, owner in _modules(pipe):
        if (tracker := tracker_of(module)) and tracker.accelerator is accelerator:
            continue
        _detach(module)
        if type(module) in KINDS and "forward" not in vars(module) and not hasattr(owner, "_hf_hook"):
            kind, forward = _treatment(module, pipe)
            module._apply = Tracker(module, owner, kind, accelerator, always_exact=kind not in _ROUNDABLE)
            if forward:
                module.forward = forward(module._apply)
        elif not any(module is getattr(pipe, name, None) for name in _TEXT_ENCODERS):
            accelerator.report(
                f"{type(owner).__name__} runs on stock code: it is unknown, hooked or offloaded"
            )
    _update_upcast(pipe)
    take_over_calls(pipe)


@contextmanager
def stock(pipe: Any) -> Iterator[None]:
    """The pipeline is stock for a while, on the same weights; packed layers and graphs stay valid."""
    with ExitStack() as undo:
        for module, _ in _modules(pipe):
            if tracker := tracker_of(module):
                undo.enter_context(tracker.stock())
        yield


def _treatment(module: Any, pipe: Any) -> tuple[Pack, type[FusedForward] | None]:
    kind, forward = KINDS[type(module)]
    if kind in (vae.Encoder, vae.Decoder) and overflows_in_half(pipe):
        return partial(pack_rescaled, kind), RescaledCoderForward
    return kind, forward


def _update_upcast(pipe: Any) -> None:
    """Converting a VAE would drop its graphs, and a rescaled one has no need of it."""
    if coder := getattr(pipe, "vae", None):
        forwards = [vars(part).get("forward") for part in coder.children()]
        waive_upcast(pipe, sum(isinstance(forward, RescaledCoderForward) for forward in forwards) == 2)


def _modules(pipe: Any) -> list[tuple[Any, Any]]:
    """Each network, with the part of the pipeline that it is, or is in."""
    if vit := find_vit(pipe):
        return [(vit, vit)]
    whole = [
        getattr(pipe, "unet", None),
        *controlnets(pipe),
        *(getattr(pipe, name, None) for name in _TEXT_ENCODERS),
    ]
    coder = getattr(pipe, "vae", None)
    pairs = [(part, part) for part in whole] + [
        (getattr(coder, name, None), coder) for name in ("encoder", "decoder")
    ]
    return [(module, owner) for module, owner in pairs if module is not None]


def _detach(module: Any) -> None:
    if (tracker := tracker_of(module)) is None:
        return
    tracker.release()
    del module._apply
    if isinstance(vars(module).get("forward"), FusedForward):
        del module.forward
    if isinstance(wrapped := vars(module).get("_old_forward"), FusedForward):  # by an offloading hook
        module._old_forward = wrapped.stock_forward
