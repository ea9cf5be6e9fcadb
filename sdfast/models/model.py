"""A loaded pipeline with its names, LoRAs and embeddings."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import torch

from sdfast.errors import SdfastError
from sdfast.inputs.prompts.syntax import as_read
from sdfast.inputs.prompts.tags import split_tags
from sdfast.inputs.prompts.tokens import Embeddings, Prompts
from sdfast.inputs.request import Request
from sdfast.models.family import Family, family_of
from sdfast.models.lora import fetch_lora, split_weight
from sdfast.models.lora.tags import find_loras
from sdfast.models.parts.extras import Extras
from sdfast.models.pipeline import networks
from sdfast.models.prompts import read_prompts
from sdfast.models.residence import device_of, weight_bytes
from sdfast.models.shared import Shared
from sdfast.models.sources.folder import ModelFolder
from sdfast.models.sources.hashes import lora_hashes
from sdfast.models.sources.locations import label


@dataclass
class Model:
    """A stock pipeline, and what front ends need to know about it."""

    pipe: Any  # one of diffusers' ControlNet pipelines
    name: str = "custom"
    defaults: dict[str, Any] = field(default_factory=dict)  # for the fields that a Request leaves unset
    notices: list[str] = field(default_factory=list)  # to show with every picture
    controlnet_name: str = "custom"
    low_memory: bool = False
    preset: str | None = None
    vae_name: str | None = None  # None for the model's own
    own_loras: tuple[str, ...] = ()  # the model's and the preset's, which `set_loras` keeps
    loras: tuple[str, ...] = ()
    hint: str | None = None  # what the model knows, for someone about to write a prompt
    prediction: str | None = None  # if it is another than the model's own files mark
    hashes: dict[str, str] = field(default_factory=dict)  # of its single files, as labels
    folder: ModelFolder | None = None  # the user's own, which alone a prompt can name LoRAs from
    embeddings: Embeddings = field(default_factory=Embeddings, repr=False)
    extras: Extras = field(default_factory=Extras, repr=False)
    _fetch_lora: Callable[[str], Path] = field(default_factory=lambda: cache(fetch_lora), repr=False)
    shared: Shared = field(default_factory=Shared, init=False, repr=False)  # with its other presets

    def __post_init__(self) -> None:
        if hasattr(self.pipe, "unet"):  # the engine says what is wrong with any other
            self.defaults = {**self.family.defaults, **self.defaults}

    @property
    def family(self) -> Family:
        return family_of(self.pipe)

    @cached_property
    def device(self) -> torch.device:
        """Where it computes. With a GPU, the pipeline's weights may be in host memory."""
        return device_of(self.pipe)

    @cached_property
    def dtype(self) -> torch.dtype:
        return self.pipe.unet.dtype

    @property
    def weight_bytes(self) -> int:
        return sum(map(weight_bytes, networks(self.pipe)))

    @property
    def lora_files(self) -> list[tuple[Path, float]]:
        """With their strengths. A prompt's are not among them."""
        return self._files(self.loras)

    @property
    def labels(self) -> dict[str, str]:
        """The names and hashes that a picture's `parameters` record."""
        return self._labels([])

    def labels_for(self, request: Request, index: int = 0) -> dict[str, str]:
        """Those of one image of a request, which also have the hashes of the LoRAs that its prompt names."""
        tags = split_tags(as_read(request.alone(index)).full_prompt)[1]
        found = ((tag.name, lora) for tag in tags for lora in find_loras([tag], self.folder)[0])
        return self._labels([(name, Path(split_weight(lora)[0])) for name, lora in found])

    def _labels(self, tagged: list[tuple[str, Path]]) -> dict[str, str]:
        loras = list(map(split_weight, self.own_loras + self.loras))
        files = [(label(source), self._fetch_lora(source)) for source, _ in loras] + tagged
        labels = {
            "Model": self.name,
            "Preset": self.preset,
            "Prediction": self.prediction,
            "VAE": self.vae_name,
            "LoRAs": ", ".join(f"{label(source)}:{weight:g}" for source, weight in loras),
            "ControlNet": self.controlnet_name,
            **self.hashes,
            "Lora hashes": lora_hashes(files),
        }
        return {key: value for key, value in labels.items() if value}

    def read_prompts(self, request: Request, steps: int | None = None) -> Prompts:
        """For the `steps` that run. Changes nothing in the networks, so they may be at work meanwhile."""
        files = [file for file, _ in self.lora_files]
        return read_prompts(request, self.pipe, self.embeddings, self.folder, files, steps or request.steps)

    def use_prompt_loras(self, loras: Sequence[str]) -> bool:
        """Puts a picture's `Prompts.loras` on top of this model's. Returns whether any LoRA changed."""
        adapters, tagged = (
            self.shared.adapters,
            [(Path(file), weight) for file, weight in map(split_weight, loras)],
        )
        try:
            wanted = adapters.identify(self.lora_files + tagged)
            if changed := wanted != adapters.applied:
                adapters.apply(self.pipe, wanted)
        except SdfastError as error:
            raise SdfastError(self.folder.without_paths(error) if self.folder else error) from None
        return changed

    def set_loras(self, loras: Sequence[str | Path]) -> None:
        """Replaces the LoRAs, each `FILE` or `FILE:WEIGHT`. If one cannot be used, nothing changes."""
        wanted, adapters = tuple(map(str, loras)), self.shared.adapters
        adapters.apply(self.pipe, adapters.identify(self._files(wanted)))
        self.loras = wanted

    def _files(self, loras: tuple[str, ...]) -> list[tuple[Path, float]]:
        return [
            (self._fetch_lora(source), weight) for source, weight in map(split_weight, self.own_loras + loras)
        ]
