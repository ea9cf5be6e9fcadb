"""The files that a picture was made from. Its PNG names them, and holds none but the scribble."""

import hashlib
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path, PureWindowsPath
from typing import NamedTuple, Self

from PIL import Image

_UNNAMED = "(no file)"


class Origin(NamedTuple):
    name: str  # with no folder, which a shared picture should not reveal
    digest: str | None = None

    @classmethod
    def of(cls, source: Path | Image.Image) -> Self:
        return cls(source.name, _short_digest(source)) if isinstance(source, Path) else cls(_UNNAMED)

    @classmethod
    def read(cls, pairs: Mapping[str, str], key: str) -> Self:
        return cls(PureWindowsPath(pairs[key]).name, pairs.get(f"{key} hash"))

    def pairs(self, key: str) -> dict[str, str | None]:
        return {key: self.name, f"{key} hash": self.digest}

    def find(self, *folders: Path) -> Path | None:
        """The file of this name, with the same contents."""
        paths = (folder / self.name for folder in folders if self.digest)
        return next((path for path in paths if _short_digest(path) == self.digest), None)


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _short_digest(path: Path) -> str | None:
    with suppress(OSError, ValueError):
        return file_digest(path)[:10] if path.is_file() else None
    return None
