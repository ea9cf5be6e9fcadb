"""Mends the tensors of single files where diffusers' converters would miss them."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from diffusers.loaders.single_file_utils import convert_controlnet_checkpoint
from safetensors.torch import load_file
from torch import Tensor

Weights = dict[str, Tensor]

# In the original layout, in diffusers', and in diffusers' first releases.
_PROJECTIONS = (
    ("q", "to_q", "query"),
    ("k", "to_k", "key"),
    ("v", "to_v", "value"),
    ("proj_out", "to_out.0", "proj_attn"),
)
# Many fine-tunes descend from checkpoints whose text encoder lacks the `text_model` level.
_CLIP = re.compile(r"(?:cond_stage_model|conditioner\.embedders\.0)\.transformer\.(?:text_model\.)?(.*)")
_OPEN_CLIP = "conditioner.embedders.1.model."
_ADDED_EMBEDDING = re.compile(r"(?:control_model\.)?label_emb\.0\.([02])\.(\w+)")


def read_weights(file: Path, role: str, config: Mapping[str, Any]) -> Weights:
    """What diffusers needs to load one network, which `role` names as a pipeline does."""
    weights = load_file(file)
    if role == "controlnet":
        return _controlnet(weights, config)
    mend = {"vae": _with_one_attention_spelling, "text_encoder": _clip, "text_encoder_2": _open_clip}.get(
        role
    )
    return mend(weights) if mend else weights


def _with_one_attention_spelling(weights: Weights) -> Weights:
    """Converters have left each layout of a VAE with several names for its attention's projections."""

    def usual(match: re.Match[str]) -> str:
        original, current = next(names[:2] for names in _PROJECTIONS if match[2] in names)
        return f"{match[1]}.{original if match[1] == 'attn_1' else current}."

    spellings = "|".join(re.escape(name) for names in _PROJECTIONS for name in names)
    pattern = re.compile(rf"(attn_1|mid_block\.attentions\.0)\.({spellings})\.")
    return {pattern.sub(usual, key): weight for key, weight in weights.items()}


def _clip(weights: Weights) -> Weights:
    return {
        f"cond_stage_model.transformer.text_model.{match[1]}": weight
        for key, weight in weights.items()
        if (match := _CLIP.match(key)) and not key.endswith("position_ids")
    }


def _open_clip(weights: Weights) -> Weights:
    """Some converters leave the projection as a linear layer has it, which is transposed."""
    own = {key: weight for key, weight in weights.items() if key.startswith(_OPEN_CLIP)}
    projection = f"{_OPEN_CLIP}text_projection"
    if f"{projection}.weight" in own:
        own.setdefault(projection, own.pop(f"{projection}.weight").T)
    return own


def _controlnet(weights: Weights, config: Mapping[str, Any]) -> Weights:
    """diffusers' converter drops SDXL's embedding of pooled text and sizes."""
    added = {
        f"add_embedding.linear_{int(match[1]) // 2 + 1}.{match[2]}": weight
        for key, weight in weights.items()
        if (match := _ADDED_EMBEDDING.fullmatch(key))
    }
    return convert_controlnet_checkpoint(weights, config) | added
