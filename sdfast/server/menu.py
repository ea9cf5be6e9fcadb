"""What visitors may name. A name is looked up here, and is never taken for a path or a hub id."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from sdfast.models.lora import split_weight
from sdfast.models.sources.folder import ModelFolder
from sdfast.models.sources.locations import label
from sdfast.server import limits
from sdfast.server.failures import invalid
from sdfast.server.orders import Lora, Order

_MOST_SUGGESTED = 10
_LABELLED_LORA = re.compile(r"(.+?:[-+.\de]+)(?:, |$)")  # a name may hold commas


class Files(NamedTuple):
    """What an order's names stand for."""

    loras: tuple[str, ...]  # each `FILE:WEIGHT`
    controlnets: dict[str, str]  # by name


@dataclass
class Menu:
    configured: list[str]  # models
    presets: Mapping[str, str | None]  # with the key of its family, if a preset suits only one
    folder: ModelFolder | None = None
    own_loras: Callable[[str, str | None], Sequence[str]] = lambda model, preset: ()  # which are not picked
    checkpoints: dict[str, Path] = field(default_factory=dict, init=False)
    loras: dict[str, Path] = field(default_factory=dict, init=False)
    controlnets: dict[str, Path] = field(default_factory=dict, init=False)
    vaes: dict[str, Path] = field(default_factory=dict, init=False)

    def __post_init__(self) -> None:
        self.refresh()

    def refresh(self) -> None:
        """Find the files that have come or gone. A configured model hides a file of its name."""
        if self.folder:
            taken = {name.lower() for name in self.configured}
            files = self.folder.files("checkpoint")
            self.checkpoints = {name: path for name, path in files.items() if name.lower() not in taken}
            self.loras, self.controlnets = self.folder.files("LoRA"), self.folder.files("ControlNet")
            self.vaes = self.folder.files("VAE")

    @property
    def models(self) -> list[str]:
        return [*self.configured, *self.checkpoints]

    def paths(self) -> list[Path]:
        """Of all the folder's files that a load may read."""
        return [
            path
            for files in (self.checkpoints, self.loras, self.controlnets, self.vaes)
            for path in files.values()
        ]

    def presets_for(self, family: str) -> list[str]:
        return [name for name, only in self.presets.items() if only in (None, family)]

    def check(self, order: Order) -> None:
        lists: dict[str, Collection[str]] = {
            "model": self.models,
            "preset": self.presets,
            "ControlNet": self.controlnets,
            "VAE": self.vaes,
        }
        for kind, offered in lists.items():
            if name := getattr(order, kind.lower()):
                _require(kind.lower(), kind, name, list(offered))

    def parts(self, controlnet: str | None, vae: str | None) -> dict[str, str]:
        """The files of those that are named, as options of `Engine.load`."""
        named = {"controlnet": (controlnet, self.controlnets), "vae": (vae, self.vaes)}
        return {part: str(files[name]) for part, (name, files) in named.items() if name}

    def recognise_parts(self, labels: Mapping[str, str]) -> dict[str, str | None]:
        """The folder's ControlNet and VAE that a picture's labels name. Others are its model's own."""
        kinds = {"ControlNet": self.controlnets, "VAE": self.vaes}
        return {kind.lower(): _by_label(labels.get(kind, ""), files) for kind, files in kinds.items()}

    def files(self, order: Order) -> Files:
        controlnets = self.controlnets
        for control in order.controls:
            _require("controls", "ControlNet", control.model, list(controlnets))
        named = {control.model: str(controlnets[control.model]) for control in order.controls}
        return Files(self.lora_files(order.loras), named)

    def lora_files(self, picked: Sequence[Lora]) -> tuple[str, ...]:
        """Each as `FILE:WEIGHT`."""
        if len(picked) > limits.LORAS:
            raise invalid("loras", f"choose at most {limits.LORAS} LoRAs")
        files = self.loras
        for lora in picked:
            if lora.name not in files:
                raise invalid("loras", f"this server has no LoRA {lora.name[:200]!r}: remove it")
            if abs(lora.strength) > (most := limits.LORA_STRENGTH):
                raise invalid("loras", f"a LoRA's strength should be from {-most} to {most}")
        return tuple(f"{files[lora.name]}:{lora.strength}" for lora in picked if lora.strength)

    def recognise(self, labels: Mapping[str, str]) -> tuple[str | None, list[dict[str, Any]], list[str]]:
        """The model and the picked LoRAs that a picture's labels name, and notices of missing LoRAs."""
        model = labels.get("Model")
        model = model and (_by_label(model, self.models) or model)
        own = self.own_loras(model, labels.get("Preset")) if model else ()
        fixed = [label(split_weight(lora)[0]) for lora in own]
        picked, missing = [], []
        for name, strength in map(split_weight, _LABELLED_LORA.findall(labels.get("LoRAs", "")[:2000])):
            if name in fixed:
                fixed.remove(name)
            elif listed := _by_label(name, self.loras):
                picked.append({"name": listed, "strength": strength})
            else:
                missing.append(name)
        return model, picked, [f"This server has no LoRA {', '.join(missing)}."] if missing else []


def _require(field: str, kind: str, name: str, offered: list[str]) -> None:
    if name not in offered:
        names = ", ".join(offered[:_MOST_SUGGESTED]) + ", ..." * (len(offered) > _MOST_SUGGESTED)
        advice = f"choose from {names}" if offered else "it has none"
        raise invalid(field, f"this server has no such {kind}: {advice}")


def _by_label(name: str, listed: Collection[str]) -> str | None:
    """A label leaves out a file's folders, so it may fit several."""
    matches = [name] if name in listed else [other for other in listed if other.endswith(f"/{name}")]
    return matches[0] if len(matches) == 1 else None
