"""Telling what a part is, and of which family, before any weights are read."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from safetensors import safe_open

from sdfast.errors import SdfastError
from sdfast.models.family import FAMILIES, SD15, SDXL, Family, family_by_text_width, family_of_unet, mismatch
from sdfast.models.sources.locations import Repository, label, reading

_CONTROLNETS = ("ControlNetModel", "ControlNetUnionModel", "ControlNetModel_Union")
_TINY_VAES = {"taesd": SD15, "taesdxl": SDXL}  # their configs are alike
_BY_LATENT_SCALE = {family.latent_scale: family for family in FAMILIES.values()}
_READS_MAP = ("input_hint_block.0.weight", "cond_embedding.conv_in.weight")  # a ControlNet's first layer
_BOTH = "the SD 1.5 or SDXL family"


def check_pipeline(repository: Repository) -> Family:
    index, unet = repository.config("model_index.json"), repository.config("unet/config.json")
    if not index:
        kind = repository.config("config.json").get("_class_name")
        if kind:
            raise SdfastError(f"{repository} is not a whole model: it holds a lone {kind}")
        raise repository.lacks(
            "model_index.json: give a diffusers pipeline, or the path of a .safetensors file"
        )
    _check_text_width(repository, unet.get("cross_attention_dim"), "model")
    family = family_of_unet(unet)
    for role in ("unet", *family.text_encoders):
        if role in index and not repository.has(role):
            raise repository.lacks(f"{role}/config.json")
    if "CLIPTextModel" not in index.get("text_encoder", ()) or not unet:
        raise _foreign(repository, f"a model for {index.get('_class_name')}")
    if str(repository.config("scheduler/scheduler_config.json").get("_class_name")).startswith("EDM"):
        raise _on_edm_schedule(repository)
    _check_channels(repository, unet.get("in_channels", 4), unet.get("out_channels", 4))
    return family


def check_controlnet(source: object, config: Mapping[str, Any], unet: Mapping[str, Any]) -> None:
    if config.get("_class_name") not in _CONTROLNETS:
        raise SdfastError(f"{source} is not a ControlNet in diffusers' layout")
    _check_text_width(source, config.get("cross_attention_dim"), "ControlNet")
    _check_same_family(source, "ControlNet", family_of_unet(config), family_of_unet(unet))
    ours, theirs = (  # an inpainting UNet reads more than the latents that it predicts
        (c.get(latents, 4), c.get("cross_attention_dim"), *c.get("block_out_channels", ()))
        for c, latents in ((unet, "out_channels"), (config, "in_channels"))
    )
    if ours != theirs:
        raise SdfastError(f"the ControlNet {source} was made for a UNet of another size than this model's")


def check_vae(source: object, config: Mapping[str, Any], unet: Mapping[str, Any]) -> None:
    if config.get("_class_name") not in ("AutoencoderKL", "AutoencoderTiny"):
        raise SdfastError(f"{source} is not a VAE in diffusers' layout")
    channels, needed = config.get("latent_channels", 4), unet.get("out_channels", 4)
    if channels != needed:
        raise SdfastError(
            f"{source} is another family's VAE: it has {channels} latent channels, not {needed}"
        )
    _check_same_family(source, "VAE", family_of_vae(source, config), family_of_unet(unet))


def family_of_vae(source: object, config: Mapping[str, Any]) -> Family | None:
    """As far as its config or its name tells."""
    if config["_class_name"] == "AutoencoderTiny":
        return _TINY_VAES.get(label(str(source)).lower())
    return _BY_LATENT_SCALE.get(config.get("scaling_factor", SD15.latent_scale))


def check_file(file: Path, wanted: str, family: Family | None = None) -> Family | None:
    """Check by its header that a file is a `checkpoint`, or a `ControlNet` or `VAE` for a model of `family`.

    Returns the file's family, which for a VAE cannot be told.
    """
    shapes = tensor_shapes(file)
    refuse_control_lora(file, shapes)

    def shape(*endings: str) -> list[int]:
        return next((shape for key, shape in shapes.items() if key.endswith(endings)), [])

    text = shape("attn2.to_k.weight")
    first = shape("diffusion_model.input_blocks.0.0.weight")
    latents = shape("decoder.conv_in.weight")
    kinds = {
        "LoRA": any("lora" in key or "lycoris" in key for key in shapes),
        "checkpoint": text and first,
        "ControlNet": text and shape(*_READS_MAP),
        "VAE": latents and not any("diffusion_model" in key for key in shapes),
    }
    if not kinds[wanted]:
        kind = next((kind for kind, found in kinds.items() if found), None)
        if kind:
            raise SdfastError(f"{file} is a {kind}, not a {wanted}")
        if shape("decoder.layers.0.weight", "3.conv.0.weight"):
            raise SdfastError(f"{file} is part of a TAESD: give its folder, or the hub id madebyollin/taesd")
        raise SdfastError(f"{file} is not a {wanted} of {_BOTH}")
    if wanted == "VAE":
        if latents[1] != 4:
            raise _foreign(file, f"a VAE with {latents[1]} latent channels")
        return None
    _check_text_width(file, text[-1], wanted)
    its_family = SDXL if shape("label_emb.0.0.weight", "add_embedding.linear_1.weight") else SD15
    _check_same_family(file, wanted, its_family, family or its_family)
    if wanted == "checkpoint":
        _check_channels(file, first[1], 4)
        if any(key.startswith("edm_") for key in shapes):
            raise _on_edm_schedule(file)
    return its_family


def check_has_vae(repository: Repository, file: Path | None, family: Family) -> None:
    advice = f"give one with --vae, such as {family.spare_vae}"
    if file and not any(key.endswith("decoder.conv_in.weight") for key in tensor_shapes(file)):
        raise SdfastError(f"the vae of {file} is missing: {advice}")
    if not repository.has("vae"):
        raise repository.lacks(f"vae/config.json: {advice}")


def refuse_control_lora(file: Path, keys: Collection[str]) -> None:
    """Its name and its tensors suggest both a LoRA and a ControlNet, but it loads as neither."""
    if "lora_controlnet" in keys or (
        any(key.endswith(_READS_MAP) for key in keys) and any("lora" in key for key in keys)
    ):
        raise SdfastError(f"{file} is a Control-LoRA, which sdfast cannot run: use a whole ControlNet")


def tensor_shapes(file: Path) -> dict[str, list[int]]:
    with reading(file), safe_open(file, "pt") as tensors:
        return {key: tensors.get_slice(key).get_shape() for key in tensors.keys()}  # noqa: SIM118


def _check_text_width(source: object, width: Any, kind: str) -> None:
    if (name := family_by_text_width(width)) not in (None, *(each.name for each in FAMILIES.values())):
        raise _foreign(source, f"an {name} {kind}")


def _check_same_family(source: object, kind: str, its_family: Family | None, family: Family) -> None:
    if its_family and its_family is not family:
        raise SdfastError(f"{source} {mismatch(kind, its_family.name, family)}")


def _check_channels(source: object, inputs: int, outputs: int) -> None:
    if inputs != outputs and (inputs, outputs) != (9, 4):
        raise SdfastError(
            f"{source} reads {inputs} channels, as models for editing, depth or upscaling do; "
            "sdfast needs one for text-to-image or inpainting"
        )


def _foreign(source: object, what: str) -> SdfastError:
    return SdfastError(f"{source} is {what}; sdfast needs one of {_BOTH}")


def _on_edm_schedule(source: object) -> SdfastError:
    return SdfastError(f"{source} was trained on EDM's noise schedule, which sdfast's samplers do not follow")
