"""The networks that only some requests need, loaded on first use: an IP-Adapter, and more ControlNets."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

import torch
from diffusers import ControlNetUnionModel

from sdfast.errors import SdfastError
from sdfast.inputs.controls import ControlInput
from sdfast.inputs.request import Request
from sdfast.models.catalog import Recipe, read_catalog
from sdfast.models.family import Family, family_by_text_width
from sdfast.models.parts import checks, differences
from sdfast.models.parts.ip_adapter import IpAdapter, load_ip_adapter
from sdfast.models.parts.networks import NetworkSource, without_progress_bars
from sdfast.models.pipeline import add_controlnet, controlnets
from sdfast.models.sources.folder import ModelFolder
from sdfast.models.sources.locations import Repository, locate


class Owner(Protocol):
    """What extras need to know of their model."""

    pipe: Any
    name: str
    controlnet_name: str
    folder: ModelFolder | None

    @property
    def family(self) -> Family: ...

    @property
    def device(self) -> torch.device: ...


@dataclass
class Extras:
    recipe: Recipe = field(default_factory=Recipe)  # the model's
    standard: Recipe | None = None  # its family's standard model, which has what the recipe leaves out
    adapter: IpAdapter | None = None
    _places: dict[tuple[str, int], int] = field(default_factory=dict)  # among the pipeline's ControlNets

    def lack(self, request: Request) -> bool:
        unloaded = any(key not in self._places for key in _keys(request.controls))
        return unloaded or (request.uses_reference and not self.adapter)

    def places(self, request: Request) -> list[int]:
        return [self._places[key] for key in _keys(request.controls)]

    def take_reference(self, model: Owner) -> bool:
        """Whether the model has an IP-Adapter of its own, or fits its family's."""
        fits = family_by_text_width(model.pipe.unet.config.cross_attention_dim) == model.family.name
        return fits or bool(self.recipe.ip_adapter or self.recipe.image_encoder)

    def load(self, model: Owner, request: Request) -> None:
        """All that a request needs. No picture may be under way."""
        standard = self.standard or read_catalog().recipe(model.family.key)
        with without_progress_bars():
            if request.uses_reference and not self.adapter:
                self.adapter = self._load_adapter(model, standard)
            for source, use in _keys(request.controls):
                if (source, use) not in self._places:
                    network = self._find_controlnet(model, source) or _load_controlnet(
                        model, source, standard
                    )
                    self._places[source, use] = add_controlnet(model.pipe, network)

    def _load_adapter(self, model: Owner, standard: Recipe) -> IpAdapter:
        unet, own = model.pipe.unet, self.recipe
        if not self.take_reference(model):
            raise SdfastError(
                f"{model.name} cannot take a reference: IP-Adapters are made for SD 1.5 and SDXL, and it is "
                "built otherwise. Leave the reference out, or choose another model"
            )
        sources = str(own.ip_adapter or standard.ip_adapter), str(own.image_encoder or standard.image_encoder)
        return load_ip_adapter(unet, *sources, model.device)

    def _find_controlnet(self, model: Owner, source: str) -> Any:
        """One network can read several maps. A pipeline's own go by their places, the scribble's being 0."""
        networks = controlnets(model.pipe)
        if source.isdecimal() and int(source) < len(networks):
            return networks[int(source)]
        if source in (model.controlnet_name, self.recipe.controlnet):
            return networks[0]
        return networks[self._places[source, 0]] if (source, 0) in self._places else None


def check_modes(pipe: Any, modes: dict[int, int | None]) -> None:
    """For the ControlNets of one picture, by their places."""
    networks = {place: controlnets(pipe)[place] for place in modes}
    if len({isinstance(network, ControlNetUnionModel) for network in networks.values()}) > 1:
        raise SdfastError(
            "a Union ControlNet cannot be used beside a plain one: give it the other map too, with a mode"
        )
    for place, network in networks.items():
        count, mode = len(getattr(network, "task_embedding", ())), modes[place]
        if not count and mode is not None:
            raise SdfastError("only a Union ControlNet takes a mode")
        if count and place and (mode is None or mode >= count):
            raise SdfastError(f"this Union ControlNet needs a mode from 0 to {count - 1}, such as mode=depth")


def _keys(controls: Sequence[ControlInput]) -> list[tuple[str, int]]:
    """Each one's model, and how many before it have the same."""
    sources = [control.model for control in controls]
    return [(source, sources[:index].count(source)) for index, source in enumerate(sources)]


def _load_controlnet(model: Owner, source: str, standard: Recipe) -> Any:
    found = locate(model.folder.resolve("ControlNet", source) if model.folder else source)
    if isinstance(found, Path):
        checks.check_file(found, "ControlNet", model.family)
        configs = locate(str(standard.controlnet))  # which a single file leaves out
        if not isinstance(configs, Repository):
            raise SdfastError(f"the ControlNet of {model.family.key} should be a folder or a hub id")
        network = NetworkSource("controlnet", configs, found)
    else:
        network = NetworkSource("controlnet", found)
    checks.check_controlnet(network, network.config, model.pipe.unet.config)
    loaded = network.load(model.device, model.pipe.unet.dtype)
    differences.complete(loaded, model.pipe.unet)
    return loaded
