"""Keeps PoCL's compiled kernels between runs, without letting a bad cache stop it.

PoCL offers no device if it cannot write its folder, and aborts the process on a damaged file in it. So each
process gives it a fresh folder, filled from an archive with checksums, and archives that folder at exit.
"""

import atexit
import os
import shutil
import tempfile
import zipfile
from contextlib import suppress
from pathlib import Path

from sdfast.resources import cache_folder

_ROOM = 64 * 2**20  # the archive's limit, and as much again is left for new kernels


def prepare_pocl() -> None:
    """Call before the drivers are loaded. A folder that the user has named is left alone."""
    if "POCL_CACHE_DIR" in os.environ:
        return
    archive = cache_folder() / "opencl" / "pocl.zip"
    # The cache comes first, since a temporary folder may forbid running code.
    if folder := _new_folder(archive.parent) or _new_folder(None):
        os.environ["POCL_CACHE_DIR"] = str(folder)
        _unpack(archive, folder)
        atexit.register(_pack, folder, archive, _files(folder))


def _new_folder(parent: Path | None) -> Path | None:
    with suppress(OSError):
        parent = parent or Path(tempfile.gettempdir())
        parent.mkdir(parents=True, exist_ok=True)
        if shutil.disk_usage(parent).free > 2 * _ROOM:
            return Path(tempfile.mkdtemp(prefix="pocl-", dir=parent)).resolve()
    return None


def _unpack(archive: Path, folder: Path) -> None:
    try:
        with zipfile.ZipFile(archive) as kernels:
            kernels.extractall(folder)
    except Exception:  # zipfile has many ways to report damage
        shutil.rmtree(folder, ignore_errors=True)  # PoCL makes it again


def _pack(folder: Path, archive: Path, unpacked: set[Path]) -> None:
    with suppress(OSError):
        files = _files(folder)
        if sum(file.stat().st_size for file in files) > _ROOM:
            archive.unlink()  # upgrades leave kernels that nothing uses: start again
        elif files - unpacked:
            with zipfile.ZipFile(folder / archive.name, "w") as kernels:
                for file in files:
                    kernels.write(file, file.relative_to(folder))
            os.replace(folder / archive.name, archive)
    shutil.rmtree(folder, ignore_errors=True)


def _files(folder: Path) -> set[Path]:
    """Those at the top are PoCL's temporary files."""
    return {path for path in folder.glob("*/**/*") if path.is_file()}
