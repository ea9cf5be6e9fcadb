"""A loaded pipeline with its names, LoRAs and embeddings."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from sdfast.errors import SdfastError
from sdfast.inputs.prompt import Embeddings, Prompts, tokenize_each
from sdfast.inputs.request import Request
from sdfast.inputs.tags import split_tags
from sdfast.models.embeddings import left_in_loras
from sdfast.models.extras import Extras
from sdfast.models.family import Family, family_of
from sdfast.models.folder import ModelFolder
from sdfast.models.lora import Adapters, fetch_lora, split_weight
from sdfast.models.prompt_loras import find_loras, misplaced
from sdfast.models.sources import label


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
    _adapters: Adapters = field(default_factory=lambda: Adapters("lora"), init=False, repr=False)
    _prompt_adapters: Adapters = field(default_factory=lambda: Adapters("prompt"), init=False, repr=False)
    _lora_files: tuple[Path, ...] = field(default=(), init=False, repr=False)
    _prompt_loras: tuple[str, ...] = field(default=(), init=False, repr=False)

    def __post_init__(self) -> None:
        if hasattr(self.pipe, "unet"):  # the engine says what is wrong with any other
            self.defaults = {**self.family.defaults, **self.defaults}

    @property
    def family(self) -> Family:
        return family_of(self.pipe)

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
        files = [*self._lora_files, *(Path(split_weight(lora)[0]) for lora in loras)]
        notices += misplaced(negative_tags)
        notices += self.embeddings.notices(texts) + left_in_loras(files, self.embeddings).notices(texts)
        tokenizers = [getattr(self.pipe, name) for name in self.family.tokenizers]
        first, *second = tokenize_each(tokenizers, texts, self.embeddings)
        absent = len(texts) > 1 and not negative.strip()
        zeros = absent and self.pipe.config.get("force_zeros_for_empty_prompt", False)
        return Prompts(first, loras, tuple(notices), second[0] if second else None, zeros)

    def use_prompt_loras(self, loras: Sequence[str]) -> bool:
        """Put a picture's `Prompts.loras` on top of all others. Returns whether the networks changed."""
        if tuple(loras) == self._prompt_loras:
            return False
        try:
            files = [(Path(file), weight) for file, weight in map(split_weight, loras)]
            self._prompt_adapters.replace(self.pipe, files, alone=False)
        except SdfastError as error:
            raise SdfastError(self.folder.without_paths(error) if self.folder else error) from None
        self._prompt_loras = tuple(loras)
        return True

    def set_loras(self, loras: Sequence[str | Path]) -> None:
        """Replace the LoRAs, each `FILE` or `FILE:WEIGHT`. If one cannot be used, nothing changes."""
        wanted = tuple(map(str, loras))
        sources = map(split_weight, self.own_loras + wanted)
        files = [(self._fetch_lora(source), weight) for source, weight in sources]
        self._adapters.replace(self.pipe, files, alone=True)
        self.loras, self._prompt_loras = wanted, ()
        self._lora_files = tuple(file for file, _ in files)
