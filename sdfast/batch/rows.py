"""Reading jobs from a folder or a table, and checking them as far as is possible with no model."""

import os
import re
import unicodedata
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple

from sdfast.batch.spool import Spool
from sdfast.batch.tables import read_csv, read_json_lines
from sdfast.errors import SdfastError
from sdfast.inputs.files.text import read_text
from sdfast.inputs.parameters.origins import file_digest
from sdfast.inputs.pictures.images import IMAGE_SUFFIXES, open_image
from sdfast.inputs.prompts.syntax import check_prompts
from sdfast.inputs.prompts.tags import split_tags
from sdfast.inputs.request import PICTURES, Request, overlay
from sdfast.inputs.sketches.scribble import output_size

_JSON_LINES = (".jsonl", ".ndjson", ".json")
_WORKBOOKS = (".xlsx", ".xlsm", ".xls", ".ods", ".numbers")
_OTHER_IMAGES = (".svg",)  # reported as bad rows rather than passed over in silence
_BETWEEN_LORAS = re.compile(r"[;|\n]|,(?!(?<=\d,)\d+\s*(?:[,;|\n]|$))")  # but not the comma in ink:0,7


class File(NamedTuple):
    path: Path
    digest: str  # SHA-256
    typed: str  # the path as the user wrote it


@dataclass(frozen=True)
class Row:
    source: str  # the name of the jobs file or, in a folder, of the sketch
    line: int | None
    fields: dict[str, Any] = field(default_factory=dict)
    error: str | None = None
    skipped: tuple[str, ...] = ()  # columns that are no field of `Request`
    files: dict[str, File] = field(default_factory=dict)  # by the names of `Request.pictures`
    pixels: tuple[int, int] = (0, 0)  # of the file that decides the picture's shape
    loras: tuple[str, ...] | None = None  # in place of those of --lora

    @property
    def place(self) -> str:
        return f"{self.source}, line {self.line}" if self.line else self.source

    @property
    def path(self) -> Path:
        """Of the file that its pictures are named after."""
        return self.files[self._subject].path

    @property
    def content(self) -> str:
        """That file's SHA-256, if the row is sound."""
        return self.files[self._subject].digest if self.files else ""

    @property
    def _subject(self) -> str:
        return next(name for name in ("scribble", "image", "map 1") if name in self.files)

    def request(self, defaults: Mapping[str, Any]) -> Request:
        request = Request(**overlay(defaults, self.fields))
        paths = {name: self.files[name].path if name in self.files else None for name in PICTURES}
        controls = [
            dict(control) | {"map": self.files[f"map {number}"].path}
            for number, control in enumerate(request.controls, 1)
            if f"map {number}" in self.files
        ]
        return request.replace(**paths, controls=controls)

    def describe_files(self, request: Request, by: Literal["digest", "typed"]) -> dict[str, Any]:
        """Those of the request's fields that name files, in a form for JSON."""
        names = {name: getattr(file, by) for name, file in self.files.items()}
        controls = [
            dict(control) | {"map": names[f"map {number}"]}
            for number, control in enumerate(request.controls, 1)
        ]
        return {name: names[name] for name in PICTURES if name in names} | (
            {"controls": controls} if controls else {}
        )

    def check_unchanged(self) -> None:
        """A picture's id holds its files' bytes, so it must not be made from others."""
        for path, digest, _ in self.files.values():
            with suppress(OSError):
                if file_digest(path) == digest:
                    continue
            raise SdfastError(f"{path} changed during the run: run again to make it from the new file")


def read_rows(jobs: Path, flags: Mapping[str, Any]) -> Spool[Row]:
    """Every job, with `flags` for the fields that it leaves out, or with what is wrong with it."""
    # A bad flag is one error, not one for each row.
    Request(**{"scribble": jobs, "image": jobs} | dict(flags))
    rows: Spool[Row] = Spool()
    home, read = (jobs, _read_folder(jobs, flags)) if jobs.is_dir() else (jobs.parent, _read_table(jobs))
    for row in read:
        try:
            checked = row if row.error else _check(row, flags, home)
        except SdfastError as error:
            checked = replace(row, error=str(error))
        rows.add(checked)
    if not rows:
        raise SdfastError(f"there are no {'sketches' if jobs.is_dir() else 'jobs'} in {jobs}")
    return rows


def _check(row: Row, flags: Mapping[str, Any], home: Path) -> Row:
    """A row's paths start from the jobs' folder, and a flag's from the current one."""
    fields = {**flags, **row.fields}
    loras = _read_loras(fields.pop("lora"), home) if "lora" in fields else None
    request = Request(**fields)
    check_prompts(request)
    files, sizes = {}, {}
    for name, typed in request.pictures.items():
        own = (name if name in PICTURES else "controls") in row.fields
        path = _find(str(typed), home if own else Path())
        with open_image(path) as image:
            sizes[name], files[name] = image.size, File(path, file_digest(path), Path(str(typed)).as_posix())
    if not (name := next((name for name in ("image", "scribble", "map 1") if name in sizes), "")):
        raise SdfastError("scribble is missing: give one, or an image to start from")
    if "size" in fields and not request.edits_a_part:
        output_size(request.size, *sizes[name], name)
    return replace(row, fields=fields, files=files, pixels=sizes[name], loras=loras)


def _read_loras(cell: Any, home: Path) -> tuple[str, ...]:
    """Each as --lora takes it. What is no file or folder here may be in the model folder or on the hub."""
    if isinstance(cell, str):
        rest, tags = split_tags(cell)
        cell = _BETWEEN_LORAS.split(rest) + [":".join([tag.name, *tag.arguments]) for tag in tags]
    if not isinstance(cell, list) or not all(isinstance(each, str) for each in cell):
        raise SdfastError('lora should be text such as "ink:0.7, paper", or a list of such names')
    typed = [each.strip().replace("\\", "/") for each in cell if each.strip().lower() not in ("", "none")]
    return tuple(
        str(home / each) if any(map(os.path.exists, (home / each, home / each.rsplit(":", 1)[0]))) else each
        for each in typed
    )


def _find(typed: str, home: Path) -> Path:
    if not os.path.exists(home / typed):  # a file's own name may start with ~
        typed = os.path.expanduser(typed)
    # macOS stores an accent apart from its letter, and other systems tell the two spellings apart.
    spellings = [home / typed, *(home / unicodedata.normalize(form, typed) for form in ("NFC", "NFD"))]
    path = next(filter(os.path.exists, spellings), spellings[0])
    if os.path.exists(path) and not os.path.isfile(path):
        raise SdfastError(f"{path} is not a file")
    return path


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
                fields = {name: found[name] for name in found if name in (*Request.model_fields, "lora")}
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
