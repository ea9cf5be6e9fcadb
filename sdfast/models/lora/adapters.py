"""Puts LoRAs into a pipeline as PEFT's own layers, touching only the layers that change.

PEFT's `inject_adapter_in_model` matches every module against every target, and diffusers can only unload all.
"""

import hashlib
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from peft import LoraConfig
from peft.tuners import lora
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import nn

from sdfast.models.lora.files import read_changes
from sdfast.models.lora.forms import Update
from sdfast.models.lora.layers import Builder, activate, without_adapters
from sdfast.models.lora.names import NETWORKS, LayerNames, Place
from sdfast.models.lora.shifts import Shifts, shift
from sdfast.models.sources.locations import reading


class Lora(NamedTuple):
    file: Path
    strength: float
    version: tuple[int, ...]  # of the file: it changes when that is rewritten


class Adapters:
    """The one record of a pipeline's LoRAs. Its own weights are never written to, so nothing drifts."""

    def __init__(self) -> None:
        self.applied: tuple[Lora, ...] = ()
        self.changes = Counter[str]()  # how often each network's LoRAs have changed, by its name
        self._sizes: dict[str, int] = {}  # how many layers each adapter was put into
        self._shifts: dict[str, dict[Place, Shifts]] = {}  # by adapter
        self._shifted: dict[Place, dict[str, float]] = {}  # the strengths of the adapters in each layer

    def identify(self, loras: Sequence[tuple[Path, float]]) -> tuple[Lora, ...]:
        """As their files are now. One that is applied stays so, even if its file has gone."""
        known = {each.file: each.version for each in self.applied}
        return tuple(
            Lora(file, strength, known[file] if file in known and not file.exists() else _version(file))
            for file, strength in loras
        )

    def apply(self, pipe: Any, loras: tuple[Lora, ...]) -> None:
        """Replaces all of the pipeline's adapters. If a file cannot be used, nothing changes."""
        networks = {name: network for name in NETWORKS if (network := getattr(pipe, name, None)) is not None}
        layers = {(name, path): layer for name in networks for path, layer in _layers(networks[name])}
        wanted: dict[str, Lora] = {}
        for each in loras:
            wanted[_name(each, wanted)] = each

        # Counted afresh, since diffusers' own methods may have unloaded, fused or disabled an adapter.
        working = Counter(name for layer in layers.values() for name in _working_adapters(layer))
        kept = {name for name in wanted if working[name] == self._sizes.get(name)}
        added = {}
        if len(kept) < len(wanted):
            names = LayerNames(layers, pipe.unet)
            bases = {place: getattr(layer, "base_layer", layer) for place, layer in layers.items()}
            read = {
                name: read_changes(wanted[name].file, names, bases) for name in wanted if name not in kept
            }
            added = {name: changes.updates for name, changes in read.items()}
            self._shifts |= {name: changes.shifts for name, changes in read.items()}

        configs = {
            part: {
                name: config for name, config in getattr(network, "peft_config", {}).items() if name in wanted
            }
            | {name: config for name in added if (config := _config(part, added[name]))}
            for part, network in networks.items()
        }
        builders = {name: Builder(name) for name in added}
        strengths = {name: each.strength for name, each in wanted.items()}
        changed = self._shift(layers, strengths)
        for (part, path), old in layers.items():
            before = _scales(old)
            spent = isinstance(old, BaseTunerLayer) and not _working_adapters(old)
            layer = old.get_base_layer() if spent else old
            for name, updates in added.items():
                if update := updates.get((part, path)):
                    layer = builders[name].add(layer, update)
            if isinstance(layer, lora.LoraLayer):
                activate(layer, strengths)
                layer = without_adapters(layer, [name for name in layer.lora_A if name not in wanted])
            if layer is not old:
                networks[part].set_submodule(path, layer)
            if layer is not old or _scales(layer) != before:
                changed.add(part)
        for part, network in networks.items():
            if configs[part]:
                network.peft_config = configs[part]  # where diffusers looks for adapters
            elif hasattr(network, "peft_config"):
                del network.peft_config
                network._hf_peft_config_loaded = None
        self._sizes = {name: working[name] if name in kept else len(added[name]) for name in wanted}
        self.applied = loras
        self.changes.update(changed)

    def _shift(self, layers: Mapping[Place, Any], strengths: Mapping[str, float]) -> set[str]:
        """Updates norms and biases. Returns the names of the networks that have changed."""
        self._shifts = {name: self._shifts[name] for name in strengths}
        wanted: dict[Place, dict[str, float]] = {}
        for name, shifts in self._shifts.items():
            for place in shifts:
                wanted.setdefault(place, {})[name] = strengths[name]
        stale = [place for place in wanted | self._shifted if wanted.get(place) != self._shifted.get(place)]
        for place in stale:
            terms = [(self._shifts[name][place], each) for name, each in wanted.get(place, {}).items()]
            shift(getattr(layers[place], "base_layer", layers[place]), terms)
        self._shifted = wanted
        return {network for network, _ in stale}


def _version(file: Path) -> tuple[int, ...]:
    with reading(file):
        status = file.stat()
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _name(of: Lora, taken: Mapping[str, Any]) -> str:
    """A name that lasts as long as the file's contents, so that a new strength needs no reading."""
    stem, version = re.sub(r"\W", "_", of.file.stem), repr((of.file.absolute(), of.version))
    name = f"lora_{stem}_{hashlib.sha256(version.encode()).hexdigest()[:8]}"
    while name in taken:
        name += "_"
    return name


def _scales(layer: Any) -> dict[str, float]:
    return {name: layer.scaling[name] for name in _working_adapters(layer) if name in layer.active_adapters}


def _layers(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Every layer that a LoRA could change, by its path."""
    for name, child in module.named_children():
        if isinstance(child, nn.Linear | nn.Conv2d | nn.GroupNorm | nn.LayerNorm | BaseTunerLayer):
            yield prefix + name, child
        else:
            yield from _layers(child, f"{prefix}{name}.")


def _working_adapters(layer: Any) -> list[str]:
    works = isinstance(layer, lora.LoraLayer) and not layer.merged and not layer.disable_adapters
    return list(layer.lora_A) if works else []


def _config(network: str, updates: Mapping[Place, Update]) -> LoraConfig | None:
    own = {path: update for (owner, path), update in updates.items() if owner == network}
    if not own:
        return None
    ((rank, alpha), _), *_ = Counter((update.rank, update.alpha) for update in own.values()).most_common(1)
    return LoraConfig(
        r=rank,
        lora_alpha=alpha,
        rank_pattern={f"^{path}": update.rank for path, update in own.items() if update.rank != rank},
        alpha_pattern={f"^{path}": update.alpha for path, update in own.items() if update.alpha != alpha},
        target_modules=list(own),
    )
