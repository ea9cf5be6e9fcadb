"""Where the files that ship with sdfast are, and where it keeps its own."""

import os
from pathlib import Path

import platformdirs

_PACKAGE = Path(__file__).resolve().parent
_ROOT = _PACKAGE / "data" if (_PACKAGE / "data").is_dir() else _PACKAGE.parent


def resource(*parts: str) -> Path:
    """A path under kernels/, configs/ or assets/, in an installed wheel or in a checkout."""
    return _ROOT.joinpath(*parts)


def cache_folder() -> Path:
    """Compiled kernels, per-shape choices and files' hashes. Deleting it costs only time."""
    return Path(os.environ.get("SDFAST_CACHE") or platformdirs.user_cache_dir("sdfast"))
