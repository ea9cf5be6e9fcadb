"""The files of kernels/cuda/, the constants that make a kernel of one, and its arguments."""

import ctypes
import hashlib
import re
from dataclasses import dataclass
from functools import cache
from typing import Any

from sdfast.backends.cuda.arch import Arch
from sdfast.resources import resource

_FIELD_TYPES: dict[str, Any] = {
    "int": ctypes.c_int,
    "long long": ctypes.c_longlong,
    "float": ctypes.c_float,
    "Divisor": ctypes.c_uint * 3,
}


@dataclass(frozen=True)
class Kernel:
    """A file with its compile-time constants. None of them is a size that a request can change."""

    name: str
    constants: tuple[tuple[str, Any], ...]

    @classmethod
    def of(cls, name: str, **constants: Any) -> "Kernel":
        return cls(name, tuple(sorted(constants.items())))

    def source(self, arch: Arch, bfloat16: bool) -> str:
        constants = dict(self.constants)
        widths = sorted({value for name, value in constants.items() if name.startswith("WGMMA_WIDTH")})
        constants |= {f"EACH_OF_{width}(kind)": _constraints(width) for width in widths}
        constants |= {"BFLOAT16": int(bfloat16), "WGMMA_DEFINITIONS": " ".join(map(_define_wgmma, widths))}
        prelude = "".join(f"#define {name} {value}\n" for name, value in (constants | arch.macros).items())
        return prelude + _text(self.name)


@cache
def sources_digest() -> str:
    """Changes with any kernel's source, and so dates whatever was measured on them."""
    files = sorted(resource("kernels", "cuda").iterdir())
    return hashlib.sha256("".join(file.read_text("utf-8") for file in files).encode()).hexdigest()[:12]


@cache
def arguments_type(name: str) -> type[ctypes.Structure]:
    """A kernel's `struct Arguments`, read from its source so that the two sides cannot disagree."""
    body = _text(name).partition("struct Arguments {")[2].partition("};")[0]
    fields = []
    for kind, field, length in re.findall(r"^ +([\w* ]+?) (\w+)(?:\[(\d+)\])?;", body, re.MULTILINE):
        element = ctypes.c_void_p if "*" in kind else _FIELD_TYPES[kind]
        fields.append((field, element * int(length) if length else element))
    return type("Arguments", (ctypes.Structure,), {"_fields_": fields, "__slots__": ()})


def divisor(value: int) -> tuple[int, int, int]:
    """A kernel's `Divisor`: the value, and the multiplier and shift that divide numbers below 2^31 by it."""
    shift = 31 + (value - 1).bit_length()
    return value, -(-(1 << shift) // value), shift


@cache
def _text(name: str) -> str:
    """The file with its headers pasted in, once each, so that the cache's key covers them."""
    seen = set()

    def expand(file: str) -> str:
        if file in seen:
            return ""
        seen.add(file)
        text = resource("kernels", "cuda", file).read_text("utf-8")
        return re.sub(r'#include "(.+)"', lambda match: expand(match[1]), text)

    return expand(f"{name}.cu")


def _define_wgmma(width: int) -> str:
    count = width // 2
    sums = ", ".join(f"%{i}" for i in range(count))
    following = ", ".join(f'"%{count + i}"' for i in range(7))
    return f'DEFINE_WGMMA({width}, "{sums}", {following}, EACH_OF_{width})'


def _constraints(width: int) -> str:
    return ", ".join(f"kind(sums[{i}])" for i in range(width // 2))
