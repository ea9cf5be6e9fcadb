"""Named models and presets: those in configs/, and a user's own file on top."""

import tomllib
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, ValidationError

from sdfast.errors import SdfastError
from sdfast.inputs.request import Request, RequestError
from sdfast.models.lora import split_weight
from sdfast.resources import resource


class Recipe(BaseModel):
    """The parts of a model, and the settings that suit it."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    extends: str | None = None
    base: str | None = None
    controlnet: str | None = None
    vae: str | None = None
    loras: tuple[str, ...] = ()
    defaults: dict[str, Any] = {}
    notice: str | None = None  # shown with every picture
    hint: str | None = None  # what the model knows, for someone about to write a prompt

    def then(self, other: "Recipe") -> "Recipe":
        """This recipe with the other's parts and settings in place of its own, and the LoRAs of both."""
        merged = {"loras": self.loras + other.loras, "defaults": self.defaults | other.defaults}
        return self.model_copy(update=other.model_dump(exclude_none=True) | merged)


class Catalog(BaseModel):
    """The contents of a config file, or of several merged."""

    model_config = ConfigDict(extra="forbid")

    version: Literal[1] = 1
    models: dict[str, Recipe] = {}
    presets: dict[str, Recipe] = {}

    def model(self, name: str) -> Recipe:
        """The model of that name, in any letter case; any other name is taken for a path or a hub id."""
        return _find(self.models, name) or Recipe(base=name)

    def preset(self, name: str) -> Recipe:
        if recipe := _find(self.presets, name):
            return recipe
        raise SdfastError(f"there is no preset {name!r}; there are {', '.join(self.presets)}")


def read_catalog(config: str | Path | None = None) -> Catalog:
    """The built-in models and presets, and those of the TOML file `config`."""
    catalog = Catalog()
    files = [resource("configs", "models.toml"), resource("configs", "presets.toml")]
    for file in [*files, Path(config).expanduser()] if config else files:
        try:
            _add(catalog, Catalog.model_validate(tomllib.loads(file.read_text("utf-8-sig"))), file.parent)
        except ValidationError as error:
            fault = error.errors()[0]
            reason = "unknown key" if fault["type"] == "extra_forbidden" else fault["msg"]
            raise SdfastError(f"{file}: {'.'.join(map(str, fault['loc']))}: {reason}") from None
        except OSError as error:
            raise SdfastError(f"cannot read {file}: {error.strerror}") from None
        except (ValueError, SdfastError) as error:
            raise SdfastError(f"{file}: {error}") from None
    return catalog


def _add(catalog: Catalog, new: Catalog, folder: Path) -> None:
    for known, added in ((catalog.models, new.models), (catalog.presets, new.presets)):
        for name, recipe in added.items():
            parent = _find(known, recipe.extends) if recipe.extends else Recipe()
            if parent is None:
                raise SdfastError(f"{name} extends {recipe.extends!r}, which is not defined before it")
            known[name] = parent.then(_anchor(recipe, folder))
            if known is catalog.models and not known[name].base:
                raise SdfastError(f"the model {name} needs a base")
            try:
                Request(**known[name].defaults | {"scribble": "unused"})
            except RequestError as error:
                raise SdfastError(f"the defaults of {name}: {error}") from None


def _find(recipes: dict[str, Recipe], name: str) -> Recipe | None:
    return {known.lower(): recipe for known, recipe in recipes.items()}.get(name.lower())


def _anchor(recipe: Recipe, folder: Path) -> Recipe:
    """Make the paths in a config file relative to that file."""

    def anchor(source: str) -> str:
        beside = folder.absolute() / source
        return str(beside) if Path(split_weight(str(beside))[0]).exists() else source

    parts = recipe.model_dump(include={"base", "controlnet", "vae"}, exclude_none=True)
    changes: dict[str, Any] = {key: anchor(source) for key, source in parts.items()}
    return recipe.model_copy(update=changes | {"loras": tuple(map(anchor, recipe.loras))})
