"""Reads LoRA files in diffusers', PEFT's, kohya's and LyCORIS's formats.

diffusers' own loader skips layers that it does not recognise, and can fail with half of a LoRA in place.
Here a whole file is matched against the model first, so that it applies in full or not at all.
"""

import json
import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from peft.utils.other import get_pattern_key
from safetensors import safe_open

from sdfast.errors import SdfastError
from sdfast.models.family import Family, mismatch
from sdfast.models.lora.forms import ROLES, Misfit, Scaling, Update, split_layer
from sdfast.models.lora.names import NETWORKS, LayerNames, Place, family_of_lora
from sdfast.models.lora.shifts import Shifts
from sdfast.models.parts.checks import refuse_control_lora, tensor_shapes
from sdfast.models.sources.locations import locate, reading

BUNDLED = "bundle_emb."  # the start of the keys of embeddings that ship inside a LoRA

_ROLE = re.compile(rf"[._]({'|'.join(map(re.escape, ROLES))})(?:\.default)?(?:\.weight)?$")
_PEFT_WEIGHTS, _PEFT_SETTINGS = "adapter_model.safetensors", "adapter_config.json"


class Changes(NamedTuple):
    updates: dict[Place, Update]  # to matrices
    shifts: dict[Place, Shifts]


def split_weight(lora: str) -> tuple[str, float]:
    """The two halves of `FILE[:WEIGHT]`. A colon that no number follows is part of the path."""
    source, _, ending = lora.rpartition(":")
    try:
        weight = float(ending.replace(",", "."))
    except ValueError:
        return lora, 1.0
    if not math.isfinite(weight) or abs(weight) > 100:
        raise SdfastError(f"the weight of the LoRA {source} should be from -100 to 100, not {ending}")
    return (source, weight) if source else (lora, 1.0)


def fetch_lora(source: str) -> Path:
    """The file of a LoRA that is named by path, folder or hub id."""
    found = locate(source)
    if isinstance(found, Path):
        return found
    file = found.fetch_only_file()
    if _PEFT_SETTINGS in found.files:
        found.fetch([_PEFT_SETTINGS])
    return file


def read_changes(file: Path, names: LayerNames, layers: Mapping[Place, Any]) -> Changes:
    """What the file adds to each layer, on the device of that layer's weight."""
    changes = Changes({}, {})
    with reading(file), safe_open(file, "pt") as stored:
        settings = _peft_settings(file, stored.metadata() or {})
        for name, keys in _keys_by_layer(file, stored.keys()).items():
            try:
                if (place := names.find(name)) is None:
                    raise Misfit
                alpha, device = keys.pop("alpha", None), layers[place].weight.device
                scaling = Scaling(float(stored.get_tensor(alpha))) if alpha else _scaling(settings, *place)
                # Copied, since the file is only mapped into memory, and a trainer may write it again.
                tensors = {role: stored.get_tensor(key).to(device, copy=True) for role, key in keys.items()}
                update, shifts = split_layer(tensors, scaling, layers[place])
            except KeyError:
                raise SdfastError(f"{file} is damaged: half of the update to {name} is missing") from None
            except Misfit:
                raise _misfit(file, name, names.family) from None
            if not _is_finite(update, shifts):
                raise SdfastError(f"{file} is damaged: the update to {place[1]} is not finite")
            if update:
                changes.updates[place] = update
            if shifts:
                changes.shifts[place] = shifts
    if not any(changes):
        raise SdfastError(f"{file} is not a LoRA: it holds no weights")
    return changes


def settings_file(file: Path) -> Path | None:
    """PEFT writes a LoRA's alpha into a file beside it."""
    beside = file.with_name(_PEFT_SETTINGS)
    return beside if file.name == _PEFT_WEIGHTS and beside.is_file() else None


def _misfit(file: Path, layer: str, family: Family) -> SdfastError:
    its_family = family_of_lora(tensor_shapes(file))
    if its_family and its_family != family.name:
        return SdfastError(f"{file} {mismatch('LoRA', its_family, family)}")
    return SdfastError(f"{file} is a LoRA for a model of another build: {layer} does not fit this one")


def _keys_by_layer(file: Path, keys: list[str]) -> dict[str, dict[str, str]]:
    refuse_control_lora(file, keys)
    layers: dict[str, dict[str, str]] = {}
    for key in keys:
        if key.startswith(BUNDLED):
            continue
        if not (role := _ROLE.search(key)):
            raise SdfastError(f"{file} is not a LoRA, LoHa, LoKr or DoRA: it holds {key}")
        layers.setdefault(key[: role.start()], {})[ROLES[role[1]]] = key
    return layers


def _is_finite(update: Update | None, shifts: Shifts) -> bool:
    """The extremes show any NaN or infinity, in one pass and with no copy."""
    tensors = [*shifts.values(), *((update.up, update.down) if update else ())]
    extremes = [float(extreme) for tensor in tensors for extreme in tensor.aminmax()]
    return all(map(math.isfinite, [*extremes, update.alpha if update else 0]))


def _peft_settings(file: Path, header: Mapping[str, str]) -> dict[str, Any]:
    """By `network.name`, as diffusers stores them in the header. PEFT itself writes a file beside."""
    if beside := settings_file(file):
        settings = json.loads(beside.read_bytes())
        return {f"{network}.{name}": value for network in NETWORKS for name, value in settings.items()}
    return dict(json.loads(header.get("lora_adapter_metadata", "{}")))


def _scaling(settings: Mapping[str, Any], network: str, path: str) -> Scaling:
    def setting(patterns: str, *names: str) -> float | None:
        """Some trainers write numbers as text."""
        by_layer = settings.get(f"{network}.{patterns}") or {}
        usual = next((settings[key] for name in names if (key := f"{network}.{name}") in settings), None)
        value = by_layer.get(get_pattern_key(by_layer, path), usual)
        try:
            return None if value is None else float(value)
        except (TypeError, ValueError):
            raise ValueError(f"its {names[0]} should be a number, not {value!r}") from None

    alpha, rank = setting("alpha_pattern", "lora_alpha", "alpha"), setting("rank_pattern", "r")
    return Scaling(alpha, rank, str(settings.get(f"{network}.use_rslora")).lower() in ("true", "1"))
