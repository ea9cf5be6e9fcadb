"""Puts a pipeline together from a recipe. Every part is found and checked before any weights are fetched."""

from functools import cache
from pathlib import Path
from typing import Any

import torch

from sdfast.errors import SdfastError
from sdfast.models import checks
from sdfast.models.catalog import Recipe
from sdfast.models.parts import NetworkSource, load_feature_extractor, load_scheduler, load_tokenizer
from sdfast.models.pipeline import make_pipeline
from sdfast.models.random import random_parts, random_taesd
from sdfast.models.sources import Repository, locate

_RANDOM = "random:"


class Assembly:
    """What the recipe's base lacks comes from `standard`: the ControlNet, the safety checker, and the
    configs and tokenizer that single files leave out.

    Random weights are drawn on `device`. All weights end up on `home`.
    """

    def __init__(
        self, recipe: Recipe, standard: Recipe, device: torch.device, home: torch.device, dtype: torch.dtype
    ) -> None:
        self._standard, self._home, self._dtype = standard, home, dtype
        self._locate = cache(locate)  # so that a repository is listed once
        self._ready: dict[str, Any] = {}
        self._to_load: dict[str, NetworkSource] = {}

        base = str(recipe.base)
        if base.startswith(_RANDOM):
            self._ready |= random_parts(base.removeprefix(_RANDOM), device, dtype, home)
            self._unet_config = self._ready["unet"].config
        else:
            self._add_base(self._locate(base))

        has_own = "controlnet" in self._ready | self._to_load
        self.controlnet = recipe.controlnet or (None if has_own else standard.controlnet)  # None: the base's
        if self.controlnet:
            self._add("controlnet", self.controlnet)
        if recipe.vae == f"{_RANDOM}taesd":
            self._ready["vae"] = random_taesd(device, dtype, home)
            self._to_load.pop("vae", None)
        elif recipe.vae:
            self._add("vae", recipe.vae)
        elif own := self._to_load.get("vae"):
            checks.check_has_vae(own.repository, own.file)
        for role, check in (("controlnet", checks.check_controlnet), ("vae", checks.check_vae)):
            if network := self._to_load.get(role):
                check(network, network.config, self._unet_config)

    def add_safety_checker(self) -> None:
        unet = self._to_load.get("unet")
        own = unet and unet.repository.has("safety_checker")
        keeper = unet.repository if unet and own else self._standard_repository("safety_checker")
        self._to_load["safety_checker"] = NetworkSource("safety_checker", keeper)
        self._ready["feature_extractor"] = load_feature_extractor(keeper)

    def load(self) -> Any:
        loaded = {role: network.load(self._dtype).to(self._home) for role, network in self._to_load.items()}
        return make_pipeline(self._ready | loaded)

    def _add_base(self, base: Path | Repository) -> None:
        file = None
        if isinstance(base, Path):
            checks.check_file(base, "checkpoint")
            file, base = base, self._standard_repository("unet")
        checks.check_pipeline(base)
        roles = ["unet", "text_encoder", "vae"] + ["controlnet"] * (not file and base.has("controlnet"))
        self._to_load |= {role: NetworkSource(role, base, file) for role in roles}
        self._ready |= {"tokenizer": load_tokenizer(base), "scheduler": load_scheduler(base)}
        self._unet_config = self._to_load["unet"].config

    def _add(self, role: str, source: str) -> None:
        found = self._locate(source)
        if isinstance(found, Repository):
            self._to_load[role] = NetworkSource(role, found)
            return
        checks.check_file(found, {"controlnet": "ControlNet", "vae": "VAE"}[role])
        own = self._to_load.get(role)
        configs = own.repository if own and own.config else self._standard_repository(role)
        self._to_load[role] = NetworkSource(role, configs, found)

    def _standard_repository(self, role: str) -> Repository:
        source = str(self._standard.controlnet if role == "controlnet" else self._standard.base)
        found = self._locate(source)
        if isinstance(found, Path):
            raise SdfastError(f"the parts of sd15 should be folders or hub ids, not the file {source}")
        return found
