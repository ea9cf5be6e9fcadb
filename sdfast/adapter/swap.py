"""Puts the fused forwards into a pipeline, and takes them out."""

from typing import Any, TypeVar

from diffusers import ControlNetModel, ControlNetUnionModel, UNet2DConditionModel
from diffusers.models.autoencoders import vae
from torch import nn
from transformers import CLIPTextModel, CLIPTextModelWithProjection, ViTModel

from sdfast.adapter.accelerator import Accelerator
from sdfast.adapter.forwards import (
    CoderForward,
    ControlNetForward,
    FusedForward,
    UNetForward,
    UnionForward,
    ViTForward,
)
from sdfast.adapter.pipelines import give_back_calls, take_over_calls
from sdfast.adapter.tracker import Tracker, tracker_of
from sdfast.backends import BackendChoice
from sdfast.backends.precision import granted
from sdfast.errors import SdfastError
from sdfast.models.pipeline import own_controlnets
from sdfast.models.upcast import overflows_in_half, waive_upcast
from sdfast.precision import Precision, checked_precision

Pipeline = TypeVar("Pipeline")

_FORWARDS: dict[type, type[FusedForward] | None] = {
    UNet2DConditionModel: UNetForward,
    ControlNetModel: ControlNetForward,
    ControlNetUnionModel: UnionForward,
    **dict.fromkeys((vae.Encoder, vae.Decoder, vae.EncoderTiny, vae.DecoderTiny), CoderForward),
    ViTModel: ViTForward,
    **dict.fromkeys((CLIPTextModel, CLIPTextModelWithProjection)),  # only our own loop replays these
}


def accelerate(
    pipe: Pipeline, *, backend: str | None = None, force: bool = False, precision: Precision = "exact"
) -> Pipeline:
    """Makes a diffusers pipeline or a transformers ViT fast, in place. `pipe(...)` works as before.

    `backend` defaults to the best one for the pipeline's device. `force` uses our kernels even for the
    shapes where the vendor's are faster. `sdfast.status(pipe)` says what stays on stock code.
    With `precision="fast"` the result is no longer stock's: see docs/precision.md.
    """
    accelerator, parts = (
        Accelerator(BackendChoice(backend, force), checked_precision(precision)),
        parts_of(pipe),
    )
    main = parts.get("vit", parts.get("unet", (None,)))[0]
    if type(pipe) in _FORWARDS and main is None:
        raise SdfastError(f"pass the whole pipeline to accelerate, not its {type(pipe).__name__}")
    if not isinstance(main, UNet2DConditionModel | ViTModel):
        raise SdfastError(
            f"cannot accelerate {type(pipe).__name__}: it has no uncompiled UNet2DConditionModel or ViTModel"
        )
    weight = next(main.parameters())
    # A wrong backend fails with the pipeline untouched.
    ops = accelerator.backends.get(weight.device, weight.dtype)
    accelerator.log(
        *granted(accelerator.precision, ops)[1], *accelerator.backends.notices(weight.device, weight.dtype)
    )
    restore(pipe)
    for name, (module, owner) in parts.items():
        if type(module) in _FORWARDS and "forward" not in vars(module) and not hasattr(owner, "_hf_hook"):
            module._apply = Tracker(
                module, owner, accelerator, owner is not module and overflows_in_half(pipe)
            )
            if forward := _FORWARDS[type(module)]:
                module.forward = forward(module._apply)
        elif "text" not in name:
            accelerator.log(f"{type(owner).__name__} runs on stock code: it is unknown, hooked or offloaded")
    # Converting a VAE to float32 and back would drop its graphs, and a packed one has no need of it.
    if coders := [module for module, owner in parts.values() if module is not owner]:
        waive_upcast(pipe, all(map(tracker_of, coders)))
    take_over_calls(pipe)
    return pipe


def restore(pipe: Pipeline) -> Pipeline:
    """Undoes `accelerate`: the pipeline is stock again and gives the stock results."""
    for module, owner in parts_of(pipe).values():
        if tracker := tracker_of(module):
            tracker.detach()
        if module is not owner:
            waive_upcast(pipe, False)
    give_back_calls(pipe)
    return pipe


def parts_of(pipe: Any) -> dict[str, tuple[Any, Any]]:
    """Each network by name, with the component of the pipeline that it is, or is in."""
    if isinstance(pipe, nn.Module):
        vit = next((module for module in pipe.modules() if isinstance(module, ViTModel)), None)
        return {"vit": (vit, vit)} if vit else {}
    whole = {name: getattr(pipe, name, None) for name in ("unet", "text_encoder", "text_encoder_2")}
    whole |= {
        f"controlnet.{place}".removesuffix(".0"): each for place, each in enumerate(own_controlnets(pipe))
    }
    coder = getattr(pipe, "vae", None)
    parts = {name: (module, module) for name, module in whole.items()}
    parts |= {f"vae.{name}": (getattr(coder, name, None), coder) for name in ("encoder", "decoder")}
    return {name: pair for name, pair in parts.items() if pair[0] is not None}
