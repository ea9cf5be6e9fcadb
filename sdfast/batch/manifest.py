"""The format of manifest.jsonl, which docs/batch.md describes."""

import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from sdfast.batch.plan import Picture
from sdfast.errors import SdfastError
from sdfast.inputs.request import FILE_FIELDS, MAX_EXACT_INTEGER

VERSION = 1
_OPENING = b'{"version": '
# Each means nothing without its picture.
_STRENGTHS = {"denoise": "image", "keep_colours": "image", "reference_strength": "reference"}

Record = dict[str, Any]


def describe(picture: Picture, **outcome: Any) -> Record:
    """A picture's record. The outcome is `file`, `size`, `milliseconds` and `notices`, or `error`."""
    row, request = picture.row, picture.request
    record = {"version": VERSION, "source": row.source, "line": row.line, **outcome}
    if request is None:
        return record
    settings = row.describe_files(request, "typed")
    idle = [name for name, picture in _STRENGTHS.items() if picture not in settings]
    settings |= request.model_dump(exclude={*FILE_FIELDS, *idle, "count"})
    for name, seed in request.seeds(0).items():
        if seed > MAX_EXACT_INTEGER:  # JavaScript and jq would round it to another seed
            settings[name] = str(seed)
    model = dict(picture.labels)
    return record | {"id": picture.id, "seed": settings["seed"], "settings": settings, "model": model}


def encode(record: Record) -> bytes:
    return f"{json.dumps(record, ensure_ascii=False)}\n".encode(errors="backslashreplace")


def append(path: Path, record: Record) -> None:
    """Add a record whole or not at all, and on a line of its own even if a kill tore the last one."""
    with path.open("a+b", buffering=0) as file:
        end = file.seek(0, os.SEEK_END)
        file.seek(max(end - 1, 0))
        rest = (b"" if file.read(1) in (b"", b"\n") else b"\n") + encode(record)
        try:
            while rest:
                rest = rest[file.write(rest) :]
        except OSError:
            file.truncate(end)
            raise


def read(path: Path) -> Iterator[Record]:
    """All whole records. A file that sdfast could not rewrite without loss is refused."""
    if not path.exists():
        return
    with path.open("rb") as lines:
        for number, line in enumerate(lines, 1):
            try:
                record = json.loads(line)
            except ValueError:
                if _OPENING.startswith(line.strip(b"\0 \r\n")[: len(_OPENING)]):
                    continue  # empty, or torn by a kill or a power cut
                record = None
            match record:
                case {"version": int(version)} if version > VERSION:
                    raise SdfastError(f"{path} was written by a newer sdfast: upgrade, or use another folder")
                case {"version": int(), "source": str(), "error": str()} | {
                    "version": int(),
                    "source": str(),
                    "id": str(),
                    "file": str(),
                }:
                    yield record
                case _:
                    raise SdfastError(
                        f"line {number} of {path} is not sdfast's: move it, or use another folder"
                    )
