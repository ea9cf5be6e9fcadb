"""From rows to pictures, each named after all that decides its pixels.

So a picture is done exactly when its file exists, a changed job gets a new file, and processes agree on every
name and seed without talking to each other. fingerprint.py adds the model's part to each id. Folders from
earlier releases resume only while the digests here stay as they are.
"""

import hashlib
import json
import os
import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from sdfast.batch.rows import Row
from sdfast.batch.spool import Spool
from sdfast.errors import SdfastError
from sdfast.inputs.parameters.saving import SUFFIXES, Format
from sdfast.inputs.request import FILE_FIELDS, Request
from sdfast.inputs.sketches.scribble import output_size

# A field that `Request` gains later counts only where it differs from its default, which keeps older names.
_FIRST_FIELDS = {
    *("prompt", "added_prompt", "negative_prompt", "seed", "size", "steps", "guidance", "strength"),
    *("guess_mode", "eta", "sampler", "control_start", "control_end", "ink"),
}


@dataclass(frozen=True)
class Picture:
    """One image of a row. A bad row has one too, with no id and no request."""

    row: Row
    id: str = ""
    request: Request | None = None  # for this image alone, with its own seed
    turn: int = 0  # decides which process makes it
    group: str = ""  # pictures in different groups cannot share a batch
    format: Format = "png"
    metadata: bool = True  # whether its file holds its settings and its sketch
    earlier_id: str = ""  # as earlier.py's releases named it
    labels: Mapping[str, str] = field(default_factory=dict)  # of the model that makes it
    lora_hashes: Mapping[Path, str] = field(default_factory=dict)

    @property
    def file(self) -> str:
        assert self.request
        stem = re.sub(r"\W+", "-", self.row.path.stem)[:40].strip("-") or "picture"
        return f"{stem}-{self.request.seed}-{self.id}{SUFFIXES[self.format]}"

    def saved_as(self, format: Format, metadata: bool) -> "Picture":
        """Under another id, so that a file with its prompt inside is never taken for one without."""
        if not self.id or (format, metadata) == (self.format, self.metadata):
            return self
        id = digest(self.id, format, metadata)[:12]
        return replace(self, id=id, earlier_id="", format=format, metadata=metadata)


def plan_pictures(
    rows: Iterable[Row],
    defaults: Mapping[str, Any],
    weights: str,
    format: Format = "png",
    metadata: bool = True,
) -> Spool[Picture]:
    """The pictures that `rows` ask for, in their order, given a model's defaults and earlier fingerprint."""
    pictures: Spool[Picture] = Spool()
    repeats: Spool[int] = Spool()
    for number, row in enumerate(rows):
        for picture in [Picture(row)] if row.error else _expand(row, number, defaults, weights, repeats):
            pictures.add(picture.saved_as(format, metadata))
    return pictures


def _expand(
    row: Row, number: int, defaults: Mapping[str, Any], weights: str, repeats: Spool[int]
) -> Iterator[Picture]:
    try:
        request = row.request(defaults)
        size = row.pixels if request.edits_a_part else output_size(request.size, *row.pixels)
    except SdfastError as error:  # the row does not go with the model's defaults
        yield Picture(replace(row, error=str(error)))
        return
    group = repr((size, request.sampler, request.schedule, request.steps, request.eta, request.guidance > 1))
    group = f"{row.loras!r} {group} {request.precision}"
    if files := {
        name: file for name, file in row.describe_files(request, "digest").items() if name != "scribble"
    }:
        group += repr((request.denoise, list(row.files)))
        files["has_scribble"] = request.scribble is not None
    settings = request.model_dump(exclude={*FILE_FIELDS, "count"}, exclude_defaults=True) | files
    settings |= request.model_dump(include=_FIRST_FIELDS)
    if row.loras is not None:
        settings["lora"] = list(map(os.path.basename, row.loras))
    job, earlier_job = (digest(row.path.name, row.content, settings, each) for each in ("", weights))
    repeat = (repeats.pop(job) or 0) + 1  # equal rows are separate jobs
    repeats.add(repeat, job)
    seed = request.seed
    if seed == -1:
        words = " ".join(request.prompt.split())  # as the tokenizer reads it
        # macOS stores an accent apart from its letter, and a job should have one seed on every machine.
        texts = (unicodedata.normalize("NFC", text) for text in (row.path.name, words))
        seed = int(digest(*texts, repeat), 16) % 2**31
    request = request.replace(seed=seed)
    if request.variation_strength and request.variation_seed == -1:
        request = request.replace(variation_seed=int(digest(seed, repeat), 16) % 2**31)
    for index in range(request.count):
        id, earlier_id = (digest(each, repeat, index)[:12] for each in (job, earlier_job))
        yield Picture(row, id, request.alone(index), number + index, group, earlier_id=earlier_id)


def digest(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()
