"""Loading each part of a pipeline, from safetensors only.

Parts are loaded one by one because community repositories mix variants: an fp16 UNet beside a plain VAE.
A single file has no config, so it borrows that of a `template`: a repository with the same architecture.
"""

from pathlib import Path
from typing import Any

import torch
from diffusers import AutoencoderKL, AutoencoderTiny, ControlNetModel, DDIMScheduler, UNet2DConditionModel
from diffusers.loaders.single_file_utils import create_diffusers_clip_model_from_ldm
from diffusers.pipelines.stable_diffusion import StableDiffusionSafetyChecker
from safetensors.torch import load_file
from transformers import CLIPTextModel, CLIPTokenizer

from sdfast.errors import SdfastError
from sdfast.models.random import SCHEDULE
from sdfast.models.sources import Repository, reading

Folder = tuple[Repository, str]  # a repository, and a network's subfolder in it ("" for the root)

_CLASSES = {
    "unet": UNet2DConditionModel,
    "controlnet": ControlNetModel,
    "vae": AutoencoderKL,
    "text_encoder": CLIPTextModel,
    "safety_checker": StableDiffusionSafetyChecker,
}
_TRAINED_SCHEDULE = ("num_train_timesteps", "beta_schedule", "beta_start", "beta_end", "prediction_type")


def folder_of(repository: Repository, part: str) -> Folder:
    """Where a part is in a repository: in its subfolder if this is a whole pipeline, or else at the root."""
    return repository, part if f"{part}/config.json" in repository.files else ""


def config_of(folder: Folder) -> dict[str, Any]:
    repository, subfolder = folder
    return repository.config(f"{subfolder}/config.json".lstrip("/"))


def from_folder(part: str, folder: Folder, dtype: torch.dtype) -> Any:
    repository, subfolder = folder
    tiny = config_of(folder).get("_class_name") == "AutoencoderTiny"
    path, variant = repository.fetch_weights(subfolder, half=dtype == torch.float16)
    with reading(f"the {part} of {repository}"):
        network, report = (AutoencoderTiny if tiny else _CLASSES[part]).from_pretrained(
            path, variant=variant, dtype=dtype, use_safetensors=True, output_loading_info=True
        )
    _check_complete(part, repository, list(report["missing_keys"]))
    return network


def from_file(part: str, file: Path, template: Folder, dtype: torch.dtype) -> Any:
    """A part of a checkpoint in the original layout, or a ControlNet or a VAE in a file of its own."""
    repository, subfolder = template
    config = {"config": str(repository.configs), "subfolder": subfolder}
    with reading(f"the {part} in {file}"):
        if part == "text_encoder":
            network = create_diffusers_clip_model_from_ldm(
                CLIPTextModel, _with_current_clip_names(load_file(file)), **config, torch_dtype=dtype
            )
        else:
            network = _CLASSES[part].from_single_file(load_file(file), **config, dtype=dtype)
    _check_complete(part, file, [name for name, weight in network.named_parameters() if weight.is_meta])
    return network


def load_tokenizer(repository: Repository) -> CLIPTokenizer:
    # Without its vocabulary, CLIPTokenizer silently builds an empty one.
    if not {"tokenizer/vocab.json", "tokenizer/tokenizer.json"} & set(repository.files):
        raise SdfastError(f"{repository} has no tokenizer")
    with reading(f"the tokenizer of {repository}"):
        return CLIPTokenizer.from_pretrained(repository.configs / "tokenizer", model_max_length=77)


def load_scheduler(repository: Repository) -> DDIMScheduler:
    """DDIM on the noise schedule that the model was trained with, whichever sampler it ships with."""
    shipped = repository.config("scheduler/scheduler_config.json")
    with reading(f"the scheduler of {repository}"):
        return DDIMScheduler(**SCHEDULE | {key: shipped[key] for key in _TRAINED_SCHEDULE if key in shipped})


def load_feature_extractor(repository: Repository) -> Any:
    from transformers import CLIPImageProcessorPil

    with reading(f"the feature extractor of {repository}"):
        return CLIPImageProcessorPil.from_pretrained(repository.configs / "feature_extractor")


def _with_current_clip_names(weights: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Many fine-tunes descend from checkpoints whose text encoder lacks the `text_model` level."""
    prefix = "cond_stage_model.transformer."
    return {
        f"{prefix}text_model.{key.removeprefix(prefix).removeprefix('text_model.')}": weight
        for key, weight in weights.items()
        if key.startswith(prefix) and not key.endswith("position_ids")
    }


def _check_complete(part: str, source: object, missing: list[str]) -> None:
    if missing:
        raise SdfastError(f"the {part} of {source} lacks {len(missing)} weights, such as {min(missing)}")
