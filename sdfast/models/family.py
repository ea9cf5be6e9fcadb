"""Telling the parts of an SD 1.5 model from other families' before any weights are read."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from safetensors import safe_open

from sdfast.errors import SdfastError
from sdfast.models.sources import Repository, reading

_BY_TEXT_WIDTH = {1024: "an SD 2", 1280: "an SDXL", 2048: "an SDXL"}
_SDXL_LATENT_SCALE = 0.13025


def check_pipeline(repository: Repository) -> None:
    index, unet = repository.config("model_index.json"), repository.config("unet/config.json")
    if not index:
        kind = repository.config("config.json").get("_class_name")
        holds = f"holds a lone {kind}" if kind else "has no model_index.json"
        raise SdfastError(f"{repository} is not a diffusers pipeline: it {holds}")
    if unet.get("_class_name") != "UNet2DConditionModel":
        raise _wrong_family(repository, f"a {index.get('_class_name')} model")
    _check_unet(repository, unet.get("cross_attention_dim"), unet.get("in_channels", 4))


def check_controlnet(source: object, config: Mapping[str, Any], unet: Mapping[str, Any]) -> None:
    if config.get("_class_name") != "ControlNetModel":
        raise SdfastError(f"{source} is not a ControlNet in diffusers' layout")
    _check_unet(source, config["cross_attention_dim"], 4, "ControlNet")
    if config["cross_attention_dim"] != unet["cross_attention_dim"] or any(
        a != b for a, b in zip(config["block_out_channels"], unet["block_out_channels"], strict=False)
    ):
        raise SdfastError(f"the ControlNet {source} was made for a UNet of another size than this model's")


def check_vae(source: object, config: Mapping[str, Any]) -> None:
    if config.get("_class_name") not in ("AutoencoderKL", "AutoencoderTiny"):
        raise SdfastError(f"{source} is not a VAE in diffusers' layout")
    if config.get("latent_channels", 4) != 4:
        raise _wrong_family(source, f"a VAE with {config['latent_channels']} latent channels")
    if config.get("scaling_factor") == _SDXL_LATENT_SCALE:
        raise _wrong_family(source, "an SDXL VAE")


def check_file(file: Path, wanted: str) -> None:
    """Check by its header that a file is an SD 1.5 `checkpoint`, `ControlNet` or `VAE`."""
    with reading(file), safe_open(file, "pt") as tensors:
        shapes = {key: tensors.get_slice(key).get_shape() for key in tensors.keys()}  # noqa: SIM118

    def shape(*endings: str) -> list[int]:
        return next((shape for key, shape in shapes.items() if key.endswith(endings)), [])

    text = shape("attn2.to_k.weight")
    first = shape("diffusion_model.input_blocks.0.0.weight")
    latents = shape("decoder.conv_in.weight")
    kinds = {
        "LoRA": any("lora" in key for key in shapes),
        "checkpoint": text and first,
        "ControlNet": text and shape("input_hint_block.0.weight", "cond_embedding.conv_in.weight"),
        "VAE": latents and not any("diffusion_model" in key for key in shapes),
    }
    if not kinds[wanted]:
        kind = next((kind for kind, found in kinds.items() if found), None)
        if kind:
            raise SdfastError(f"{file} is a {kind}, not a {wanted}")
        raise SdfastError(f"{file} is not a {wanted} of the SD 1.5 family")
    if wanted != "VAE":
        _check_unet(file, text[-1], first[1] if first else 4, wanted)
    elif latents[1] != 4:
        raise _wrong_family(file, f"a VAE with {latents[1]} latent channels")


def _check_unet(source: object, text_width: Any, in_channels: int, kind: str = "model") -> None:
    if family := _BY_TEXT_WIDTH.get(text_width):
        raise _wrong_family(source, f"{family} {kind}")
    if in_channels != 4:
        raise SdfastError(f"{source} is an inpainting or editing model; sdfast needs a text-to-image one")


def _wrong_family(source: object, what: str) -> SdfastError:
    return SdfastError(f"{source} is {what}; sdfast needs one of the SD 1.5 family")
