"""Compiles a file of kernels/cuda/ with NVRTC, through a cache on disk. Needs no GPU."""

import ctypes
import re
from dataclasses import dataclass
from functools import cache
from typing import Any, TextIO

from cuda.core import Program, ProgramOptions
from cuda.core.utils import FileStreamProgramCache
from cuda.pathfinder import DynamicLibNotFoundError

from sdfast.errors import SdfastError
from sdfast.resources import cache_folder, resource

_CACHE_BYTES = 256 << 20
_FIELD_TYPES: dict[str, Any] = {
    "int": ctypes.c_int,
    "long long": ctypes.c_longlong,
    "float": ctypes.c_float,
    "Divisor": ctypes.c_uint * 3,
}


@dataclass(frozen=True)
class Variant:
    """A kernel file with its compile-time constants."""

    name: str
    constants: tuple[tuple[str, Any], ...]
    wgmma_widths: tuple[int, ...] = ()

    @classmethod
    def of(cls, name: str, wgmma_widths: tuple[int, ...] = (), **constants: Any) -> "Variant":
        return cls(name, tuple(constants.items()), wgmma_widths)


def compile_variant(variant: Variant, architecture: str, log: TextIO | None = None) -> bytes:
    """The cubin for an architecture such as `sm_86`. With `log`, the assembler's report goes there."""
    constants = [
        *variant.constants,
        ("HOPPER", int(architecture == "sm_90a")),
        ("WGMMA_DEFINITIONS", " ".join(map(_define_wgmma, sorted(set(variant.wgmma_widths))))),
    ]
    prelude = "".join(f"#define {name} {value}\n" for name, value in constants)
    options = ProgramOptions(arch=architecture, std="c++17", ptxas_options="-v" if log else None)
    disk = None if log else FileStreamProgramCache(cache_folder() / "kernels", max_size_bytes=_CACHE_BYTES)
    try:
        program = Program(prelude + _source(variant.name), "c++", options)
        return bytes(program.compile("cubin", logs=log, cache=disk).code)
    except DynamicLibNotFoundError:
        raise SdfastError(
            "the CUDA kernels need NVRTC: pip install nvidia-cuda-nvrtc, or choose the backend torch"
        ) from None


@cache
def arguments_type(name: str) -> type[ctypes.Structure]:
    """A kernel's `struct Arguments`, read from its source so that the two sides cannot disagree."""
    body = _source(name).partition("struct Arguments {")[2].partition("};")[0]
    fields = []
    for kind, field, length in re.findall(r"^ +([\w* ]+?) (\w+)(?:\[(\d+)\])?;", body, re.MULTILINE):
        element = ctypes.c_void_p if "*" in kind else _FIELD_TYPES[kind]
        fields.append((field, element * int(length) if length else element))
    return type("Arguments", (ctypes.Structure,), {"_fields_": fields})


def divisor(value: int) -> tuple[int, int, int]:
    """A kernel's `Divisor`: the value, and the multiplier and shift that divide numbers below 2^31 by it."""
    shift = 31 + (value - 1).bit_length()
    return value, -(-(1 << shift) // value), shift


@cache
def _source(name: str) -> str:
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
    constraints = ", ".join(f'"+f"(sums[{i}])' for i in range(count))
    return f'DEFINE_WGMMA({width}, "{sums}", {following}, {constraints})'
