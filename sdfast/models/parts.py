"""Loading each part of a pipeline, from safetensors only.

Parts are loaded one by one because community repositories mix variants: an fp16 UNet beside a plain VAE.
"""

import inspect
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from diffusers import AutoencoderKL, AutoencoderTiny, ControlNetModel, DDIMScheduler, UNet2DConditionModel
from diffusers.loaders.single_file_utils import create_diffusers_clip_model_from_ldm
from diffusers.pipelines.stable_diffusion import StableDiffusionSafetyChecker
from safetensors.torch import load_file
from transformers import CLIPImageProcessorPil, CLIPTextModel, CLIPTokenizer

from sdfast.errors import SdfastError
from sdfast.models.random import SCHEDULE
from sdfast.models.sources import Repository, reading

_CLASSES = {
    "unet": UNet2DConditionModel,
    "controlnet": ControlNetModel,
    "vae": AutoencoderKL,
    "text_encoder": CLIPTextModel,
    "safety_checker": StableDiffusionSafetyChecker,
}
# In the original layout, in diffusers', and in diffusers' first releases.
_PROJECTIONS = (
    ("q", "to_q", "query"),
    ("k", "to_k", "key"),
    ("v", "to_v", "value"),
    ("proj_out", "to_out.0", "proj_attn"),
)


@dataclass(frozen=True)
class NetworkSource:
    """Where a network is: its config in a repository, and its weights beside that or in a single file."""

    role: str  # its name in a pipeline
    repository: Repository
    file: Path | None = None

    def __str__(self) -> str:
        return str(self.file or self.repository)

    @property
    def config(self) -> dict[str, Any]:
        return self.repository.config(f"{self._subfolder}/config.json".lstrip("/"))

    def load(self, dtype: torch.dtype) -> Any:
        with reading(f"the {self.role} of {self}"):
            network, missing = self._from_file(self.file, dtype) if self.file else self._from_folder(dtype)
        if missing:  # the libraries would leave them empty or random, with at most a warning
            raise SdfastError(
                f"the {self.role} of {self} lacks {len(missing)} weights, such as {min(missing)}"
            )
        return network.eval().requires_grad_(False)

    @property
    def _subfolder(self) -> str:
        """A whole pipeline has a folder for each network; a lone network is at the root."""
        return self.role if self.repository.has(self.role) else ""

    def _from_folder(self, dtype: torch.dtype) -> tuple[Any, list[str]]:
        kind = AutoencoderTiny if self.config.get("_class_name") == "AutoencoderTiny" else _CLASSES[self.role]
        path, variant = self.repository.fetch_weights(self._subfolder, half=dtype == torch.float16)
        network, report = kind.from_pretrained(
            path, variant=variant, dtype=dtype, use_safetensors=True, output_loading_info=True
        )
        return network, list(report["missing_keys"])

    def _from_file(self, file: Path, dtype: torch.dtype) -> tuple[Any, list[str]]:
        config = {"config": str(self.repository.configs), "subfolder": self._subfolder}
        if self.role == "text_encoder":
            weights = _with_current_clip_names(load_file(file))
            network = create_diffusers_clip_model_from_ldm(
                CLIPTextModel, weights, **config, torch_dtype=dtype
            )
        else:
            weights = _with_one_attention_spelling(load_file(file)) if self.role == "vae" else load_file(file)
            network = _CLASSES[self.role].from_single_file(weights, **config, dtype=dtype)
        return network, [name for name, weight in network.named_parameters() if weight.is_meta]


def load_tokenizer(repository: Repository) -> CLIPTokenizer:
    # Without its vocabulary, CLIPTokenizer silently builds an empty one.
    if not {"tokenizer/vocab.json", "tokenizer/tokenizer.json"} & set(repository.files):
        raise repository.lacks("tokenizer")
    with reading(f"the tokenizer of {repository}"):
        return CLIPTokenizer.from_pretrained(repository.configs / "tokenizer", model_max_length=77)


def load_scheduler(repository: Repository) -> DDIMScheduler:
    """DDIM on the noise schedule that the model was trained with, whichever sampler it ships with."""
    shipped = repository.config("scheduler/scheduler_config.json")
    known = shipped.keys() & inspect.signature(DDIMScheduler).parameters.keys()
    with reading(f"the scheduler of {repository}"):
        return DDIMScheduler(**SCHEDULE | {key: shipped[key] for key in known} | {"clip_sample": False})


def load_feature_extractor(repository: Repository) -> CLIPImageProcessorPil:
    with reading(f"the feature extractor of {repository}"):
        return CLIPImageProcessorPil.from_pretrained(repository.configs / "feature_extractor")


def _with_one_attention_spelling(weights: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Converters have left each layout of a VAE with several names for its attention's projections."""

    def usual(match: re.Match[str]) -> str:
        original, current = next(names[:2] for names in _PROJECTIONS if match[2] in names)
        return f"{match[1]}.{original if match[1] == 'attn_1' else current}."

    spellings = "|".join(re.escape(name) for names in _PROJECTIONS for name in names)
    pattern = re.compile(rf"(attn_1|mid_block\.attentions\.0)\.({spellings})\.")
    return {pattern.sub(usual, key): weight for key, weight in weights.items()}


def _with_current_clip_names(weights: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Many fine-tunes descend from checkpoints whose text encoder lacks the `text_model` level."""
    prefix = "cond_stage_model.transformer."
    return {
        f"{prefix}text_model.{key.removeprefix(prefix).removeprefix('text_model.')}": weight
        for key, weight in weights.items()
        if key.startswith(prefix) and not key.endswith("position_ids")
    }
