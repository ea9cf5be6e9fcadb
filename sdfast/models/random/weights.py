"""Pipelines with seeded random weights, for timing and parity checks that need no download."""

import string
from collections.abc import Container, Iterable
from itertools import product
from typing import Any

import torch
from accelerate import init_empty_weights
from diffusers import AutoencoderTiny, DDIMScheduler
from tokenizers.pre_tokenizers import ByteLevel
from transformers import CLIPTokenizer

from sdfast.models.pipeline import make_pipeline
from sdfast.models.random.architectures import find_architecture

Device = str | torch.device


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
    "task_embedding": 5,  # so that the mode matters
    "to_q": 1.2,  # logits that spread, so that attention is far from uniform
    "to_k": 1.2,
    "post_quant_conv": 0.012,  # an untrained UNet removes no noise, so latents end 15 times too large
    "decoder.conv_out": 0.5,  # pixels inside the range of a picture
    "decoder.layers": 0.9,  # TAESD has no norms either
    "": 0.6,
}


def random_pipeline(
    architecture: str = "sd15", device: Device = "cpu", dtype: torch.dtype = torch.float32
) -> Any:
    """A stock pipeline of one of the `ARCHITECTURES`. On the meta device it has shapes and no values.

    On one kind of device the weights are the same on every call and, to rounding, in every dtype.
    """
    return make_pipeline(random_parts(architecture, device, dtype, device))


def random_parts(
    architecture: str, device: Device, dtype: torch.dtype, home: Device, without: Container[str] = ()
) -> dict[str, Any]:
    """The components of `random_pipeline`: drawn on `device`, far quicker on a GPU, and kept on `home`.

    The roles in `without` keep no values. They are drawn all the same, so that the others get theirs.
    """
    sizes = find_architecture(architecture)
    with init_empty_weights():
        networks = sizes.networks()
    generator = _generator(device, 0)
    for role, network in networks.items():
        _fill(network, generator, dtype, "meta" if role in without else home)
    paddings: list[dict[str, str]] = [{}, {"pad_token": "!"}]  # OpenCLIP's is another
    tokenizers = {
        name: _tokenizer(**pad) for name, pad in zip(sizes.family.tokenizers, paddings, strict=False)
    }
    return networks | tokenizers | {"scheduler": DDIMScheduler(**SCHEDULE)}


def random_taesd(device: Device, dtype: torch.dtype, home: Device) -> AutoencoderTiny:
    """The small VAE of the `live` preset. TAESDXL has the same layers."""
    with init_empty_weights():
        network = AutoencoderTiny()
    fill([network], device, dtype, home)
    return network


def random_union(architecture: str, device: Device, dtype: torch.dtype, home: Device, modes: int = 8) -> Any:
    """A Union ControlNet for an SDXL architecture. The plain one has 6 modes, and ProMax 8."""
    with init_empty_weights():
        network = find_architecture(architecture).union(modes)
    fill([network], device, dtype, home)
    return network


def fill(networks: Iterable[Any], device: Device, dtype: torch.dtype, home: Device, seed: int = 0) -> None:
    generator = _generator(device, seed)
    for network in networks:
        _fill(network, generator, dtype, home)


def _generator(device: Device, seed: int) -> torch.Generator | None:
    return None if torch.device(device).type == "meta" else torch.Generator(device).manual_seed(seed)


def _fill(network: Any, generator: torch.Generator | None, dtype: torch.dtype, home: Device) -> None:
    for name, empty in list(network.named_parameters()):
        values = _draw(name, empty.shape, generator) if generator else empty
        layer, _, role = name.rpartition(".")
        weight = torch.nn.Parameter(values.to(home, dtype), requires_grad=False)
        setattr(network.get_submodule(layer), role, weight)
    network.to(home).eval()


def _draw(name: str, shape: torch.Size, generator: torch.Generator) -> torch.Tensor:
    """Values for one parameter. None keeps a neutral default, which would hide a kernel that ignores it."""
    values = torch.randn(shape, generator=generator, device=generator.device)
    if name.endswith("bias"):
        return values.mul_(0.05)
    if len(shape) == 1:  # a norm's scale
        return values.mul_(0.1).add_(1)
    gain = next(gain for part, gain in _GAINS.items() if part in name)
    return values.mul_(gain / shape[1:].numel() ** 0.5)


def _tokenizer(**options: str) -> CLIPTokenizer:
    """Bytes and pairs of letters: enough for the default prompts to fit one chunk, as they do with CLIP's."""
    endings = ("</w>", "")
    merges = [(a, b + end) for end in endings for a, b in product(string.ascii_lowercase, repeat=2)]
    singles = [byte + end for end in endings for byte in sorted(ByteLevel.alphabet())]
    tokens = ["<|startoftext|>", "<|endoftext|>", *singles, *map("".join, merges)]
    return CLIPTokenizer(
        vocab={token: i for i, token in enumerate(tokens)}, merges=merges, model_max_length=77, **options
    )
