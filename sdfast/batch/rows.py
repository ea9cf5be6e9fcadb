"""Reading jobs from a folder or a table, and checking them as far as is possible with no model."""

import hashlib
import os
import re
import unicodedata
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from sdfast.batch.spool import Spool
from sdfast.batch.tables import read_csv, read_json_lines
from sdfast.errors import SdfastError
from sdfast.inputs.images import IMAGE_SUFFIXES, open_image
from sdfast.inputs.request import Request, overlay
from sdfast.inputs.scribble import output_size
from sdfast.inputs.text import read_text
from sdfast.inputs.weights import parse_weights

_JSON_LINES = (".jsonl", ".ndjson", ".json")
_WORKBOOKS = (".xlsx", ".xlsm", ".xls", ".ods", ".numbers")
_OTHER_IMAGES = (".svg",)  # reported as bad rows rather than passed over in silence


@dataclass(frozen=True)
class Row:
    source: str  # the name of the jobs file or, in a folder, of the sketch
    line: int | None
    fields: dict[str, Any] = field(default_factory=dict)  # with the scribble's path as the user wrote it
    error: str | None = None
    skipped: tuple[str, ...] = ()  # columns that are no field of `Request`
    path: Path = Path()
    content: str = ""  # the scribble's SHA-256
    pixels: tuple[int, int] = (0, 0)

    @property
    def place(self) -> str:
        return f"{self.source}, line {self.line}" if self.line else self.source

    def request(self, defaults: Mapping[str, Any]) -> Request:
        return Request(**overlay(defaults, self.fields) | {"scribble": self.path})

    def check_unchanged(self) -> None:
        """A picture's id holds the sketch's bytes, so it must not be made from others."""
        with suppress(OSError):
            if _hash(self.path) == self.content:
                return
        raise SdfastError(f"{self.path} changed during the run: run again to make it from the new sketch")


def read_rows(jobs: Path, flags: Mapping[str, Any]) -> Spool[Row]:
    """Every job, with `flags` for the fields that it leaves out, or with what is wrong with it."""
    Request(scribble=jobs, **flags)  # a bad flag is one error, not one for each row
    rows: Spool[Row] = Spool()
    home, read = (jobs, _read_folder(jobs, flags)) if jobs.is_dir() else (jobs.parent, _read_table(jobs))
    for row in read:
        try:
            checked = row if row.error else _check(replace(row, fields={**flags, **row.fields}), home)
        except SdfastError as error:
            checked = replace(row, error=str(error))
        rows.add(checked)
    if not rows:
        raise SdfastError(f"there are no {'sketches' if jobs.is_dir() else 'jobs'} in {jobs}")
    return rows


def _check(row: Row, home: Path) -> Row:
    request = Request(**row.fields)
    parse_weights(request.full_prompt)
    parse_weights(request.negative_prompt)
    typed = os.path.expanduser(row.fields["scribble"])
    # macOS stores an accent apart from its letter, and other systems tell the two spellings apart.
    spellings = [home / typed, *(home / unicodedata.normalize(form, typed) for form in ("NFC", "NFD"))]
    path = next(filter(os.path.exists, spellings), spellings[0])
    if os.path.exists(path) and not os.path.isfile(path):
        raise SdfastError(f"{path} is not a file")
    with open_image(path) as image:
        pixels, content = image.size, _hash(path)
    if "size" in row.fields:
        output_size(request.size, *pixels)
    return replace(row, path=path, content=content, pixels=pixels)


def _hash(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _read_table(jobs: Path) -> Iterator[Row]:
    if jobs.suffix.lower() in _WORKBOOKS + IMAGE_SUFFIXES:
        raise SdfastError(
            f"{jobs} is not text: give a folder of sketches, JSON Lines, or a table saved as CSV"
        )
    read = read_json_lines if jobs.suffix.lower() in _JSON_LINES else read_csv
    try:
        for line, found in read(match[0] for match in re.finditer(r".+\n?|\n", read_text(jobs))):
            if isinstance(found, SdfastError):
                yield Row(jobs.name, line, error=str(found))
            else:
                fields = {name: found[name] for name in found if name in Request.model_fields}
                yield Row(jobs.name, line, fields, skipped=tuple(sorted(found.keys() - fields)))
    except (OSError, SdfastError) as error:
        raise SdfastError(f"cannot read {jobs}: {getattr(error, 'strerror', error)}") from None


def _read_folder(folder: Path, flags: Mapping[str, Any]) -> Iterator[Row]:
    names: Spool[str] = Spool()
    with os.scandir(folder) as entries:
        for name in (entry.name for entry in entries if not entry.is_dir()):
            if name.lower().endswith(IMAGE_SUFFIXES + _OTHER_IMAGES) and not name.startswith("."):
                natural = re.sub(r"\d+", lambda digits: digits[0].zfill(20), name.lower())
                names.add(name, place=f"{natural} {name}")
    for name in names:
        try:
            yield Row(name, None, {"scribble": f"./{name}"} | _prompt_beside(folder / name, flags))
        except SdfastError as error:
            yield Row(name, None, error=str(error))


def _prompt_beside(sketch: Path, flags: Mapping[str, Any]) -> dict[str, str]:
    for name in (f"{sketch.name}.txt", f"{sketch.stem}.txt", f"{sketch.stem}.TXT"):
        path = sketch.with_name(name)
        try:
            # Unlike Path.exists, this also answers for a name that .txt has made too long.
            if os.path.exists(path) and (prompt := read_text(path).strip()):
                return {"prompt": prompt}
        except (OSError, SdfastError) as error:
            raise SdfastError(f"cannot read {name}: {getattr(error, 'strerror', error)}") from None
    if "prompt" in flags or flags.get("guess_mode"):
        return {}
    raise SdfastError(f"there is no prompt: write one in {sketch.stem}.txt, or give --prompt")
