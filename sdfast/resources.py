"""Where the files that ship with sdfast are."""

from pathlib import Path

_PACKAGE = Path(__file__).resolve().parent
_ROOT = _PACKAGE / "data" if (_PACKAGE / "data").is_dir() else _PACKAGE.parent


def resource(*parts: str) -> Path:
    """A path under kernels/, configs/ or assets/, in an installed wheel or in a checkout."""
    return _ROOT.joinpath(*parts)
