"""By how much a picture is extended on each side."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

MAX_MARGIN = 2048
_SIDE = re.compile(r"(left|top|right|bottom)\s*[=:]\s*(\d{1,9})(?:px)?")


class Margins(NamedTuple):
    left: int = 0
    top: int = 0
    right: int = 0
    bottom: int = 0

    @classmethod
    def parse(cls, value: Any) -> Self:
        """From one number for all sides, text such as `left=64,right=128`, or a mapping of the same."""
        if isinstance(value, Mapping):
            value = ",".join(f"{side}={pixels}" for side, pixels in value.items())
        text = "" if value is None else str(value).strip().lower()
        if every := re.fullmatch(r"(\d{1,9})(?:\.0*|px)?", text):
            margins = cls(*[int(every[1])] * 4)
        else:
            sides = _SIDE.findall(text)
            if _SIDE.sub("", text).strip(" ,;") or len(dict(sides)) < len(sides):
                raise ValueError("should be pixels for every side, as in 64, or as in left=64,bottom=128")
            margins = cls(**{side: int(pixels) for side, pixels in sides})
        if max(margins) > MAX_MARGIN:
            raise ValueError(f"should be at most {MAX_MARGIN} pixels a side")
        return margins

    def __str__(self) -> str:
        return ",".join(f"{side}={pixels}" for side, pixels in self._asdict().items() if pixels)

    def around(self, size: tuple[int, int]) -> tuple[int, int]:
        return size[0] + self.left + self.right, size[1] + self.top + self.bottom

    def within(self, size: tuple[int, int]) -> tuple[int, int]:
        return size[0] - self.left - self.right, size[1] - self.top - self.bottom
