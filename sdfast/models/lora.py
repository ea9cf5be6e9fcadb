"""LoRA files in diffusers', PEFT's and kohya's formats, as unfused PEFT adapters.

diffusers' own loader skips layers that it does not recognise, and can fail with half of a LoRA in place.
Here a whole file is matched against the model first, so that it applies in full or not at all.
"""

import json
import math
import re
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, inject_adapter_in_model
from peft.tuners.lora import LoraLayer
from peft.utils.other import get_pattern_key
from safetensors import safe_open

from sdfast.errors import SdfastError
from sdfast.models.sources import locate, reading

_NETWORKS = ("unet", "text_encoder")
_KEY = re.compile(r"(.+?)[._](?:lora(?:_linear_layer)?[._](down|up|A|B)(?:\.default)?\.weight|alpha)")
_ROLES = {"down": "down", "A": "down", "up": "up", "B": "up", None: "alpha"}
# Formats differ in how they spell a layer's path. These rewrites, on a path joined by _, leave one spelling.
_SPELLINGS = (
    (r"^(lora_unet_|unet_)?(base_model_model_)?(?=(down|mid|up)_block|conv_|time_emb)", "unet_"),
    (r"^(lora_te1?|text_encoder)_(base_model_model_)?(text_model_)?", "text_encoder_"),
    (r"_processor_", "_"),
    (r"self_attn_to_(q|k|v|out)$", r"self_attn_\1_proj"),
    (r"_to_out$", "_to_out_0"),
)


@dataclass(frozen=True)
class _Update:
    """What a LoRA adds to one layer's weight: up @ down * alpha / rank."""

    down: torch.Tensor
    up: torch.Tensor
    alpha: float


def split_weight(lora: str) -> tuple[str, float]:
    """The two halves of `FILE[:WEIGHT]`. A colon that no number follows is part of the path."""
    source, _, ending = lora.rpartition(":")
    try:
        weight = float(ending.replace(",", "."))
    except ValueError:
        return lora, 1.0
    if not math.isfinite(weight) or abs(weight) > 100:
        raise SdfastError(f"the weight of the LoRA {source} should be from -100 to 100, not {ending}")
    return (source, weight) if source else (lora, 1.0)


def fetch_lora(source: str) -> Path:
    """The file of a LoRA that is named by path, folder or hub id."""
    found = locate(source)
    return found if isinstance(found, Path) else found.fetch_only_file()


def set_loras(pipe: Any, loras: Sequence[tuple[Path, float]]) -> None:
    """Replace the pipeline's adapters. Its own weights are never written to, so nothing drifts."""
    layers = _layers(pipe)
    adapters = [(_read(file, layers), weight) for file, weight in loras]
    pipe.unload_lora_weights()
    names = [f"lora{index}" for index in range(len(adapters))]
    for part in _NETWORKS:
        network = getattr(pipe, part)
        for name, (updates, weight) in zip(names, adapters, strict=True):
            if own := {path: update for (owner, path), update in updates.items() if owner == part}:
                _inject(network, name, own, weight)
        for layer in network.modules():
            if isinstance(layer, LoraLayer):
                layer.set_adapter([name for name in names if name in layer.lora_A])
        network.eval().requires_grad_(False)


def _layers(pipe: Any) -> dict[str, tuple[str, str, torch.Size]]:
    """Every layer that a LoRA could change, by its one spelling: its network, path and weight's shape."""
    return {
        _spell(f"{part}.{path}"): (part, path, layer.weight.shape)
        for part in _NETWORKS
        for path, layer in getattr(pipe, part).named_modules()
        if isinstance(layer, torch.nn.Linear | torch.nn.Conv2d | LoraLayer)
    }


def _spell(path: str) -> str:
    path = path.replace(".", "_")
    for pattern, replacement in _SPELLINGS:
        path = re.sub(pattern, replacement, path)
    return path


def _read(file: Path, layers: dict[str, tuple[str, str, torch.Size]]) -> dict[tuple[str, str], _Update]:
    groups: dict[str, dict[str, torch.Tensor]] = {}
    with reading(file), safe_open(file, "pt") as tensors:
        settings = json.loads((tensors.metadata() or {}).get("lora_adapter_metadata", "{}"))
        for key in tensors.keys():  # noqa: SIM118
            if not (match := _KEY.fullmatch(key)):
                raise SdfastError(f"{file} is not a plain LoRA (LoHa, LoKr and DoRA are not): it holds {key}")
            groups.setdefault(_spell(match[1]), {})[_ROLES[match[2]]] = tensors.get_tensor(key)
    if not groups:
        raise SdfastError(f"{file} is not a LoRA: it holds no weights")

    updates = {}
    for name, group in groups.items():
        if not {"down", "up"} <= group.keys():
            raise SdfastError(f"{file} is damaged: half of the update to {name} is missing")
        if not all(tensor.float().isfinite().all() for tensor in group.values()):
            raise SdfastError(f"{file} is damaged: the update to {name} is not finite")
        down, up = group["down"], group["up"]
        if name not in layers or not _fits(down, up, layers[name][2]):
            raise SdfastError(
                f"{file} is a LoRA for another family of models, such as SDXL or SD 2: {name} does not fit"
            )
        part, path, _ = layers[name]
        with reading(file):
            alpha = (
                float(group["alpha"]) if "alpha" in group else _saved_alpha(settings, part, path, len(down))
            )
        updates[part, path] = _Update(down, up, alpha)
    return updates


def _fits(down: torch.Tensor, up: torch.Tensor, weight: torch.Size) -> bool:
    """Compares element counts, since a 1x1 convolution's update may be stored as a linear one."""
    if down.ndim < 2 or up.ndim < 2 or not len(down):
        return False
    return (len(up), up[0].numel(), down[0].numel()) == (weight[0], len(down), weight[1:].numel())


def _saved_alpha(settings: dict[str, Any], part: str, path: str, rank: int) -> float:
    """The alpha in the PEFT settings that diffusers stores in a file's header; without any, the rank."""
    patterns = settings.get(f"{part}.alpha_pattern") or {}
    alpha = patterns.get(get_pattern_key(patterns, path), settings.get(f"{part}.lora_alpha", rank))
    return alpha * (math.sqrt(rank) if settings.get(f"{part}.use_rslora") else 1)


def _inject(network: torch.nn.Module, name: str, updates: dict[str, _Update], weight: float) -> None:
    ranks = {path: len(update.down) for path, update in updates.items()}
    usual = max(ranks.values())
    config = LoraConfig(
        r=usual,
        rank_pattern={f"^{path}": rank for path, rank in ranks.items() if rank != usual},
        target_modules="|".join(map(re.escape, updates)),
        init_lora_weights=False,
    )
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # that there is an adapter already
        inject_adapter_in_model(config, network, name)
    for path, update in updates.items():
        layer: Any = network.get_submodule(path)
        for factor, values in ((layer.lora_A[name], update.down), (layer.lora_B[name], update.up)):
            factor.weight.data.copy_(values.reshape(factor.weight.shape))
        layer.lora_alpha[name] = update.alpha
        layer.set_scale(name, weight)
