"""Puts into a picture's id all that it takes from the model. Names mislead: a trainer's files share one."""

import copy
import hashlib
from collections.abc import Iterable
from dataclasses import replace
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from torch import Tensor

from sdfast.batch.plan import Picture, digest
from sdfast.errors import SdfastError
from sdfast.inputs.prompts.syntax import as_read, by_step
from sdfast.inputs.prompts.tags import split_tags
from sdfast.inputs.prompts.weights import parse_weights
from sdfast.inputs.request import Request
from sdfast.models import Model
from sdfast.models.lora import split_weight
from sdfast.models.lora.files import settings_file
from sdfast.models.lora.tags import find_loras
from sdfast.models.parts.networks import source_of
from sdfast.models.pipeline import controlnets, networks
from sdfast.models.sources.hashes import file_hash

_SAMPLE = 1024  # values of each matrix
_NOISE_SCHEDULE = """prediction_type rescale_betas_zero_snr timestep_spacing steps_offset set_alpha_to_one
    num_train_timesteps beta_schedule beta_start beta_end trained_betas""".split()  # noqa: SIM905


class Fingerprints:
    """For one run, which looks at each network and each file once."""

    def __init__(self, model: Model) -> None:
        self._model, self._faults = model, dict[str, str]()
        self._of_network, self._hash = cache(_of_network), cache(file_hash)
        self._with_loras = cache(self._copy_with)

    def stamp(self, picture: Picture) -> Picture:
        """With its final id and its labels, or as a bad row if the model lacks something that it needs."""
        if (request := picture.request) is None:
            return picture
        try:
            model = self._with_loras(picture.row.loras)
            tagged, _ = find_loras(split_tags(as_read(request).full_prompt)[1], model.folder)
            loras = model.lora_files + [(Path(file), weight) for file, weight in map(split_weight, tagged)]
            parts = (
                self._of_model,
                sorted((self._of_lora(file), weight) for file, weight in loras if weight),
                self._of_embeddings(request),
                self._of_extras(request),
            )
        except SdfastError as error:
            return Picture(replace(picture.row, error=str(error)))
        return replace(
            picture,
            id=digest(picture.id, parts)[:12],
            labels=model.labels_for(request),
            lora_hashes={file: self._hash(file) for file, _ in loras},
        )

    def _copy_with(self, loras: tuple[str, ...] | None) -> Model:
        """Only to be asked about: its LoRAs are not put into the networks."""
        model = copy.copy(self._model)
        model.loras = model.loras if loras is None else loras
        return model

    @cached_property
    def _of_model(self) -> str:
        pipe = self._model.pipe
        schedule = [pipe.scheduler.config.get(key) for key in _NOISE_SCHEDULE]
        zeros = pipe.config.get("force_zeros_for_empty_prompt")
        return digest(sorted(map(self._of_network, networks(pipe))), schedule, zeros)

    def _of_lora(self, file: Path) -> list[str]:
        return [self._hash(each) for each in (file, settings_file(file)) if each]

    def _of_embeddings(self, request: Request) -> dict[str, str]:
        files = self._model.embeddings.files
        return {name: self._hash(files[name]) for name in embeddings_in(request, self._model)}

    def _of_extras(self, request: Request) -> list[str]:
        """Loads them, and remembers a fault, so that a thousand rows do not each wait for it."""
        model, extras = self._model, self._model.extras
        needs = repr(([control.model for control in request.controls], request.uses_reference))
        if needs not in self._faults and extras.lack(request):
            try:
                extras.load(model, request)
            except SdfastError as error:
                self._faults[needs] = str(error)
        if needs in self._faults:
            raise SdfastError(self._faults[needs])
        parts = [self._of_network(controlnets(model.pipe)[place]) for place in extras.places(request)]
        if request.uses_reference and (adapter := extras.adapter):
            parts += [self._of_network(adapter.encoder), self._hash(adapter.file) if adapter.file else ""]
        return parts


def embeddings_in(request: Request, model: Model) -> set[str]:
    """The names of those that its picture uses."""
    if not model.embeddings.ids:
        return set()
    read = as_read(request)
    prompts = [read.full_prompt] + [read.negative_prompt] * (read.guidance > 1)
    texts = {text for prompt in prompts for text in by_step(split_tags(prompt)[0], read.steps)}
    phrases = (phrase for text in texts for phrase, _ in parse_weights(text))
    return {name for phrase in phrases for name in model.embeddings.split(phrase)[1::2]}


def signs(weights: Iterable[Tensor]) -> bytes:
    """A sample that is the same in every dtype, and has no names, which libraries change."""
    matrices = (weight for weight in weights if weight.ndim > 1)
    return b"".join(sorted(each.flatten()[:_SAMPLE].signbit().cpu().numpy().tobytes() for each in matrices))


def _of_network(network: Any) -> str:
    """A hub repository has a file for each dtype, so there the signs alone stand for the weights."""
    own = (weight for name, weight in network.named_parameters() if ".lora_" not in name)
    sample = hashlib.sha256(signs(own)).hexdigest()
    if (source := source_of(network)) is None:
        return sample
    config = {key: value for key, value in source.config.items() if not key.startswith("_")}
    return digest(sample, config, sorted(map(file_hash, source.users_files)))
