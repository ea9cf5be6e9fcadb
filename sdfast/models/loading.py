"""From a model's name to a stock pipeline."""

from collections.abc import Sequence
from functools import cache
from pathlib import Path

import torch

from sdfast.errors import SdfastError
from sdfast.models.catalog import Catalog, Recipe, read_catalog
from sdfast.models.devices.choice import choose_device, choose_dtype, device_notices, indexed
from sdfast.models.family import FAMILIES, Family
from sdfast.models.lora import fetch_lora, split_weight
from sdfast.models.model import Model
from sdfast.models.parts.assembly import Assembly, Base
from sdfast.models.parts.embeddings import add_embeddings
from sdfast.models.parts.extras import Extras
from sdfast.models.parts.networks import without_progress_bars
from sdfast.models.prediction import checked_prediction
from sdfast.models.shared import Shared
from sdfast.models.sources.folder import Kind, ModelFolder
from sdfast.models.sources.locations import DownloadError, label

DEFAULT_MODEL = "sd15"


def load_model(
    name: str | Path = DEFAULT_MODEL,
    *,
    preset: str | None = None,
    controlnet: str | Path | None = None,
    vae: str | Path | None = None,
    loras: Sequence[str | Path] = (),
    config: str | Path | None = None,
    models: str | Path | None = None,
    device: str | torch.device | None = None,
    dtype: str | torch.dtype | None = None,
    low_memory: bool = False,
    safety_checker: bool = False,
    prediction: str | None = None,
    beside: Model | None = None,
) -> Model:
    """Load a model by name, hub id, diffusers folder or .safetensors file. docs/models.md has the options.

    `beside` was loaded with the same options but for the preset, and lends its networks. It must be idle.
    """
    name, catalog = str(name), read_catalog(config)
    folder = ModelFolder(models) if models else None

    def resolve(kind: Kind, source: str | Path | None) -> str | None:
        return (folder.resolve(kind, str(source)) if folder else str(source)) if source else None

    if name.lower() not in map(str.lower, catalog.models):
        name = resolve("checkpoint", name) or name
    given = {"controlnet": resolve("ControlNet", controlnet), "vae": resolve("VAE", vae)}
    given["prediction"] = prediction and checked_prediction(prediction)
    parts = {role: source for role, source in given.items() if source}
    source = str(catalog.recipe(name, preset).base)
    device = choose_device(device)
    dtype = choose_dtype(dtype, device)
    shared = beside.shared if beside else Shared()

    @cache  # so that changing LoRAs does not ask the hub again
    def fetch(source: str) -> Path:
        return fetch_lora(resolve("LoRA", source) or source)

    try:
        base = Base.find(source)
        recipe = catalog.recipe(name, preset, base.family.key).model_copy(update=parts)
        _check_family(catalog.recipe(name), f"the entry of {name}", name, base.family)
        _check_family(recipe, f"the preset {preset}", name, base.family)
        standard = catalog.standard(base.family.key)
        assembly = Assembly(base, recipe, standard, device, dtype, shared.networks_for(recipe))
        # Before the weights, since a mistyped name should not cost a model's download.
        lora_files = [fetch(split_weight(lora)[0]) for lora in (*map(str, loras), *recipe.loras)]
        if safety_checker:
            assembly.add_safety_checker(catalog.standard(DEFAULT_MODEL))
        with without_progress_bars():
            pipe = assembly.load()
    except DownloadError as error:
        raise _with_advice(error, name, source, catalog) from None

    model = Model(
        pipe,
        name=label(name),
        defaults=dict(recipe.defaults),
        notices=([recipe.notice] if recipe.notice else []) + device_notices(device),
        controlnet_name=label(assembly.controlnet or name),
        low_memory=low_memory,
        preset=preset and preset.lower(),
        vae_name=recipe.vae and label(recipe.vae),
        own_loras=recipe.loras,
        hint=recipe.hint,
        prediction=assembly.prediction,
        hashes=assembly.hashes,
        folder=folder,
        extras=shared.add(recipe, pipe, Extras(recipe, standard)),
        _fetch_lora=fetch,
    )
    model.shared, model.device = shared, indexed(device)
    if loras or recipe.loras:
        model.set_loras(loras)
    model.embeddings = add_embeddings(pipe, folder.embeddings() if folder else {}, lora_files)
    return model


def _check_family(recipe: Recipe, what: str, name: str, family: Family) -> None:
    if recipe.family not in (None, family.key):
        wanted = FAMILIES[str(recipe.family)].name
        raise SdfastError(f"{what} is for {wanted} models, but {label(name)} is of the {family.name} family")


def _with_advice(error: DownloadError, name: str, base: str, catalog: Catalog) -> SdfastError:
    """Says why a standard model's files were needed. Another name may be a mistyped folder's."""
    for key in FAMILIES:
        standard = catalog.standard(key)
        if error.repository in (standard.base, standard.controlnet, standard.vae):
            borrowing = "" if base == standard.base else f"{name} takes what it lacks from {key}, but sdfast "
            return SdfastError(f"{borrowing}{error}. --model mini needs no download.")
    if "no such file" in error.reason:
        return SdfastError(f"cannot load {error.repository}: {error.reason}")
    return SdfastError(f"there is no folder {error.repository} here, and sdfast {error}")
