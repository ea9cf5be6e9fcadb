"""The tiny pipeline's weights under the names of single-file checkpoints, which predate diffusers."""

import re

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


def checkpoint(pipe):
    text = with_old_clip_names(pipe.text_encoder.state_dict())
    return (
        _rename(pipe.unet, _UNET, "model.diffusion_model.")
        | vae(pipe, "first_stage_model.")
        | {f"cond_stage_model.transformer.{key}": value for key, value in text.items()}
    )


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
