"""The model's networks, untrained, and the pipeline that holds them."""

from typing import Any

import torch
from diffusers import (
    AutoencoderKL,
    ControlNetModel,
    DDIMScheduler,
    StableDiffusionControlNetPipeline,
    UNet2DConditionModel,
)
from torch import nn
from transformers import CLIPTextConfig, CLIPTextModel

from tools.mini.fields import SIZE
from tools.mini.subjects import TEXT_WIDTH, TOKENS

LATENT_CHANNELS = 8


def make_scheduler() -> DDIMScheduler:
    """Ends in far more noise than SD's schedule, through which a backdrop's flat colour would still show."""
    return DDIMScheduler(
        num_train_timesteps=1005,  # with 1000, trailing spacing rounds 61 steps up to 62 and ends at -1
        beta_schedule="scaled_linear",
        beta_start=0.00085,
        beta_end=0.02,
        prediction_type="v_prediction",
        timestep_spacing="trailing",
        steps_offset=1,
        clip_sample=False,
    )


def make_vae() -> AutoencoderKL:
    """Three blocks for four levels: each resamples, and the decoder has no costly ResNet at full size."""
    return AutoencoderKL(
        block_out_channels=(32, 32, 64, 64),
        down_block_types=("DownEncoderBlock2D",) * 3,
        up_block_types=("UpDecoderBlock2D",) * 3,
        latent_channels=LATENT_CHANNELS,
        norm_num_groups=8,
        mid_block_add_attention=False,
        use_quant_conv=False,
        use_post_quant_conv=False,
        force_upcast=False,
        sample_size=SIZE,
    )


def make_denoiser() -> tuple[UNet2DConditionModel, ControlNetModel]:
    encoder = {
        "in_channels": LATENT_CHANNELS,
        "block_out_channels": (64, 96, 128),
        "down_block_types": ("DownBlock2D", "CrossAttnDownBlock2D", "DownBlock2D"),
        "layers_per_block": 1,
        "attention_head_dim": (2, 3, 4),  # the number of heads, each 32 wide
        "cross_attention_dim": TEXT_WIDTH,
        "norm_num_groups": 8,
        "use_linear_projection": True,
    }
    unet = UNet2DConditionModel(
        **encoder,
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"),
        out_channels=LATENT_CHANNELS,
        time_embedding_dim=64,
        sample_size=SIZE // 8,
    )
    controlnet = ControlNetModel(**encoder, conditioning_embedding_out_channels=(8, 16, 32, 64))
    _open_to_strokes(controlnet)
    return unet, controlnet


@torch.no_grad()
def _open_to_strokes(controlnet: ControlNetModel) -> None:
    """Zero convolutions protect a trained UNet. Here they would only delay learning from the scribble."""
    for conv in (*controlnet.controlnet_down_blocks, controlnet.controlnet_mid_block):
        conv.reset_parameters()
    hint = controlnet.controlnet_cond_embedding
    x = torch.zeros(1, 3, 64, 64)
    x[..., 20:23, :] = x[..., 40:43] = 1
    for conv in (hint.conv_in, *hint.blocks, hint.conv_out):  # no norm keeps this chain's signal alive
        conv.reset_parameters()
        conv.bias.zero_()
        conv.weight /= conv(x).std()
        x = nn.functional.silu(conv(x))


def make_text_encoder(vocabulary: int) -> CLIPTextModel:
    config = CLIPTextConfig(
        vocab_size=vocabulary,
        hidden_size=TEXT_WIDTH,
        intermediate_size=2 * TEXT_WIDTH,
        num_hidden_layers=3,
        num_attention_heads=4,
        bos_token_id=0,
        eos_token_id=1,
        pad_token_id=1,
    )
    encoder = CLIPTextModel(config)
    # Positions start as waves, so that "the word before" is one relation wherever it occurs.
    angles = torch.arange(TOKENS)[:, None] * torch.logspace(0.2, -1.7, TEXT_WIDTH // 8)
    for name, weight in encoder.named_parameters():
        if "position_embedding" in name:
            weight.data.zero_()[:, : TEXT_WIDTH // 4] = 0.3 * torch.cat([angles.sin(), angles.cos()], dim=1)
        elif "token_embedding" in name:
            weight.data.normal_(std=0.1)[:, : TEXT_WIDTH // 4] = 0
    return encoder


def make_pipeline(**parts: Any) -> StableDiffusionControlNetPipeline:
    return StableDiffusionControlNetPipeline(
        **parts,
        scheduler=make_scheduler(),
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    )
