"""Random weights in the original layout, as ComfyUI's loaders take them. ComfyUI must be importable."""

from contextlib import nullcontext
from importlib.util import find_spec
from typing import Any
from unittest.mock import patch

import comfy.ops
import torch
from comfy.cldm.cldm import ControlNet
from comfy.ldm.models.autoencoder import AutoencoderKL
from comfy.ldm.modules.diffusionmodules.openaimodel import UNetModel
from torch import Tensor

Tensors = dict[str, Tensor]
Sizes = dict[str, Any]
_MAY_PAGE = find_spec("comfy.memory_management") is not None


def _sizes(widths: list[int], depths: list[int], resnets: int, **others: Any) -> Sizes:
    """`widths` are multiples of 320, and `depths` count each level's transformer blocks."""
    return {
        "image_size": 32,
        "in_channels": 4,
        "model_channels": 320,
        "channel_mult": widths,
        "num_res_blocks": [resnets] * len(widths),
        "transformer_depth": [depth for depth in depths for _ in range(resnets)],
        "transformer_depth_output": [depth for depth in depths for _ in range(resnets + 1)],
        "transformer_depth_middle": max(depths),
        "use_spatial_transformer": True,
        "legacy": False,
        **others,
    }


_SD15 = {"context_dim": 768, "num_heads": 8}
_SDXL = {
    "context_dim": 2048,
    "num_head_channels": 64,
    "use_linear_in_transformer": True,
    "adm_in_channels": 2816,
    "num_classes": "sequential",
}
# The small ones are as small as ComfyUI will still recognise.
SIZES = {
    "sd15": _sizes([1, 2, 4, 4], [1, 1, 1, 0], 2, **_SD15),
    "sdxl": _sizes([1, 2, 4], [0, 2, 10], 2, **_SDXL),
    "small-sd15": _sizes([1, 1], [1, 0], 1, **_SD15),
    "small-sdxl": _sizes([1, 1, 1], [0, 1, 2], 2, **_SDXL),
}

# A weight's spread times the root of its fan-in. The first name that is part of the weight's own decides.
_GAINS = {
    "input_hint_block": 1.7,
    "task_embedding": 5,
    "to_q": 1.2,
    "to_k": 1.2,
    "post_quant_conv": 0.012,  # an untrained UNet removes no noise, so latents end far too large
    "": 0.6,
}


def unet(sizes: Sizes, generator: torch.Generator, **changes: Any) -> Tensors:
    return _draw(lambda: UNetModel(**sizes | {"out_channels": 4} | changes), generator)


def controlnet(sizes: Sizes, generator: torch.Generator, modes: int | None = None) -> Tensors:
    """With `modes`, a Union ControlNet."""
    extra = {"hint_channels": 3, "union_controlnet_num_control_type": modes}
    return _draw(lambda: ControlNet(**sizes, **extra, operations=comfy.ops.disable_weight_init), generator)


def vae(generator: torch.Generator, channels: int = 4) -> Tensors:
    sizes = {"double_z": True, "z_channels": channels, "resolution": 256, "in_channels": 3, "out_ch": 3}
    sizes |= {"ch": 128, "ch_mult": [1, 2, 4, 4], "num_res_blocks": 2, "attn_resolutions": []}
    return _draw(lambda: AutoencoderKL(ddconfig=sizes, embed_dim=channels), generator)


def lora(weights: Tensors, generator: torch.Generator, rank: int = 8) -> Tensors:
    """For the attention layers of a `unet`, under kohya's names."""
    tensors = {}
    for name, weight in weights.items():
        if ".attn" in name and name.endswith(".weight"):
            stem = "lora_unet_" + name.removesuffix(".weight").replace(".", "_")
            tensors[f"{stem}.lora_down.weight"] = _values("", (rank, weight.shape[1]), generator).cpu()
            tensors[f"{stem}.lora_up.weight"] = _values("", (len(weight), rank), generator).cpu()
    return tensors


def _draw(build: Any, generator: torch.Generator) -> Tensors:
    # With dynamic VRAM, a layer has no weight until one is loaded into it.
    eager = patch("comfy.memory_management.aimdo_enabled", False) if _MAY_PAGE else nullcontext()
    with torch.device("meta"), eager:
        shapes = {name: each.shape for name, each in build().state_dict().items()}
    return {name: _values(name, shape, generator) for name, shape in shapes.items()}


def _values(name: str, shape: tuple[int, ...], generator: torch.Generator) -> Tensor:
    """None keeps a neutral default, which would hide a network that ignores it."""
    values = torch.randn(shape, generator=generator, device=generator.device)
    if len(shape) == 1:
        return (values * 0.05 if name.endswith("bias") else values * 0.1 + 1).half()
    gain = next(gain for part, gain in _GAINS.items() if part in name)
    return values.mul_(gain / values[0].numel() ** 0.5).half()
