"""Puts a pipeline together from a recipe. Every part is found and checked before any weights are fetched."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch

from sdfast.errors import SdfastError
from sdfast.models.catalog import Recipe
from sdfast.models.family import Family
from sdfast.models.parts import checks, differences, latent_spaces
from sdfast.models.parts.networks import NetworkSource, load_feature_extractor, load_scheduler, load_tokenizer
from sdfast.models.pipeline import make_pipeline
from sdfast.models.random.architectures import find_architecture
from sdfast.models.random.weights import random_parts, random_taesd, random_union
from sdfast.models.residence import HOST, home_of
from sdfast.models.sources.hashes import file_hash
from sdfast.models.sources.locations import DownloadError, Repository, locate

_RANDOM = "random:"
_ZEROS = "force_zeros_for_empty_prompt"


@dataclass(frozen=True)
class Base:
    """A model's main part, found and checked."""

    place: Path | Repository | str  # a file, a diffusers pipeline, or the name of a random architecture
    family: Family

    @classmethod
    def find(cls, source: str) -> Self:
        if source.startswith(_RANDOM):
            name = source.removeprefix(_RANDOM)
            return cls(name, find_architecture(name).family)
        found = locate(source)
        family = (
            checks.check_file(found, "checkpoint")
            if isinstance(found, Path)
            else checks.check_pipeline(found)
        )
        assert family is not None
        return cls(found, family)


class Assembly:
    """What the base lacks comes from `standard`, its family's standard model: the ControlNet, and the configs
    and tokenizers that single files leave out.

    Random weights are drawn on `device`. The `loaded` networks, by role, are taken as they are.
    """

    def __init__(
        self,
        base: Base,
        recipe: Recipe,
        standard: Recipe,
        device: torch.device,
        dtype: torch.dtype,
        loaded: dict[str, Any],
    ) -> None:
        self._family, self._standard, self._device, self._dtype = base.family, standard, device, dtype
        home = home_of(device)
        self._located: dict[str | None, Path | Repository] = {}  # so that a repository is listed once
        self._ready: dict[str, Any] = {}
        self._to_load: dict[str, NetworkSource] = {}
        self._loaded = loaded
        self.prediction: str | None = None  # if it is another than the model's own files mark

        if isinstance(base.place, str):
            self._ready |= random_parts(base.place, device, dtype, home, without=loaded)
            self._unet_config = self._ready["unet"].config
            if recipe.prediction:
                raise SdfastError("random weights take no prediction: leave it out")
        else:
            self._located[recipe.base] = base.place
            self._add_base(base.place, recipe.prediction)
        self._own_vae = self._to_load.get("vae")

        has_own = "controlnet" in self._ready | self._to_load
        self.controlnet = recipe.controlnet or (None if has_own else standard.controlnet)  # None: the base's
        if self.controlnet == f"{_RANDOM}union" and isinstance(base.place, str):
            self._ready["controlnet"] = loaded.get("controlnet") or random_union(
                base.place, device, dtype, home
            )
        elif self.controlnet:
            self._add("controlnet", self.controlnet)
        if recipe.vae == f"{_RANDOM}taesd":
            self._ready["vae"] = random_taesd(device, dtype, home)
            self._to_load.pop("vae", None)
        elif recipe.vae:
            self._add("vae", recipe.vae)
        elif own := self._to_load.get("vae"):
            checks.check_has_vae(own.repository, own.file, base.family)
        for role, check in (("controlnet", checks.check_controlnet), ("vae", checks.check_vae)):
            if network := self._to_load.get(role):
                check(network, network.config, self._unet_config)

    def add_safety_checker(self, lender: Recipe) -> None:
        """The model's own, or else the lender's."""
        unet = self._to_load.get("unet")
        own = unet and unet.repository.has("safety_checker")
        keeper = unet.repository if unet and own else self._repository(str(lender.base))
        self._to_load["safety_checker"] = NetworkSource("safety_checker", keeper)
        try:
            self._ready["feature_extractor"] = load_feature_extractor(keeper)
            keeper.fetch_weights("safety_checker", half=self._dtype == torch.float16)
        except DownloadError as error:  # here, so that the model is not blamed for it
            raise SdfastError(f"the safety checker is not on this machine, and sdfast {error}") from None

    def load(self) -> Any:
        lacking = {role: network for role, network in self._to_load.items() if role not in self._loaded}
        new = {role: network.load(self._device, self._dtype) for role, network in lacking.items()}
        pipe = make_pipeline(self._ready | new | self._loaded)
        if "controlnet" in new:
            differences.complete(new["controlnet"], pipe.unet)
        if "vae" in new:
            self._check_latents(lacking["vae"], new["vae"])
        return pipe

    @property
    def hashes(self) -> dict[str, str]:
        """Of the single files, under the keys and in the form that AUTOMATIC1111 writes."""
        unet, vae = self._to_load.get("unet"), self._to_load.get("vae")
        parts = {"Model hash": unet, "VAE hash": None if vae is self._own_vae else vae}
        return {key: file_hash(part.file)[:10] for key, part in parts.items() if part and part.file}

    def _check_latents(self, source: NetworkSource, vae: Any) -> None:
        """Against the model's own VAE. What the hub says of a family is believed, to save that download."""
        believed = (
            source.repository.on_hub and not source.file and checks.family_of_vae(source, source.config)
        )
        if believed or self._own_vae in (None, source):
            return
        if (own := self._load_own_vae()) and latent_spaces.disagree(vae, own):
            raise SdfastError(
                f"{source} is another family's VAE, and would give wrong colours: its latents are not "
                f"those of this {self._family.name} model"
            )

    def _load_own_vae(self) -> Any:
        """Or else the standard model's, if that can be had."""
        assert self._own_vae
        with suppress(SdfastError):
            return self._own_vae.load(HOST, torch.float32)
        with suppress(SdfastError):
            return NetworkSource("vae", self._standard_repository("vae")).load(HOST, torch.float32)
        return None

    def _add_base(self, base: Path | Repository, prediction: str | None) -> None:
        file = None
        if isinstance(base, Path):
            file, base = base, self._standard_repository("unet")
            checks.check_pipeline(base)
        roles = ["unet", *self._family.text_encoders, "vae"]
        roles += ["controlnet"] * (not file and base.has("controlnet"))
        self._to_load |= {role: NetworkSource(role, base, file) for role in roles}
        self._ready |= {name: load_tokenizer(base, name) for name in self._family.tokenizers}
        self._ready["scheduler"], self.prediction = load_scheduler(base, file, prediction)
        self._ready[_ZEROS] = base.config("model_index.json").get(_ZEROS, True)
        self._unet_config = self._to_load["unet"].config

    def _add(self, role: str, source: str) -> None:
        found = self._locate(source)
        if isinstance(found, Repository):
            self._to_load[role] = NetworkSource(role, found)
            return
        checks.check_file(found, {"controlnet": "ControlNet", "vae": "VAE"}[role], self._family)
        own = self._to_load.get(role)
        configs = own.repository if own and own.config else self._standard_repository(role)
        self._to_load[role] = NetworkSource(role, configs, found)

    def _standard_repository(self, role: str) -> Repository:
        return self._repository(
            str(self._standard.controlnet if role == "controlnet" else self._standard.base)
        )

    def _locate(self, source: str) -> Path | Repository:
        if source not in self._located:
            self._located[source] = locate(source)
        return self._located[source]

    def _repository(self, source: str) -> Repository:
        found = self._locate(source)
        if isinstance(found, Path):
            raise SdfastError(
                f"the parts of sd15 and sdxl should be folders or hub ids, not the file {source}"
            )
        return found
