"""Writing users' files so that a failure or a kill never leaves half of one."""

import os
import secrets
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from sdfast.errors import SdfastError

DRAFTS = ".sdfast-*.tmp"  # files being written; only a killed process leaves one behind


def check_writable(path: Path) -> None:
    """Refuse, before any work is done, a path that `write_atomically` could not write."""
    with writing(path):
        if path.exists() and not path.is_file():
            raise SdfastError(f"cannot write {path}: it is {'a folder' if path.is_dir() else 'not a file'}")
        nearest = next(folder for folder in _target(path).parents if folder.exists())
        with _draft_in(nearest) as draft:
            draft.touch(exist_ok=False)


def write_atomically(path: Path, content: bytes | Iterable[bytes]) -> None:
    """Replace or create `path`, and any folders above it."""
    with writing(path):
        target = _target(path)
        target.parent.mkdir(parents=True, exist_ok=True)
        with _draft_in(target.parent) as draft:
            with draft.open("xb") as file:
                file.writelines([content] if isinstance(content, bytes) else content)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(target)


def _target(path: Path) -> Path:
    """A link is written through, not over. Links that lead in a circle raise OSError."""
    with suppress(FileNotFoundError):
        path.stat()
    return path.resolve()


@contextmanager
def _draft_in(folder: Path) -> Iterator[Path]:
    """Not `tempfile`, which on Windows takes a denial for a name in use, and tries other names for hours."""
    draft = folder / DRAFTS.replace("*", secrets.token_hex(8))
    try:
        yield draft
    finally:
        with suppress(OSError):  # it is gone, or was never made
            draft.unlink()


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Report a failure to write `path` in one line."""
    try:
        yield
    except OSError as error:
        raise SdfastError(f"cannot write {path}: {error.strerror or error}") from None
