"""Named models and presets: those in configs/, and a user's own file on top."""

import difflib
import os
import re
import tomllib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal, Self, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError, field_validator

from sdfast.errors import SdfastError
from sdfast.inputs.files.text import read_text
from sdfast.inputs.request import Request
from sdfast.models.lora import split_weight
from sdfast.models.prediction import checked_prediction
from sdfast.resources import resource

_USE_SLASHES = r"in double quotes a backslash starts an escape: write a path as 'C:\models' or with /"
_TOML_TRAPS = {
    r'"[^"]*\\': _USE_SLASHES,
    "[\u2018\u2019\u201c\u201d]": "replace the curly quotes by straight ones",
    "\u00a0": "replace the no-break spaces by ordinary ones",
}


class Preset(BaseModel):
    """Parts and settings to put on top of a model."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    extends: str | None = None
    controlnet: str | None = None
    vae: str | None = None
    loras: tuple[str, ...] = ()
    defaults: dict[str, Any] = {}  # for the fields that a Request leaves unset
    notice: str | None = None  # shown with every picture
    hint: str | None = None  # what the model knows, for someone about to write a prompt
    family: Literal["sd15", "sdxl"] | None = None  # if it suits only one
    sdxl: "Preset | None" = None  # what stands in its place on an SDXL model

    def for_family(self, key: str | None) -> "Preset":
        return self.sdxl if self.sdxl and key == "sdxl" else self

    def then(self, other: "Preset") -> Self:
        """A copy with the other's parts in place of its own, and the LoRAs, defaults and presets of both."""
        changes = {key: value for key, value in other if value is not None}
        for key, value in changes.items():
            if isinstance(value, tuple | dict):
                own = getattr(self, key)
                changes[key] = own + value if isinstance(value, tuple) else own | value
        if self.sdxl or other.sdxl:
            changes["sdxl"] = (self.sdxl or self).then(other.sdxl or other)
        return self.model_copy(update=changes)

    @field_validator("base", "controlnet", "vae", "loras", "ip_adapter", "image_encoder", check_fields=False)
    @classmethod
    def _check_sources(cls, sources: Any) -> Any:
        if re.search(r"[\b\t\n\f\r]", "".join(sources or ())):  # "models\new" is valid TOML
            raise ValueError(f"{sources!r} holds a control character: {_USE_SLASHES}")
        return sources

    @field_validator("defaults")
    @classmethod
    def _check_defaults(cls, defaults: dict[str, Any]) -> dict[str, Any]:
        request = Request(**defaults | {"scribble": "unused"})
        return {name: getattr(request, name) for name in defaults if name != "scribble"}


class Recipe(Preset):
    """The parts of a model, and the settings that suit it."""

    base: str | None = None
    ip_adapter: str | None = None  # for a reference. Unset, these two are the family's standard model's
    image_encoder: str | None = None
    prediction: str | None = None  # unset, the model's files tell
    sdxl: None = None
    presets: dict[str, Preset] = {}  # for this model, these replace the presets of the same names

    @field_validator("prediction")
    @classmethod
    def _check_prediction(cls, prediction: str | None) -> str | None:
        return None if prediction is None else checked_prediction(prediction)


Entry = TypeVar("Entry", bound=Preset)


class _File(BaseModel):
    """A config file, before its entries are checked."""

    model_config = ConfigDict(extra="forbid")

    version: Literal[1] = 1
    models: dict[str, Any] = {}
    presets: dict[str, Any] = {}

    @field_validator("version", mode="before")
    @classmethod
    def _unquote_version(cls, version: Any) -> Any:
        return 1 if version == "1" else version


