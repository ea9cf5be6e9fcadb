"""The pictures of the releases d52c4f8 and 4f3c95e, whose ids left out some of what decides a picture.

One is kept unless its record shows that it would now come out otherwise. From then on the record says which
id it `stands_for`, so that every later change is noticed.
"""

import hashlib
import re
from collections.abc import Iterable
from dataclasses import replace

import torch

from sdfast.batch import manifest
from sdfast.batch.fingerprint import embeddings_in, signs
from sdfast.batch.manifest import Record
from sdfast.batch.output import Output
from sdfast.batch.plan import Picture
from sdfast.batch.spool import Spool
from sdfast.inputs.legacy import has_changed
from sdfast.inputs.prompts.tags import split_tags
from sdfast.inputs.request import Request
from sdfast.models import Model
from sdfast.models.lora import split_weight
from sdfast.models.lora.tags import find_loras

_LABELLED_LORA = re.compile(r"(.+?):([-+.\de]+)(?:, |$)")
_NO_FOLDER = "give the folder that holds it with --models"  # in the notice of a tag


def earlier_fingerprint(model: Model) -> str:
    """With the LoRAs that are in the networks now."""
    networks = [part for part in model.pipe.components.values() if isinstance(part, torch.nn.Module)]
    sample = signs(weight for network in networks for weight in network.parameters())
    strengths = [split_weight(lora)[1] for lora in model.own_loras + model.loras]
    return hashlib.sha256(sample + repr(strengths).encode()).hexdigest()


def adopt(pictures: Iterable[Picture], output: Output, model: Model) -> tuple[Spool[Picture], int]:
    """The pictures, under their earlier ids where those files serve, and how many of these are new finds."""
    records: Spool[Record] = Spool()
    had_folder = True
    for each in manifest.read(output.manifest):
        if "file" in each:
            records.add(each, each["id"])
            had_folder &= _NO_FOLDER not in str(each.get("notices"))

    planned: Spool[Picture] = Spool()
    found = 0
    for picture in pictures:
        earlier = replace(picture, id=picture.earlier_id)
        if picture.request and earlier.id and output.has(earlier.file) and not output.has(picture.file):
            record = records.pop(earlier.id) or output.describe_unrecorded(earlier)
            if "stands_for" not in record and _is_still_right(picture, record, model, had_folder):
                output.record(record := record | {"stands_for": picture.id})
                found += 1
            if record.get("stands_for") == picture.id:
                picture = earlier
        planned.add(picture)
    return planned, found


def _is_still_right(picture: Picture, record: Record, model: Model, had_folder: bool) -> bool:
    request = picture.request
    assert request
    return not (
        model.prediction  # which those releases could not be told
        or _spaces_sigmas_from_pure_noise(request, model)
        or _swaps_strengths(record.get("model", {}).get("LoRAs", ""), picture.labels.get("LoRAs", ""))
        or _tags_differ(request, record, model)
        or _gains_an_embedding(request, record, model, had_folder)
        or has_changed(request)
    )


def _spaces_sigmas_from_pure_noise(request: Request, model: Model) -> bool:
    by_sigmas = request.schedule in ("karras", "exponential")
    by_sigmas |= request.schedule == "default" and request.sampler.endswith("karras")
    return by_sigmas and bool(model.pipe.scheduler.config.get("rescale_betas_zero_snr"))


def _swaps_strengths(then: str, now: str) -> bool:
    """The earlier id has the strengths, but not whose they are. A file may have been renamed since."""
    old, new = (set(_LABELLED_LORA.findall(label)) for label in (then, now))
    return bool({name for name, _ in old - new} & {name for name, _ in new - old})


def _tags_differ(request: Request, record: Record, model: Model) -> bool:
    if "clip_skip" not in record.get("settings", {}):  # the first release read tags as words
        return bool(split_tags(f"{request.full_prompt} {request.negative_prompt}")[1])
    _, notices = find_loras(split_tags(request.full_prompt)[1], model.folder)
    return _left_out(notices) != _left_out(record.get("notices", ()))


def _left_out(notices: Iterable[str]) -> set[str]:
    of_prompt = (notice for notice in notices if not notice.endswith("in the negative prompt."))
    return {match[1] for notice in of_prompt if (match := re.match("(<.+>) was left out", notice))}


def _gains_an_embedding(request: Request, record: Record, model: Model, had_folder: bool) -> bool:
    """The first release had none, and the second read no .bin file."""
    return any(
        not had_folder
        or "clip_skip" not in record.get("settings", {})
        or model.embeddings.files[name].suffix.lower() == ".bin"
        or f"The embedding {name} " in " ".join(record.get("notices", ()))
        for name in embeddings_in(request, model)
    )
