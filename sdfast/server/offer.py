"""From the command line's flags to the models that a server offers."""

from pathlib import Path
from typing import Any

from sdfast.engine import Engine
from sdfast.errors import SdfastError, about
from sdfast.models import ModelFolder, read_catalog
from sdfast.models.catalog import Catalog
from sdfast.models.family import FAMILIES
from sdfast.models.lora import split_weight
from sdfast.models.sources.locations import label
from sdfast.server import log
from sdfast.server.menu import Menu
from sdfast.server.model_cache import ModelCache, ModelChoice

_OWN_PARTS = ("controlnet", "vae", "loras", "prediction")  # the options that only the first model gets


def offer_models(name: str | None = None, *, fall_back: bool = False, **options: Any) -> ModelCache:
    """The configured models and the folder's, with this one first. The options are those of `Engine.load`.

    With `fall_back`, the built-in model stands in if none was asked for and the default cannot be had.
    """
    catalog = read_catalog(options.get("config"))
    for fault in catalog.faults.values():
        log.note(fault)
    folder = ModelFolder(options["models"]) if options.get("models") else None
    source, preset = name or "sd15", options.pop("preset", None)
    first = _listed_name(source, catalog, folder)
    if name:
        catalog.require_sound("models", name)
    if preset:
        catalog.preset(preset)
    common = {key: value for key, value in options.items() if key not in _OWN_PARTS}

    def load(choice: ModelChoice) -> Engine:
        own = choice.model == first
        model = source if own else str(menu.checkpoints.get(choice.model, choice.model))
        given: dict[str, Any] = (options if own else common) | menu.parts(choice.controlnet, choice.vae)
        with about(*_sources(catalog, model, given), *menu.paths()):
            engine = Engine.load(model, preset=choice.preset, beside=cache.lender(choice), **given)
        loaded = engine.model  # the LoRAs of the options stay, whatever a visitor picks
        loaded.own_loras, loaded.loras = loaded.own_loras + loaded.loras, ()
        return engine

    def own_loras(model: str, preset: str | None) -> list[str]:
        """In either family, since only its tensors may tell, and a picture's label is no path to look at."""
        preset, listed = preset if preset in menu.presets else None, model in catalog.models
        try:
            recipes = [catalog.recipe(model if listed else family, preset, family) for family in FAMILIES]
        except SdfastError:  # a faulty entry of the config
            recipes = []
        loras = dict.fromkeys(lora for recipe in recipes for lora in recipe.loras)
        return [*loras, *((options.get("loras") or ()) if model == first else ())]

    presets = {known.lower(): each.family for known, each in catalog.presets.items()}
    menu = Menu(list(dict.fromkeys([first, *catalog.models])), presets, folder, own_loras)
    low_memory = bool(options.get("low_memory"))
    cache = ModelCache(
        load,
        menu,
        first=ModelChoice(first, preset and preset.lower()),
        fall_back=fall_back and not (name or any(map(options.get, _OWN_PARTS))),
        room=1 if low_memory else ModelCache.room,
        shares=not low_memory,
    )
    return cache


def _listed_name(source: str, catalog: Catalog, folder: ModelFolder | None) -> str:
    name = {known.lower(): known for known in catalog.models}.get(source.lower())
    if folder and not name:
        file = Path(folder.resolve("checkpoint", source)).absolute()
        name = {path: listed for listed, path in folder.files("checkpoint").items()}.get(file)
    return name or label(source)


def _sources(catalog: Catalog, model: str, options: dict[str, Any]) -> list[str]:
    """Every path and hub id that a load may read outside the model folder."""
    named = [model, *(options.get(key) for key in ("controlnet", "vae", "config", "models"))]
    loras = [*(options.get("loras") or ())]
    recipes = list(catalog.models.values())
    presets = [*catalog.presets.values(), *(each for recipe in recipes for each in recipe.presets.values())]
    for entry in [*recipes, *presets, *(each.sdxl for each in presets if each.sdxl)]:
        named += [getattr(entry, key, None) for key in ("base", "controlnet", "vae")]
        loras += entry.loras
    return [str(each) for each in named if each] + [split_weight(str(lora))[0] for lora in loras]
