"""The YAML files that ComfyUI and AUTOMATIC1111 keep with their models."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from sdfast.errors import SdfastError
from sdfast.inputs.files.text import read_text


def extra_model_paths(file: Path) -> Iterator[tuple[str, Path]]:
    """The folders that ComfyUI's file adds, each after its key, those of a default section first."""
    sections = [section for section in _read(file).values() if section]
    if not all(isinstance(section, dict) for section in sections):
        raise SdfastError(f"cannot read {file}: indent the folders below a name, such as `comfyui:`")
    for section in sorted(sections, key=lambda section: not section.get("is_default")):
        base = file.parent / _expanded(section.get("base_path") or "")
        for key, value in section.items():
            lines = value if isinstance(value, list) else str(value or "").splitlines()
            for line in filter(None, map(_expanded, lines)):
                yield str(key).lower(), Path(os.path.abspath(base / line))


def says_velocity(checkpoint: Path) -> bool:
    """Whether a config beside a checkpoint, under its name, says that it predicts velocity."""
    file = checkpoint.with_suffix(".yaml")
    if not file.is_file():
        return False
    settings = _at(_read(file), "model", "params")
    scaling = _at(settings, "denoiser_config", "params", "scaling_config", "target")  # as SDXL's say it
    return _at(settings, "parameterization") == "v" or str(scaling).endswith(".VScaling")


def _read(file: Path) -> dict[Any, Any]:
    try:
        content = yaml.safe_load(read_text(file)) or {}
    except OSError as error:
        raise SdfastError(f"cannot read {file}: {error.strerror}") from None
    except (yaml.YAMLError, RecursionError, ValueError, SdfastError) as error:
        place = f"line {mark.line + 1}: " if (mark := getattr(error, "problem_mark", None)) else ""
        raise SdfastError(f"cannot read {file}: {place}{getattr(error, 'problem', error)}") from None
    if not isinstance(content, dict):
        raise SdfastError(f"cannot read {file}: it should hold lines such as `key: value`")
    return content


def _at(value: Any, *keys: str) -> Any:
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def _expanded(path: Any) -> str:
    return os.path.expandvars(os.path.expanduser(str(path).strip().replace("\\", "/")))
