"""Loading each part of a pipeline, from safetensors only.

Parts are loaded one by one because community repositories mix variants: an fp16 UNet beside a plain VAE.
"""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from accelerate import init_empty_weights
from diffusers import (
    AutoencoderKL,
    AutoencoderTiny,
    ControlNetModel,
    ControlNetUnionModel,
    DDIMScheduler,
    UNet2DConditionModel,
)
from diffusers.loaders.single_file_utils import create_diffusers_clip_model_from_ldm
from diffusers.pipelines.stable_diffusion import StableDiffusionSafetyChecker
from transformers import (
    CLIPImageProcessorPil,
    CLIPTextModel,
    CLIPTextModelWithProjection,
    CLIPTokenizer,
    CLIPVisionModelWithProjection,
)
from transformers.utils import logging as transformers_logging

from sdfast.errors import SdfastError
from sdfast.models.parts.checks import tensor_shapes
from sdfast.models.parts.single_files import Weights, read_weights
from sdfast.models.prediction import PREDICTIONS, correction, marked_schedule
from sdfast.models.random.weights import SCHEDULE
from sdfast.models.residence import home_of, note_files
from sdfast.models.sources.locations import Repository, reading

_CLASSES = {
    "unet": UNet2DConditionModel,
    "controlnet": ControlNetModel,
    "vae": AutoencoderKL,
    "text_encoder": CLIPTextModel,
    "text_encoder_2": CLIPTextModelWithProjection,
    "image_encoder": CLIPVisionModelWithProjection,
    "safety_checker": StableDiffusionSafetyChecker,
}
_UNET_INPUT = "model.diffusion_model.input_blocks.0.0.weight"
_UNION_MARK = "task_embedding"  # a tensor that only a Union ControlNet has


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

    @property
    def users_files(self) -> list[Path]:
        """Those that hold its weights in any dtype, unless it is in a repository on the hub."""
        if self.file:
            return [self.file]
        folder = self.repository.configs / self._subfolder
        return [] if self.repository.on_hub else sorted(folder.glob("*model*.safetensors"))

    def load(self, device: torch.device, dtype: torch.dtype) -> Any:
        """For use on `device`. With a GPU, weights of this dtype stay mapped from their files."""
        with reading(f"the {self.role} of {self}"):
            network, missing = self._from_file(self.file, dtype) if self.file else self._from_folder(dtype)
        if missing:  # the libraries would leave them empty or random, with at most a warning
            raise SdfastError(
                f"the {self.role} of {self} lacks {len(missing)} weights, such as {min(missing)}"
            )
        if home_of(device) == device:
            # A CPU rounds by alignment, so mapped weights and a later copy of them would give other bits.
            for weight in network.parameters():
                weight.data = weight.data.to(device, copy=True)
            note_files(network, [])
        vars(network)["_source"] = self
        return network.to(home_of(device)).eval().requires_grad_(False)

    @property
    def _subfolder(self) -> str:
        """A whole pipeline has a folder for each network; a lone network is at the root."""
        return self.role if self.repository.has(self.role) else ""

    def _from_folder(self, dtype: torch.dtype) -> tuple[Any, list[str]]:
        kind = AutoencoderTiny if self.config.get("_class_name") == "AutoencoderTiny" else _CLASSES[self.role]
        path, variant = self.repository.fetch_weights(self._subfolder, half=dtype == torch.float16)
        file = path / ".".join(filter(None, ["diffusion_pytorch_model", variant, "safetensors"]))
        if self.role == "controlnet" and file.is_file() and _UNION_MARK in tensor_shapes(file):
            return self._from_file(file, dtype)
        network, report = kind.from_pretrained(
            path, variant=variant, dtype=dtype, use_safetensors=True, output_loading_info=True
        )
        note_files(network, path.glob("*.safetensors"))
        return network, list(report["missing_keys"])

    def _from_file(self, file: Path, dtype: torch.dtype) -> tuple[Any, list[str]]:
        config: dict[str, Any] = {"config": str(self.repository.configs), "subfolder": self._subfolder}
        kind, weights = _CLASSES[self.role], read_weights(file, self.role, self.config)
        if self.role.startswith("text_encoder"):
            network = create_diffusers_clip_model_from_ldm(kind, weights, **config, torch_dtype=dtype)
        elif _UNION_MARK in weights:
            network = _union(weights, self.config, dtype)
        else:
            if (first := weights.get(_UNET_INPUT)) is not None and self.role == "unet":
                config["in_channels"] = first.shape[1]  # more than the standard config's, for inpainting
            network = kind.from_single_file(weights, **config, dtype=dtype)
        note_files(network, [file])
        return network, [name for name, weight in network.named_parameters() if weight.is_meta]


def source_of(network: Any) -> NetworkSource | None:
    """None for one that was drawn at random, or loaded elsewhere."""
    return vars(network).get("_source")


def _union(weights: Weights, config: dict[str, Any], dtype: torch.dtype) -> ControlNetUnionModel:
    """Its tensors decide, since its config may name the plain class, or be another ControlNet's."""
    modes, width = weights[_UNION_MARK].shape
    layers = sum(key.endswith(".ln_1.weight") for key in weights)
    sizes = {"num_trans_channel": width, "num_proj_channel": width, "num_trans_layer": max(layers, 1)}
    known = config.keys() & inspect.signature(ControlNetUnionModel).parameters.keys()
    with init_empty_weights():
        network = ControlNetUnionModel(
            **{key: config[key] for key in known} | sizes | {"num_control_type": modes}
        )
    converted = {key: weight.to(dtype) for key, weight in weights.items()}
    network.load_state_dict(converted, strict=False, assign=True)
    return network


def load_tokenizer(repository: Repository, name: str) -> CLIPTokenizer:
    # Without its vocabulary, CLIPTokenizer silently builds an empty one.
    if not {f"{name}/vocab.json", f"{name}/tokenizer.json"} & set(repository.files):
        raise repository.lacks(name)
    with reading(f"the {name} of {repository}"):
        return CLIPTokenizer.from_pretrained(repository.configs / name, model_max_length=77)


def load_scheduler(
    repository: Repository, file: Path | None, prediction: str | None
) -> tuple[DDIMScheduler, str | None]:
    """DDIM on the noise schedule that the model was trained with, whichever sampler it ships with.

    Also returns the prediction, if it is another than the model's own files mark.
    """
    shipped = repository.config("scheduler/scheduler_config.json") | (marked_schedule(file) if file else {})
    if corrected := correction(shipped, file, prediction):
        shipped |= PREDICTIONS[corrected]
    known = shipped.keys() & inspect.signature(DDIMScheduler).parameters.keys()
    with reading(f"the scheduler of {repository}"):
        settings = SCHEDULE | {key: shipped[key] for key in known} | {"clip_sample": False}
        return DDIMScheduler(**settings), corrected


def load_feature_extractor(repository: Repository) -> CLIPImageProcessorPil:
    with reading(f"the feature extractor of {repository}"):
        return CLIPImageProcessorPil.from_pretrained(repository.configs / "feature_extractor")


@contextmanager
def without_progress_bars() -> Iterator[None]:
    """Hide transformers' bar for reading weights, which takes a moment, but not the hub's for downloads."""
    previous = transformers_logging.set_tqdm_hook(
        lambda factory, args, kwargs: factory(*args, **kwargs | {"disable": True})
    )
    try:
        yield
    finally:
        transformers_logging.set_tqdm_hook(previous)
