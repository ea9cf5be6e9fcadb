"""From a model's name to a stock pipeline on its device."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

import torch
from diffusers import StableDiffusionControlNetPipeline
from transformers.utils import logging as transformers_logging

from sdfast.errors import SdfastError
from sdfast.inputs.prompt import Prompts, tokenize
from sdfast.inputs.request import Request
from sdfast.models.assembly import Assembly
from sdfast.models.catalog import read_catalog
from sdfast.models.devices import choose_device, choose_dtype, device_notices, offload
from sdfast.models.lora import Adapters, fetch_lora, split_weight
from sdfast.models.sources import DownloadError, label

DEFAULT_MODEL = "sd15"


@dataclass
class Model:
    """A stock pipeline, and what front ends need to know about it."""

    pipe: StableDiffusionControlNetPipeline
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
    _fetch_lora: Callable[[str], Path] = field(default=fetch_lora, repr=False)
    _adapters: Adapters = field(default_factory=lambda: Adapters("lora"), init=False, repr=False)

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
        texts = [request.negative_prompt] * (request.guidance > 1) + [request.full_prompt]
        return Prompts(tokenize(self.pipe.tokenizer, texts))

    def set_loras(self, loras: Sequence[str | Path]) -> None:
        """Replace the LoRAs, each `FILE` or `FILE:WEIGHT`. If one cannot be used, nothing changes."""
        wanted = tuple(map(str, loras))
        sources = map(split_weight, self.own_loras + wanted)
        files = [(self._fetch_lora(source), weight) for source, weight in sources]
        self._adapters.set(self.pipe, files, alone=True)
        self.loras = wanted


def load_model(
    name: str | Path = DEFAULT_MODEL,
    *,
    preset: str | None = None,
    controlnet: str | Path | None = None,
    vae: str | Path | None = None,
    loras: Sequence[str | Path] = (),
    config: str | Path | None = None,
    device: str | torch.device | None = None,
    dtype: str | torch.dtype | None = None,
    low_memory: bool = False,
    safety_checker: bool = False,
) -> Model:
    """Load a model by name, hub id, diffusers folder or .safetensors file. docs/models.md has the options."""
    name, catalog = str(name), read_catalog(config)
    parts = {role: str(source) for role, source in (("controlnet", controlnet), ("vae", vae)) if source}
    recipe, standard = catalog.recipe(name, preset).model_copy(update=parts), catalog.recipe(DEFAULT_MODEL)
    device = choose_device(device)
    dtype = choose_dtype(dtype, device)
    offloaded = low_memory and device.type == "cuda"  # other devices share the computer's memory
    fetch = cache(fetch_lora)  # so that changing LoRAs does not ask the hub again

    try:
        assembly = Assembly(recipe, standard, device, torch.device("cpu") if offloaded else device, dtype)
        if safety_checker:
            assembly.add_safety_checker()
        for lora in (*map(str, loras), *recipe.loras):
            fetch(split_weight(lora)[0])  # a mistyped name should not cost a model's download
        with _without_progress_bars():
            pipe = assembly.load()
    except DownloadError as error:
        if error.repository not in (standard.base, standard.controlnet):
            raise
        borrowing = (
            "" if recipe.base == standard.base else f"{name} takes what it lacks from sd15, but sdfast "
        )
        raise SdfastError(f"{borrowing}{error}. --model mini needs no download.") from None
    except torch.OutOfMemoryError:
        raise SdfastError(f"{name} does not fit in the free memory of {device}: try --low-memory") from None

    model = Model(
        pipe,
        name=label(name),
        defaults=dict(recipe.defaults),
        notices=([recipe.notice] if recipe.notice else []) + device_notices(device),
        controlnet_name=label(assembly.controlnet or name),
        low_memory=low_memory,
        preset=preset and preset.lower(),
        vae_name=recipe.vae and label(recipe.vae),
        own_loras=recipe.loras,
        hint=recipe.hint,
        _fetch_lora=fetch,
    )
    if loras or recipe.loras:
        model.set_loras(loras)
    if offloaded:
        offload(pipe, device)
    return model


@contextmanager
def _without_progress_bars() -> Iterator[None]:
    """Hide transformers' bar for reading weights, which takes a moment, but not the hub's for downloads."""
    previous = transformers_logging.set_tqdm_hook(
        lambda factory, args, kwargs: factory(*args, **kwargs | {"disable": True})
    )
    try:
        yield
    finally:
        transformers_logging.set_tqdm_hook(previous)
