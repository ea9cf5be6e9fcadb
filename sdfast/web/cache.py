"""The folder in which Gradio keeps the API's files: private, bounded, and gone when the server stops."""

import os
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from sdfast.server import limits

_VARIABLE = "GRADIO_TEMP_DIR"


class Cache:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._lock = threading.Lock()

    def holds(self, path: Path) -> bool:
        return Path(os.path.normpath(path)).is_relative_to(self.folder) and os.path.isfile(path)

    def store(self, name: str, content: bytes) -> Path:
        with self._lock:
            path = Path(tempfile.mkdtemp(dir=self.folder), name)
            path.write_bytes(content)
        return path

    def trim(self) -> None:
        """Delete the oldest files until the rest fit."""
        room = limits.CACHE_MB * 2**20
        with self._lock:
            files = [(path, path.stat()) for path in self.folder.glob("*/*")]
            for path, facts in sorted(files, key=lambda file: -file[1].st_mtime_ns):
                room -= max(facts.st_size, 2**16)  # so that the number of files is bounded too
                if room < 0:
                    with suppress(OSError):
                        path.unlink()
                        path.parent.rmdir()


@contextmanager
def private_cache() -> Iterator[Cache]:
    """Gradio takes its folder only from the environment."""
    with tempfile.TemporaryDirectory(prefix="sdfast-") as folder:
        cache, previous = Cache(Path(folder).resolve()), os.environ.get(_VARIABLE)
        os.environ[_VARIABLE] = str(cache.folder)
        try:
            yield cache
        finally:
            del os.environ[_VARIABLE]
            if previous is not None:
                os.environ[_VARIABLE] = previous
