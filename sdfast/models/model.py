"""A loaded pipeline with its names, LoRAs and embeddings."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from sdfast.errors import SdfastError
from sdfast.inputs.prompts.tags import split_tags
from sdfast.inputs.prompts.tokens import Embeddings, Prompts, tokenize_each
from sdfast.inputs.request import Request
from sdfast.models.family import Family, family_of
from sdfast.models.lora import fetch_lora, split_weight
from sdfast.models.lora.tags import find_loras, misplaced
from sdfast.models.parts.embeddings import left_in_loras
from sdfast.models.parts.extras import Extras
from sdfast.models.shared import Loras, Shared
from sdfast.models.sources.folder import ModelFolder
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
    folder: ModelFolder | None = None  # the user's own, which alone a prompt can name LoRAs from
    embeddings: Embeddings = field(default_factory=Embeddings, repr=False)
    extras: Extras = field(default_factory=Extras, repr=False)
    _fetch_lora: Callable[[str], Path] = field(default=fetch_lora, repr=False)
    shared: Shared = field(default_factory=Shared, init=False, repr=False)  # with its other presets
    _lora_files: Loras = field(default=(), init=False, repr=False)

    def __post_init__(self) -> None:
        if hasattr(self.pipe, "unet"):  # the engine says what is wrong with any other
            self.defaults = {**self.family.defaults, **self.defaults}

    @property
    def family(self) -> Family:
        return family_of(self.pipe)

    @property
    def device(self) -> torch.device:
        return self.pipe.device

    @property
    def weight_bytes(self) -> int:
        networks = [part for part in self.pipe.components.values() if isinstance(part, torch.nn.Module)]
        return sum(weight.nbytes for network in networks for weight in network.parameters())

    @property
    def labels(self) -> dict[str, str]:
        """The names that a picture's `parameters` record."""
        loras = map(split_weight, self.own_loras + self.loras)
        labels = {
            "Model": self.name,
            "Preset": self.preset,
            "VAE": self.vae_name,
            "LoRAs": ", ".join(f"{label(source)}:{weight:g}" for source, weight in loras),
            "ControlNet": self.controlnet_name,
        }
        return {key: value for key, value in labels.items() if value}

    def read_prompts(self, request: Request) -> Prompts:
        """Changes nothing in the networks, so it may run while they make another picture."""
        prompt, tags = split_tags(request.full_prompt)
        negative, negative_tags = split_tags(request.negative_prompt)
        texts = [negative] * (request.guidance > 1) + [prompt]
        loras, notices = find_loras(tags, self.folder)
        files = [file for file, _ in self._lora_files] + [Path(split_weight(lora)[0]) for lora in loras]
        notices += misplaced(negative_tags)
        notices += self.embeddings.notices(texts) + left_in_loras(files, self.embeddings).notices(texts)
        tokenizers = [getattr(self.pipe, name) for name in self.family.tokenizers]
        first, *second = tokenize_each(tokenizers, texts, self.embeddings)
        absent = len(texts) > 1 and not negative.strip()
        zeros = absent and self.pipe.config.get("force_zeros_for_empty_prompt", False)
        return Prompts(first, loras, tuple(notices), second[0] if second else None, zeros)

    def use_prompt_loras(self, loras: Sequence[str]) -> bool:
        """Put a picture's `Prompts.loras` on top of this model's. Returns whether the networks changed."""
        applied = self.shared.loras
        if (applied.of_model, applied.of_prompt) == (self._lora_files, tuple(loras)):
            return False
        try:
            if applied.of_model != self._lora_files:  # another preset had the networks
                applied.replace_all(self.pipe, self._lora_files)
            if applied.of_prompt != tuple(loras):
                applied.replace_prompts(self.pipe, loras)
        except SdfastError as error:
            raise SdfastError(self.folder.without_paths(error) if self.folder else error) from None
        return True

    def set_loras(self, loras: Sequence[str | Path]) -> None:
        """Replace the LoRAs, each `FILE` or `FILE:WEIGHT`. If one cannot be used, nothing changes."""
        wanted = tuple(map(str, loras))
        sources = map(split_weight, self.own_loras + wanted)
        files = tuple((self._fetch_lora(source), weight) for source, weight in sources)
        self.shared.loras.replace_all(self.pipe, files)
        self.loras, self._lora_files = wanted, files