class Catalog(BaseModel):
    """The contents of several config files, merged. A faulty entry is refused only when it is asked for."""

    version: Literal[1] = 1
    models: dict[str, Recipe] = {}
    presets: dict[str, Preset] = {}
    faults: dict[str, str] = {}  # by the entry's place, as in `models.mine`, in lower case

    def recipe(self, model: str, preset: str | None = None, family: str | None = None) -> Recipe:
        """A model under a preset, in any letter case. Another name is taken for a path or a hub id.

        `family` is the key of the model's, for one whose entry does not give it.
        """
        self.require_sound("models", model)
        recipe = _find(self.models, model)
        if recipe is None:
            if re.fullmatch(r"[\w-]*", model) and not os.path.exists(model):
                close = " or ".join(difflib.get_close_matches(model, self.models, n=1) or self.models)
                raise SdfastError(f"there is no model {model!r}: give a hub id, a path, or {close}")
            recipe = Recipe(base=model)
        if not preset:
            return recipe
        chosen = _find(recipe.presets, preset) or self.preset(preset)
        return recipe.then(chosen.for_family(family or recipe.family).model_copy(update={"sdxl": None}))

    def preset(self, name: str) -> Preset:
        self.require_sound("presets", name)
        if preset := _find(self.presets, name):
            return preset
        raise SdfastError(f"there is no preset {name!r}; there are {', '.join(self.presets)}")

    def standard(self, family: str) -> Recipe:
        """The model that lends others what they lack. The built-in one stands in for a faulty entry."""
        recipe = _find(self.models, family)
        assert recipe
        return recipe

    def require_sound(self, section: str, name: str) -> None:
        if fault := self.faults.get(f"{section}.{name.lower()}"):
            raise SdfastError(fault)

    def _take(self, section: str, name: str, fields: Any, file: Path) -> None:
        kind: Any = Recipe if section == "models" else Preset
        known, place = getattr(self, section), f"{section}.{name}"
        try:
            with _explained(file, place):
                entry = kind.model_validate(fields)
                if entry.extends and f"{section}.{entry.extends.lower()}" in self.faults:
                    raise SdfastError(f"{name} extends {entry.extends}, which is faulty")
                entry = _extended(known, name, entry, file.parent)
                if isinstance(entry, Recipe) and not entry.base:
                    raise SdfastError(f"the model {name} needs a base, or a model that it extends")
                known[name] = entry
        except SdfastError as error:
            self.faults[place.lower()] = str(error)


def read_catalog(config: str | Path | None = None) -> Catalog:
    """The built-in models and presets, and those of the TOML file `config`."""
    catalog = Catalog()
    files = [resource("configs", "models.toml"), resource("configs", "presets.toml")]
    for file in [*files, Path(config).expanduser()] if config else files:
        with _explained(file):
            added = _File.model_validate(_parse_toml(read_text(file)))
        for section in ("presets", "models"):
            for name, fields in getattr(added, section).items():
                catalog._take(section, name, fields, file)
    return catalog


@contextmanager
def _explained(file: Path, *within: str) -> Iterator[None]:
    try:
        yield
    except ValidationError as error:
        fault = error.errors()[0]
        reason = "unknown key" if fault["type"] == "extra_forbidden" else fault["msg"]
        place = ".".join([*within, *map(str, fault["loc"])])
        raise SdfastError(f"{file}: {place}: {reason.removeprefix('Value error, ')}") from None
    except OSError as error:
        raise SdfastError(f"cannot read {file}: {error.strerror}") from None
    except (ValueError, SdfastError) as error:
        raise SdfastError(f"{file}: {error}") from None


def _parse_toml(text: str) -> dict[str, Any]:
    """tomllib says where a fault is. This adds why, if the line holds one of the usual causes."""
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        place = re.search(r"at line (\d+)", str(error))
        line = text.split("\n")[int(place[1]) - 1] if place else text.rstrip().rpartition("\n")[2]
        causes = [cause for trap, cause in _TOML_TRAPS.items() if re.search(trap, line)]
        raise SdfastError(": ".join([str(error), *causes[:1]])) from None


def _extended(known: dict[str, Entry], name: str, entry: Entry, folder: Path) -> Entry:
    parent = _find(known, entry.extends) if entry.extends else type(entry)()
    if parent is None:
        raise SdfastError(f"{name} extends {entry.extends!r}, which is not defined before it")
    return parent.then(_anchor(entry, folder))


def _find(entries: dict[str, Entry], name: str) -> Entry | None:
    return {known.lower(): entry for known, entry in entries.items()}.get(name.lower())


def _anchor(entry: Entry, folder: Path) -> Entry:
    """Make the paths in a config file relative to that file."""

    def anchor(source: str) -> str:
        beside = os.path.abspath(folder / source)
        return beside if os.path.exists(split_weight(beside)[0]) else source

    parts = entry.model_dump(
        include={"base", "controlnet", "vae", "ip_adapter", "image_encoder"}, exclude_none=True
    )
    changes: dict[str, Any] = {key: anchor(source) for key, source in parts.items()}
    if entry.sdxl:
        changes["sdxl"] = _anchor(entry.sdxl, folder)
    if isinstance(entry, Recipe):
        presets = changes["presets"] = {}
        for name, preset in entry.presets.items():
            presets[name] = _extended(presets, name, preset, folder)
    return entry.model_copy(update=changes | {"loras": tuple(map(anchor, entry.loras))})
