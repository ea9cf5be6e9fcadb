"""The tiny pipelines' weights under the names of single-file checkpoints, which predate diffusers."""

import re

import torch
from mock_hub import with_old_clip_names

_UNITS = 2  # in each level of the tiny UNet: one layer, then a resampler or one more layer
_RESNET = {
    "norm1": "in_layers.0",
    "conv1": "in_layers.2",
    "norm2": "out_layers.0",
    "conv2": "out_layers.3",
    "time_emb_proj": "emb_layers.1",
    "conv_shortcut": "skip_connection",
}
_SLOT = {"resnets": 0, "attentions": 1}
_UNET = [
    (r"(resnets\.\d\.)(\w+)", lambda m: m[1] + _RESNET[m[2]]),
    (r"^time_embedding\.linear_(\d)", lambda m: f"time_embed.{2 * int(m[1]) - 2}"),
    (r"^add_embedding\.linear_(\d)", lambda m: f"label_emb.0.{2 * int(m[1]) - 2}"),
    (r"^conv_in", "input_blocks.0.0"),
    (r"^conv_norm_out", "out.0"),
    (r"^conv_out", "out.2"),
    (r"^down_blocks\.(\d)\.downsamplers\.0\.conv", lambda m: f"input_blocks.{_UNITS * (int(m[1]) + 1)}.0.op"),
    (r"^down_blocks\.(\d)\.(\w+)\.0", lambda m: f"input_blocks.{_UNITS * int(m[1]) + 1}.{_SLOT[m[2]]}"),
    (r"^mid_block\.(\w+)\.(\d)", lambda m: f"middle_block.{2 * int(m[2]) + _SLOT[m[1]]}"),
    (r"^up_blocks\.0\.upsamplers\.0", "output_blocks.1.1"),
    (r"^up_blocks\.1\.upsamplers\.0", "output_blocks.3.2"),
    (
        r"^up_blocks\.(\d)\.(\w+)\.(\d)",
        lambda m: f"output_blocks.{_UNITS * int(m[1]) + int(m[3])}.{_SLOT[m[2]]}",
    ),
    (r"^controlnet_cond_embedding\.conv_in", "input_hint_block.0"),
    (r"^controlnet_cond_embedding\.blocks\.(\d)", lambda m: f"input_hint_block.{2 * int(m[1]) + 2}"),
    (r"^controlnet_cond_embedding\.conv_out", "input_hint_block.14"),
    (r"^controlnet_down_blocks\.(\d)", r"zero_convs.\1.0"),
    (r"^controlnet_mid_block", "middle_block_out.0"),
]
_VAE = [
    (r"down_blocks\.(\d)", r"down.\1"),
    (r"up_blocks\.(\d)", lambda m: f"up.{3 - int(m[1])}"),
    (r"mid_block\.resnets\.(\d)", lambda m: f"mid.block_{int(m[1]) + 1}"),
    (r"mid_block\.attentions\.0", "mid.attn_1"),
    (r"samplers\.0", "sample"),
    (r"resnets", "block"),
    (r"conv_shortcut", "nin_shortcut"),
    (r"(?:conv|group)_(norm)", r"\1"),
    (r"to_out\.0", "proj_out"),
    (r"to_([qkv])", r"\1"),
]

_OPEN_CLIP = [
    (r"^text_model\.embeddings\.position_embedding\.weight", "positional_embedding"),
    (r"^text_model\.embeddings\.", ""),
    (r"^text_model\.final_layer_norm", "ln_final"),
    (r"^text_model\.encoder\.layers", "transformer.resblocks"),
    (r"layer_norm(\d)", r"ln_\1"),
    (r"fc1", "c_fc"),
    (r"fc2", "c_proj"),
    (r"self_attn", "attn"),
]
_SDXL_UNET = [(r"^up_blocks\.0\.upsamplers\.0", "output_blocks.1.2"), *_UNET]  # its deepest level attends


def checkpoint(pipe):
    is_sdxl = hasattr(pipe, "text_encoder_2")
    text = with_old_clip_names(pipe.text_encoder.state_dict())
    holder = "conditioner.embedders.0" if is_sdxl else "cond_stage_model"
    return (
        _rename(pipe.unet, _SDXL_UNET if is_sdxl else _UNET, "model.diffusion_model.")
        | vae(pipe, "first_stage_model.")
        | {f"{holder}.transformer.{key}": value for key, value in text.items()}
        | (_open_clip(pipe.text_encoder_2, "conditioner.embedders.1.model.") if is_sdxl else {})
    )


def _open_clip(encoder, prefix):
    """Its queries, keys and values are one tensor, and its projection multiplies from the right."""
    weights = _rename(encoder, _OPEN_CLIP, prefix) | {f"{prefix}logit_scale": torch.tensor(4.6)}
    weights[f"{prefix}text_projection"] = weights.pop(f"{prefix}text_projection.weight").T.contiguous()
    for key in [key for key in weights if "q_proj" in key]:
        parts = [weights.pop(key.replace("q_proj", f"{name}_proj")) for name in "qkv"]
        weights[key.replace("q_proj.", "in_proj_")] = torch.cat(parts)
    return weights


def controlnet(pipe):
    return _rename(pipe.controlnet, _UNET, "control_model.")


def vae(pipe, prefix=""):
    """Its attention's projections were 1x1 convolutions."""
    weights = _rename(pipe.vae, _VAE, prefix)
    return {key: value[..., None, None] if value.ndim == 2 else value for key, value in weights.items()}


def _rename(network, rules, prefix):
    weights = {}
    for key, value in network.state_dict().items():
        for pattern, replacement in rules:
            key = re.sub(pattern, replacement, key)
        weights[prefix + key] = value
    return weights
