"""Textual inversion embeddings, as further rows of the text encoders' token tables."""

import re
import warnings
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file
from torch import Tensor
from torch.nn import ParameterDict

from sdfast.inputs.prompts.tokens import Embeddings
from sdfast.models.family import SDXL, Family, family_by_text_width, family_of, mismatch
from sdfast.models.lora.files import BUNDLED
from sdfast.models.sources.folder import PICTURES

_MAX_BYTES = 2**24  # 75 vectors for SDXL take 0.6 MB, and all embeddings are read when a model loads
_MAX_VECTORS = 75  # one chunk
_OLD_END = 2  # in CLIP's first configs, which then take the highest id for the end token


class _Unusable(Exception):
    """Says why an embedding is left out. That matters only to a prompt that names it."""


def add_embeddings(pipe: Any, files: Mapping[str, Path], loras: Iterable[Path]) -> Embeddings:
    """Append the vectors of `files`, and those that ship inside `loras`, after the vocabulary's own."""
    family = family_of(pipe)
    encoders = [getattr(pipe, name) for name in family.text_encoders]
    tables = [encoder.get_input_embeddings() for encoder in encoders]
    sources: dict[str, Path | dict[str, Tensor]] = {}
    for name, file in sorted(files.items(), key=lambda item: item[0].count("/")):
        sources.setdefault(file.stem.lower(), file)
        sources[name.lower()] = file
    origins = {name: source for name, source in sources.items() if isinstance(source, Path)}
    for lora in loras:
        bundled = _bundled(lora)
        sources, origins = bundled | sources, dict.fromkeys(bundled, lora) | origins

    ids, faults, by_token, rows = {}, {}, dict[str, str](), [[table.weight.detach() for table in tables]]
    end = len(tables[0].weight)
    for name, source in sources.items():
        try:
            tensors = _read(source) if isinstance(source, Path) else source
            # Diffusers keys the vectors by their token, and gives every file the same name.
            by_token |= {key.lower(): name for key in map(str, tensors) if re.fullmatch("<.+>", key)}
            vectors = _vectors(tensors, rows[0], family)
        except _Unusable as reason:
            faults[name] = str(reason)
            continue
        ids[name] = range(end, end := end + len(vectors[0]))
        rows.append(vectors)
    ids |= {token: ids[name] for token, name in by_token.items() if name in ids}
    faults |= {token: faults[name] for token, name in by_token.items() if name in faults}
    if ids:
        for encoder, parts in zip(encoders, zip(*rows, strict=True), strict=True):
            _replace_table(encoder, torch.cat(parts), pipe.tokenizer.eos_token_id)
    return Embeddings(ids, faults, origins | {token: origins[name] for token, name in by_token.items()})


def left_in_loras(loras: Iterable[Path], loaded: Embeddings) -> Embeddings:
    """`loaded`, and as faults those inside LoRAs that came later, too late for the model's token tables."""
    fault = "is inside a LoRA, and is only loaded when that LoRA is given with --lora"
    late = {name: fault for lora in loras for name in _bundled_names(lora) if name not in loaded.ids}
    return Embeddings(loaded.ids, late | dict(loaded.faults)) if late else loaded


@lru_cache(maxsize=256)  # a live frame should not read headers
def _bundled_names(lora: Path) -> tuple[str, ...]:
    return tuple(_bundled(lora))


def _bundled(lora: Path) -> dict[str, Any]:
    """The tensors of each embedding inside a LoRA's file, which keys them `bundle_emb.NAME.TENSOR`."""
    bundles: dict[str, Any] = {}
    # A file that cannot be read is reported when it is applied as a LoRA.
    with suppress(OSError, SafetensorError), safe_open(lora, "pt") as stored:
        for key in stored.keys():  # noqa: SIM118
            if key.startswith(BUNDLED):
                name, _, role = key.removeprefix(BUNDLED).replace(".string_to_param.", ".").rpartition(".")
                bundles.setdefault(name.lower(), {})[role] = stored.get_tensor(key)
    return bundles


def _read(file: Path) -> dict[str, Any]:
    if file.suffix.lower() in PICTURES:
        raise _Unusable("is inside a picture, and not a .safetensors or .pt file")
    try:
        if file.stat().st_size > _MAX_BYTES:
            raise _Unusable("is too large to be an embedding")
        if file.suffix.lower() == ".safetensors":
            return load_file(file)
        # The first trainers stored a ParameterDict. PyTorch warns about their pickles' protocol.
        with warnings.catch_warnings(action="ignore"), torch.serialization.safe_globals([ParameterDict]):
            stored = torch.load(file, "cpu", weights_only=True)  # which builds tensors and runs no code
        stored = stored.get("string_to_param", stored)
        return dict(stored.named_parameters() if isinstance(stored, ParameterDict) else stored)
    except _Unusable:
        raise
    except Exception:  # the libraries raise any type on a damaged or foreign file
        raise _Unusable("is damaged, or holds more than plain tensors") from None


def _vectors(tensors: Mapping[str, Any], tables: Sequence[Tensor], family: Family) -> list[Tensor]:
    """For each text encoder, [vectors, width] as its table holds them."""
    parts = [tensors[key] for key in ("clip_l", "clip_g") if key in tensors] or list(tensors.values())
    if len(parts) not in (1, 2) or not all(
        isinstance(part, Tensor) and part.ndim in (1, 2) for part in parts
    ):
        raise _Unusable("is not a textual inversion embedding")
    parts = [torch.atleast_2d(part.detach()) for part in parts]
    if [part.shape[1] for part in parts] != [table.shape[1] for table in tables]:
        its_family = SDXL.name if len(parts) == 2 else family_by_text_width(parts[0].shape[1])
        if its_family and its_family != family.name:
            raise _Unusable(mismatch("embedding", its_family, family))
        raise _Unusable("has vectors of another width than this model's")
    parts = [part.to(table) for part, table in zip(parts, tables, strict=True)]
    if not all(0 < len(part) == len(parts[0]) <= _MAX_VECTORS for part in parts):
        raise _Unusable(f"should have from 1 to {_MAX_VECTORS} vectors")
    if not all(part.isfinite().all() for part in parts):
        raise _Unusable("is damaged: its vectors are not finite")
    return parts


def _replace_table(encoder: Any, rows: Tensor, end_token: int) -> None:
    table = encoder.get_input_embeddings()
    table.weight = torch.nn.Parameter(rows, requires_grad=False)
    table.num_embeddings = encoder.config.vocab_size = len(rows)
    for part in (encoder.config, *encoder.modules()):
        if getattr(part, "eos_token_id", None) == _OLD_END:
            part.eos_token_id = end_token
