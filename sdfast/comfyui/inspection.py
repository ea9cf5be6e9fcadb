"""Whether ComfyUI would compute just what our networks do. Each check raises Unsupported with the reason."""

from collections.abc import Mapping
from typing import Any

import comfy.ldm.modules.diffusionmodules.openaimodel as unet_code
import torch
from torch import nn

from sdfast.readers.support import Unsupported, require

KEY = "sdfast"  # of our wrappers

_STEPS = frozenset(("forward", "_forward", "_conv_forward", "encode", "decode"))
# Settings that change a layer's work and add no tensor.
_VARIANTS = ("use_scale_shift_norm", "updown", "disable_self_attn", "switch_temporal_ca_to_sa", "tanh_out")


def walk(module: nn.Module) -> list[nn.Module]:
    """As `modules()`, several times faster: every run goes through thousands."""
    found = [module]
    for each in found:
        found += [child for child in each._modules.values() if child is not None]
    return found


def check_architecture(module: nn.Module) -> None:
    """What a model keeps for life, and its tensors' names do not show."""
    for layer in module.modules():
        for variant in _VARIANTS:
            require(not getattr(layer, variant, False), f"it has a layer with {variant}")
        require(not isinstance(layer, nn.AvgPool2d), "it downsamples by averaging")
    for weight in module.parameters():
        require(type(weight.data) is torch.Tensor and weight.dtype.itemsize > 1, "its weights are quantised")
        require(weight.ndim <= 4, "it works on video")


def check_layers(module: nn.Module) -> None:
    """What nodes do to the layers themselves, as those for seamless tiles do."""
    kinds = set()
    for layer in walk(module):
        kinds.add(type(layer))
        state = vars(layer)
        if state["_forward_hooks"] or state["_forward_pre_hooks"] or not _STEPS.isdisjoint(state):
            raise Unsupported(f"a node has hooked its {type(layer).__name__}")
        if state.get("padding_mode", "zeros") != "zeros" or state.get("dilation", (1, 1)) != (1, 1):
            raise Unsupported("a node has changed its convolutions")
    functions = [getattr(kind, name) for kind in kinds for name in _STEPS if hasattr(kind, name)]
    for function in (*functions, unet_code.forward_timestep_embed, unet_code.apply_control):
        home = getattr(function, "__globals__", {}).get("__name__", "a node")
        require(home.startswith(("comfy.", "torch.")), f"some of its code comes from {home}")


def check_patcher(patcher: Any) -> None:
    """LoRAs and merges, which only change weights, are no obstacle."""
    require(not torch.is_grad_enabled(), "it is being trained")
    require(not (patcher.hook_patches or patcher.forced_hooks), "it has hooks")
    require(not (patcher.weight_wrapper_patches or patcher.injections), "a node injects code into it")
    require(not patcher.get_additional_models(), "it works together with other models")
    require("model_function_wrapper" not in patcher.model_options, "a node wraps its calls")
    for name in patcher.object_patches:
        require(
            name in ("model_sampling", "latent_format", "manual_cast_dtype"), f"a node replaces its {name}"
        )


def check_options(options: Mapping[str, Any]) -> None:
    """Of `transformer_options`. A replaced cross-attention is the one patch that our networks can call."""
    patches = [name for name, each in options.get("patches", {}).items() if each]
    patches += [name for name, each in options.get("patches_replace", {}).items() if each and name != "attn2"]
    require(not patches, f"a node patches its {' and '.join(patches)}")
    require("optimized_attention_override" not in options, "a node replaces its attention")
    for kind in ("wrappers", "callbacks"):
        for place, by_key in options.get(kind, {}).items():
            foreign = any(each for key, each in by_key.items() if key != KEY)
            require(not foreign, f"a node has {kind} for its {place}")
