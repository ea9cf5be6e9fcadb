"""From a model's name to a stock pipeline on its device."""

import difflib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from diffusers import StableDiffusionControlNetPipeline
from transformers.utils import logging as transformers_logging

from sdfast.errors import SdfastError
from sdfast.models import family, parts
from sdfast.models.catalog import Catalog, Recipe, read_catalog
from sdfast.models.devices import choose_device, choose_dtype, device_notices
from sdfast.models.lora import fetch_lora, set_loras, split_weight
from sdfast.models.random import random_parts
from sdfast.models.sources import Repository, label, locate

_RANDOM = "random:"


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

    def set_loras(self, loras: Sequence[str | Path]) -> None:
        """Replace the LoRAs, each `FILE` or `FILE:WEIGHT`. If one cannot be used, nothing changes."""
        wanted = tuple(map(str, loras))
        sources = map(split_weight, self.own_loras + wanted)
        set_loras(self.pipe, [(fetch_lora(source), weight) for source, weight in sources])
        self.loras = wanted


def load_model(
    name: str | Path = "sd15",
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
    recipe = _recipe(catalog, name)
    if preset:
        changes = catalog.preset(preset)
        recipe, name = recipe.then(changes), changes.base or name
    recipe = recipe.then(Recipe(controlnet=str(controlnet or "") or None, vae=str(vae or "") or None))
    device = choose_device(device)
    dtype = choose_dtype(dtype, device)
    for lora in (*map(str, loras), *recipe.loras):
        locate(split_weight(lora)[0])  # a mistyped path should not cost a model's loading time

    with _without_progress_bars():
        assembly = _Assembly(recipe, catalog.model("sd15"), device, dtype)
        pipe = assembly.pipeline(safety_checker)
    model = Model(
        pipe,
        label(name),
        dict(recipe.defaults),
        ([recipe.notice] if recipe.notice else []) + device_notices(device),
        label(assembly.controlnet_source or name),
        low_memory,
        preset and preset.lower(),
        recipe.vae and label(recipe.vae),
        recipe.loras,
        hint=recipe.hint,
    )
    if low_memory:
        pipe.vae.enable_slicing()
    if loras or recipe.loras:
        model.set_loras(loras)
    return model


def _recipe(catalog: Catalog, name: str) -> Recipe:
    recipe = catalog.model(name)
    if recipe.base == name and name.replace("-", "").replace("_", "").isalnum() and not Path(name).exists():
        close = difflib.get_close_matches(name, catalog.models, n=1) or catalog.models
        raise SdfastError(f"there is no model {name!r}: give a hub id, a path, or {' or '.join(close)}")
    return recipe


class _Assembly:
    """Finds and checks all of a recipe's parts, and only then reads or downloads their weights.

    What the recipe's base lacks comes from `standard`: the ControlNet, the safety checker, and the configs
    and tokenizer that a single-file checkpoint leaves out.
    """

    def __init__(self, recipe: Recipe, standard: Recipe, device: torch.device, dtype: torch.dtype) -> None:
        self._standard, self._device, self._dtype = standard, device, dtype
        self._repositories: dict[str, Path | Repository] = {}
        self._plan: dict[str, tuple[Path | None, parts.Folder]] = {}  # a file if any, and the config's folder
        self._random: dict[str, Any] = {}
        self._layout: Repository | None = None
        self.controlnet_source = recipe.controlnet
        chosen = {
            part: self._locate(source) for part in ("controlnet", "vae") if (source := getattr(recipe, part))
        }
        for part, kind in (("controlnet", "ControlNet"), ("vae", "VAE")):
            if isinstance(file := chosen.get(part), Path):
                family.check_file(file, kind)

        base = str(recipe.base)
        if base.startswith(_RANDOM):
            self._random = random_parts(base.removeprefix(_RANDOM), device, dtype)
            unet = self._random["unet"].config
        else:
            unet = self._plan_base(self._locate(base))
        if "controlnet" not in chosen | self._plan | self._random:
            self.controlnet_source = str(standard.controlnet)
            chosen["controlnet"] = self._locate(self.controlnet_source)

        for part, source in chosen.items():
            if isinstance(source, Repository):
                self._plan[part] = None, parts.folder_of(source, part)
            else:
                self._plan[part] = source, self._plan[part][1] if part in self._plan else self._template(part)
        for part, (_, folder) in self._plan.items():
            if part == "controlnet":
                family.check_controlnet(folder[0], parts.config_of(folder), unet)
            elif part == "vae":
                family.check_vae(folder[0], parts.config_of(folder))

    def pipeline(self, safety_checker: bool) -> StableDiffusionControlNetPipeline:
        loaded = self._random | {"safety_checker": None, "feature_extractor": None}
        if self._layout:
            loaded["tokenizer"] = parts.load_tokenizer(self._layout)
            loaded["scheduler"] = parts.load_scheduler(self._layout)
        if safety_checker:
            own = self._layout and "safety_checker/config.json" in self._layout.files
            keeper = self._layout if self._layout and own else self._template("safety_checker")[0]
            self._plan["safety_checker"] = None, (keeper, "safety_checker")
            loaded["feature_extractor"] = parts.load_feature_extractor(keeper)
        for part, (file, folder) in self._plan.items():
            if file:
                network = parts.from_file(part, file, folder, self._dtype)
            else:
                network = parts.from_folder(part, folder, self._dtype)
            loaded[part] = network.to(self._device).eval().requires_grad_(False)
        pipe = StableDiffusionControlNetPipeline(**loaded, requires_safety_checker=False)
        pipe.set_progress_bar_config(disable=True)
        return pipe

    def _plan_base(self, base: Path | Repository) -> dict[str, Any]:
        """Plan the parts that the base has, and return its UNet's config."""
        if isinstance(base, Path):
            family.check_file(base, "checkpoint")
            file, self._layout = base, self._template("unet")[0]
        else:
            file, self._layout = None, base
        family.check_pipeline(self._layout)
        self._plan = {part: (file, (self._layout, part)) for part in ("unet", "text_encoder", "vae")}
        if not file and "controlnet/config.json" in self._layout.files:
            self._plan["controlnet"] = None, (self._layout, "controlnet")
        return self._layout.config("unet/config.json")

    def _template(self, part: str) -> parts.Folder:
        source = str(self._standard.controlnet if part == "controlnet" else self._standard.base)
        repository = self._locate(source)
        if isinstance(repository, Path):
            raise SdfastError(f"the parts of sd15 should be folders or hub ids, not the file {source}")
        return parts.folder_of(repository, part)

    def _locate(self, source: str) -> Path | Repository:
        return self._repositories.setdefault(source, locate(source))  # one listing for each repository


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
