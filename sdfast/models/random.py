"""Pipelines with seeded random weights, for timing and parity checks that need no download."""

import string
from dataclasses import dataclass
from itertools import product
from typing import Any

import torch
from accelerate import init_empty_weights
from diffusers import (
    AutoencoderKL,
    AutoencoderTiny,
    ControlNetModel,
    DDIMScheduler,
    StableDiffusionControlNetPipeline,
    UNet2DConditionModel,
)
from tokenizers.pre_tokenizers import ByteLevel
from transformers import CLIPTextConfig, CLIPTextModel, CLIPTokenizer

from sdfast.errors import SdfastError

Device = str | torch.device


@dataclass(frozen=True)
class Architecture:
    """The sizes that tell one member of the SD 1.5 family from another."""

    unet_channels: tuple[int, ...]
    heads: int
    layers_per_block: int
    hint_channels: tuple[int, ...]
    vae_channels: tuple[int, ...]
    text_width: int
    text_layers: int
    text_heads: int
    vocabulary: int
    latent_size: int


ARCHITECTURES = {
    "sd15": Architecture(
        unet_channels=(320, 640, 1280, 1280),
        heads=8,
        layers_per_block=2,
        hint_channels=(16, 32, 96, 256),
        vae_channels=(128, 256, 512, 512),
        text_width=768,
        text_layers=12,
        text_heads=12,
        vocabulary=49408,
        latent_size=64,
    ),
    "tiny": Architecture(
        unet_channels=(32, 64, 64),
        heads=4,
        layers_per_block=1,
        hint_channels=(32, 32, 32, 32),
        vae_channels=(32, 32, 64, 64),
        text_width=32,
        text_layers=2,
        text_heads=4,
        vocabulary=2048,
        latent_size=8,
    ),
}

SCHEDULE = {
    "beta_schedule": "scaled_linear",
    "beta_start": 0.00085,
    "beta_end": 0.012,
    "steps_offset": 1,
    "set_alpha_to_one": False,
    "clip_sample": False,
}

# A weight's spread times the root of its fan-in. The first name that is part of the weight's own decides.
_GAINS = {
    "controlnet_cond_embedding": 1.7,  # eight layers with no norm, through which the scribble must survive
    "to_q": 1.2,  # logits that spread, so that attention is far from uniform
    "to_k": 1.2,
    "post_quant_conv": 0.012,  # an untrained UNet removes no noise, so latents end 15 times too large
    "decoder.conv_out": 0.5,  # pixels inside the range of a picture
    "decoder.layers": 0.9,  # TAESD has no norms either
    "": 0.6,
}


def random_pipeline(
    architecture: str = "sd15", device: Device = "cpu", dtype: torch.dtype = torch.float32
) -> StableDiffusionControlNetPipeline:
    """A stock pipeline of the `sd15` or the `tiny` architecture.

    On one kind of device the weights are the same on every call and, to rounding, in every dtype.
    """
    pipe = StableDiffusionControlNetPipeline(
        **random_parts(architecture, device, dtype, device),
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    )
    pipe.set_progress_bar_config(disable=True)
    return pipe


def random_parts(architecture: str, device: Device, dtype: torch.dtype, home: Device) -> dict[str, Any]:
    """The components of `random_pipeline`: drawn on `device`, far quicker on a GPU, and kept on `home`."""
    if architecture not in ARCHITECTURES:
        raise SdfastError(f"the random architectures are {' and '.join(ARCHITECTURES)}, not {architecture!r}")
    sizes = ARCHITECTURES[architecture]
    with init_empty_weights():
        networks = _networks(sizes)
    generator = torch.Generator(device).manual_seed(0)
    for network in networks.values():
        _fill(network, generator, home, dtype)
    return networks | {"tokenizer": _tokenizer(), "scheduler": DDIMScheduler(**SCHEDULE)}


def random_taesd(device: Device, dtype: torch.dtype, home: Device) -> AutoencoderTiny:
    """The small VAE of the `live` preset."""
    with init_empty_weights():
        network = AutoencoderTiny()
    _fill(network, torch.Generator(device).manual_seed(0), home, dtype)
    return network


def _fill(network: Any, generator: torch.Generator, home: Device, dtype: torch.dtype) -> None:
    weights = {
        name: _draw(name, empty.shape, generator).to(home, dtype)
        for name, empty in network.named_parameters()
    }
    network.load_state_dict(weights, assign=True)
    network.to(home).eval().requires_grad_(False)


def _networks(sizes: Architecture) -> dict[str, Any]:
    attending, vae_levels = len(sizes.unet_channels) - 1, len(sizes.vae_channels)
    encoder = {
        "block_out_channels": sizes.unet_channels,
        "down_block_types": ("CrossAttnDownBlock2D",) * attending + ("DownBlock2D",),
        "layers_per_block": sizes.layers_per_block,
        "attention_head_dim": sizes.heads,  # misnamed in diffusers: it is the number of heads
        "cross_attention_dim": sizes.text_width,
    }
    text = CLIPTextConfig(
        vocab_size=sizes.vocabulary,
        hidden_size=sizes.text_width,
        intermediate_size=4 * sizes.text_width,
        num_hidden_layers=sizes.text_layers,
        num_attention_heads=sizes.text_heads,
        bos_token_id=0,
        eos_token_id=1,
        pad_token_id=1,
    )
    return {
        "unet": UNet2DConditionModel(
            **encoder,
            up_block_types=("UpBlock2D",) + ("CrossAttnUpBlock2D",) * attending,
            sample_size=sizes.latent_size,
        ),
        "controlnet": ControlNetModel(**encoder, conditioning_embedding_out_channels=sizes.hint_channels),
        "vae": AutoencoderKL(
            block_out_channels=sizes.vae_channels,
            down_block_types=("DownEncoderBlock2D",) * vae_levels,
            up_block_types=("UpDecoderBlock2D",) * vae_levels,
            layers_per_block=sizes.layers_per_block,
            sample_size=8 * sizes.latent_size,
        ),
        "text_encoder": CLIPTextModel(text),
    }


def _draw(name: str, shape: torch.Size, generator: torch.Generator) -> torch.Tensor:
    """Values for one parameter. None keeps a neutral default, which would hide a kernel that ignores it."""
    values = torch.randn(shape, generator=generator, device=generator.device)
    if name.endswith("bias"):
        return values.mul_(0.05)
    if len(shape) == 1:  # a norm's scale
        return values.mul_(0.1).add_(1)
    gain = next(gain for part, gain in _GAINS.items() if part in name)
    return values.mul_(gain / shape[1:].numel() ** 0.5)


def _tokenizer() -> CLIPTokenizer:
    """Bytes and pairs of letters: enough for the default prompts to fit one chunk, as they do with CLIP's."""
    endings = ("</w>", "")
    merges = [(a, b + end) for end in endings for a, b in product(string.ascii_lowercase, repeat=2)]
    singles = [byte + end for end in endings for byte in sorted(ByteLevel.alphabet())]
    tokens = ["<|startoftext|>", "<|endoftext|>", *singles, *map("".join, merges)]
    return CLIPTokenizer(
        vocab={token: i for i, token in enumerate(tokens)}, merges=merges, model_max_length=77
    )
