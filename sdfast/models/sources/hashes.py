"""The SHA-256 of weight files. Each is read once, and its hashes are kept in the cache until it changes."""

import hashlib
import json
import os
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from sdfast.errors import SdfastError
from sdfast.inputs.files.writing import write_atomically
from sdfast.models.sources.locations import reading
from sdfast.models.sources.waits import report, waiting
from sdfast.resources import cache_folder

_CHUNK = 2**24


class _Entry(NamedTuple):
    version: list[int]
    digest: str


def file_hash(file: Path) -> str:
    """AUTOMATIC1111 and Civitai know a checkpoint or a VAE by its first 10 digits."""
    return _cached(file, with_header=True)


def lora_hashes(loras: Iterable[tuple[str, Path]]) -> str:
    """AUTOMATIC1111's `Lora hashes`, from names and files. They leave out the header, which tools edit."""
    entries = []
    for name, file in loras:
        with suppress(SdfastError):  # one that was deleted stays applied
            entries.append(f"{re.sub('[:,]', '', name)}: {_cached(file, with_header=False)[:12]}")
    return ", ".join(dict.fromkeys(entries))


def _cached(file: Path, with_header: bool) -> str:
    with reading(file):
        status = file.stat()
        version = [status.st_size, status.st_mtime_ns, status.st_ctime_ns]
        name = hashlib.sha256(os.fsencode(file.resolve())).hexdigest()[:32]
        place = cache_folder() / "hashes" / f"{name}-{'file' if with_header else 'tensors'}.json"
        with suppress(OSError, ValueError, TypeError):
            if (entry := _Entry(**json.loads(place.read_bytes()))).version == version:
                return entry.digest
    entry = _Entry(version, _compute(file, status.st_size, with_header))
    with suppress(SdfastError):  # a cache that cannot be written only costs time
        write_atomically(place, json.dumps(entry._asdict()).encode())
    return entry.digest


def _compute(file: Path, size: int, with_header: bool) -> str:
    digest = hashlib.sha256()
    with reading(file), waiting(), file.open("rb") as stream:
        if not with_header:
            stream.seek(min(8 + int.from_bytes(stream.read(8), "little"), size))
        while chunk := stream.read(_CHUNK):
            digest.update(chunk)
            report(f"Hashing {file.stem}", stream.tell(), size)
    return digest.hexdigest()
