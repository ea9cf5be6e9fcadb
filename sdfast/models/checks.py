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
        if kind:
            raise SdfastError(f"{repository} is not a whole model: it holds a lone {kind}")
        raise repository.lacks(
            "model_index.json: give a diffusers pipeline, or the path of a .safetensors file"
        )
    for role in ("unet", "text_encoder"):
        if role in index and not repository.has(role):
            raise repository.lacks(f"{role}/config.json")
    _check_text_width(repository, unet.get("cross_attention_dim"), "model")
    if "CLIPTextModel" not in index.get("text_encoder", ()) or not unet:
        raise _wrong_family(repository, f"a model for {index.get('_class_name')}")
    _check_channels(repository, unet.get("in_channels", 4), unet.get("out_channels", 4))


def check_controlnet(source: object, config: Mapping[str, Any], unet: Mapping[str, Any]) -> None:
    if config.get("_class_name") != "ControlNetModel":
        raise SdfastError(f"{source} is not a ControlNet in diffusers' layout")
    _check_text_width(source, config.get("cross_attention_dim"), "ControlNet")
    ours, theirs = (
        (c.get("in_channels", 4), c.get("cross_attention_dim"), *c.get("block_out_channels", ()))
        for c in (unet, config)
    )
    if ours != theirs:
        raise SdfastError(f"the ControlNet {source} was made for a UNet of another size than this model's")


def check_vae(source: object, config: Mapping[str, Any], unet: Mapping[str, Any]) -> None:
    if config.get("_class_name") not in ("AutoencoderKL", "AutoencoderTiny"):
        raise SdfastError(f"{source} is not a VAE in diffusers' layout")
    channels, needed = config.get("latent_channels", 4), unet.get("in_channels", 4)
    if channels != needed:
        raise SdfastError(
            f"{source} is another family's VAE: it has {channels} latent channels, not {needed}"
        )
    if config.get("scaling_factor") == _SDXL_LATENT_SCALE:
        raise _wrong_family(source, "an SDXL VAE")


def check_file(file: Path, wanted: str) -> None:
    """Check by its header that a file is an SD 1.5 `checkpoint`, `ControlNet` or `VAE`."""
    shapes = _shapes(file)

    def shape(*endings: str) -> list[int]:
        return next((shape for key, shape in shapes.items() if key.endswith(endings)), [])

    text = shape("attn2.to_k.weight")
    first = shape("diffusion_model.input_blocks.0.0.weight")
    latents = shape("decoder.conv_in.weight")
    kinds = {
        "LoRA": any("lora" in key or "lycoris" in key for key in shapes),
        "checkpoint": text and first,
        "ControlNet": text and shape("input_hint_block.0.weight", "cond_embedding.conv_in.weight"),
        "VAE": latents and not any("diffusion_model" in key for key in shapes),
    }
    if not kinds[wanted]:
        kind = next((kind for kind, found in kinds.items() if found), None)
        if kind:
            raise SdfastError(f"{file} is a {kind}, not a {wanted}")
        if shape("decoder.layers.0.weight", "3.conv.0.weight"):
            raise SdfastError(f"{file} is part of a TAESD: give its folder, or the hub id madebyollin/taesd")
        raise SdfastError(f"{file} is not a {wanted} of the SD 1.5 family")
    if wanted != "VAE":
        _check_text_width(file, text[-1], wanted)
    if wanted == "checkpoint":
        _check_channels(file, first[1], 4)
    if wanted == "VAE" and latents[1] != 4:
        raise _wrong_family(file, f"a VAE with {latents[1]} latent channels")


def check_has_vae(repository: Repository, file: Path | None) -> None:
    advice = "give one with --vae, such as stabilityai/sd-vae-ft-mse"
    if file and not any(key.endswith("decoder.conv_in.weight") for key in _shapes(file)):
        raise SdfastError(f"the vae of {file} is missing: {advice}")
    if not repository.has("vae"):
        raise repository.lacks(f"vae/config.json: {advice}")


def _shapes(file: Path) -> dict[str, list[int]]:
    with reading(file), safe_open(file, "pt") as tensors:
        return {key: tensors.get_slice(key).get_shape() for key in tensors.keys()}  # noqa: SIM118


def _check_text_width(source: object, width: Any, kind: str) -> None:
    if isinstance(width, int) and width in _BY_TEXT_WIDTH:
        raise _wrong_family(source, f"{_BY_TEXT_WIDTH[width]} {kind}")


def _check_channels(source: object, inputs: int, outputs: int) -> None:
    if inputs != outputs:
        raise SdfastError(f"{source} is an inpainting or editing model; sdfast needs a text-to-image one")


def _wrong_family(source: object, what: str) -> SdfastError:
    return SdfastError(f"{source} is {what}; sdfast needs one of the SD 1.5 family")
