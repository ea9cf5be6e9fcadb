"""Reading users' text files: jobs, prompts and configs."""

import re
from pathlib import Path

from bs4 import UnicodeDammit

from sdfast.errors import SdfastError

MAX_BYTES = 2**29
_FENCED = re.compile(r"(\s*)```\w*[ \t]*(\n.*\n)```\s*", re.DOTALL)


def read_text(path: Path) -> str:
    """The text as Excel, Notepad or any editor saved it, less a code fence that was copied with it."""
    if path.stat().st_size > MAX_BYTES:
        raise SdfastError(f"it is larger than the limit of {MAX_BYTES // 2**20} MiB")
    text = UnicodeDammit(path.read_bytes(), user_encodings=["utf-8", "windows-1252"]).unicode_markup or ""
    text = re.sub(r"\r\n?", "\n", text)
    return fenced[1] + fenced[2] if (fenced := _FENCED.fullmatch(text)) else text
