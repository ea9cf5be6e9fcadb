"""What the presets of one model have in common: its networks, and the LoRAs that are in them now."""

from dataclasses import dataclass, field
from typing import Any

import torch

from sdfast.models.catalog import Recipe
from sdfast.models.lora import Adapters
from sdfast.models.parts.extras import Extras
from sdfast.models.pipeline import share_added_controlnets


@dataclass
class Shared:
    adapters: Adapters = field(default_factory=Adapters)
    _networks: dict[tuple[str, str | None], Any] = field(default_factory=dict)  # by role and source
    _extras: dict[str | None, tuple[Extras, Any]] = field(default_factory=dict)  # with their first pipeline

    def networks_for(self, recipe: Recipe) -> dict[str, Any]:
        """Those of a recipe's networks that are loaded already, by role."""
        known = self._networks.items()
        return {role: network for (role, source), network in known if source == _source(recipe, role)}

    def add(self, recipe: Recipe, pipe: Any, extras: Extras) -> Extras:
        """Takes in a preset's pipeline. Returns its extras: those of any earlier one with its ControlNet."""
        for role, part in pipe.components.items():
            if isinstance(part, torch.nn.Module):
                self._networks[role, _source(recipe, role)] = part
        extras, first = self._extras.setdefault(recipe.controlnet, (extras, pipe))
        share_added_controlnets(first, pipe)
        return extras


def _source(recipe: Recipe, role: str) -> str | None:
    """None for the base's own."""
    return {"controlnet": recipe.controlnet, "vae": recipe.vae}.get(role)
