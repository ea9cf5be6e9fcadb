"""The user's own models, in a folder as AUTOMATIC1111 or ComfyUI keeps it."""

import difflib
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

from sdfast.errors import SdfastError

Kind = Literal["checkpoint", "LoRA", "VAE", "ControlNet", "embedding"]

# The names of the folders that hold each kind, in lower case.
_FOLDERS: dict[Kind, tuple[str, ...]] = {
    "checkpoint": ("stable-diffusion", "checkpoints", "diffusers"),
    "LoRA": ("lora", "loras", "lycoris"),
    "VAE": ("vae",),
    "ControlNet": ("controlnet",),
    "embedding": ("embeddings",),
}
_SAFE = ".safetensors"
_PICKLES = (".ckpt", ".pt", ".pth", ".bin")  # never listed, but found, so that loading can say why it refuses
_DIFFUSERS = ("model_index.json", "config.json", "adapter_config.json")  # each makes its folder one model


class ModelFolder:
    """Files by name: the path below their kind's folder, without the suffix, as in `styles/ink`."""

    def __init__(self, root: str | Path) -> None:
        self.root = Path(os.path.abspath(Path(root).expanduser()))
        if not os.path.isdir(self.root):
            raise SdfastError(f"there is no model folder {root}")
        self._seen: dict[tuple[Kind, str], Path] = {}
        if not any(map(self._folders, _FOLDERS)):
            raise SdfastError(
                f"{root} is not a model folder: it has none of checkpoints, loras, vae, controlnet and "
                "embeddings, or AUTOMATIC1111's names for them"
            )

    def names(self, kind: Kind) -> list[str]:
        """What can be loaded, in alphabetical order."""
        return list(self.files(kind))

    def files(self, kind: Kind) -> dict[str, Path]:
        readable = (".pt", ".bin") if kind == "embedding" else ()
        return {
            name: path
            for name, path in self._scan(kind).items()
            if path.suffix.lower() in readable or not _is_pickle(path)
        }

    def find(self, kind: Kind, name: str) -> Path | None:
        """By a name in any letter case, with or without its suffix and, if that is clear, its subfolders."""
        # A prompt may name a LoRA in every live frame, which should not cost a walk through the folder.
        known = self._seen.get((kind, name))
        if known and known.exists():
            return known
        wanted = _without_suffix(name.strip().replace("\\", "/"))
        entries = self._scan(kind)
        close = [other for other in entries if f"/{other}".lower().endswith(f"/{wanted}".lower())]
        whole = [other for other in close if len(other) == len(wanted)]
        matches = [other for other in whole if other == wanted] or whole or close
        if len(matches) > 1:
            raise SdfastError(f"the {kind} {name} could be {' or '.join(matches)}: name one in full")
        if not matches:
            return None
        path = entries[matches[0]]
        if not _is_pickle(path):  # which the user may yet convert
            self._seen[kind, name] = path
        return path

    def resolve(self, kind: Kind, source: str) -> str:
        """The path that a flag's value names here. What exists on disk wins, and hub ids come last."""
        if os.path.exists(source):
            return source
        if path := self.find(kind, source):
            return str(path)
        if re.search(r"[/:~]", source):
            return source
        close = difflib.get_close_matches(source, self.names(kind), n=1)
        raise SdfastError(
            f"{self.root} has no {kind} {source!r}" + (f": did you mean {close[0]}?" if close else "")
        )

    def without_paths(self, error: Exception) -> str:
        """An error's message as visitors may see it."""
        return str(error).replace(os.path.join(self.root, ""), "")

    def _scan(self, kind: Kind) -> dict[str, Path]:
        found = [
            (_without_suffix(path.relative_to(folder).as_posix()), path)
            for folder in self._folders(kind)
            for path in _walk(folder, ())
            if not (kind == "checkpoint" and path.stem.lower().endswith(".vae"))  # a VAE beside its model
        ]
        entries: dict[str, Path] = {}
        for name, path in sorted(found, key=lambda entry: (entry[0].lower(), _is_pickle(entry[1]))):
            entries.setdefault(name, path)
        return entries

    def _folders(self, kind: Kind) -> list[Path]:
        # AUTOMATIC1111 keeps its embeddings beside models/, and its ControlNet extension has a folder too.
        top = self.root.parent if self.root.name.lower() == "models" else self.root
        parents = [self.root, *_subfolders(self.root, "models")] + [top] * (kind == "embedding")
        folders = [folder for parent in parents for folder in _subfolders(parent, *_FOLDERS[kind])]
        extension = top / "extensions" / "sd-webui-controlnet" / "models"
        return folders + [extension] * (kind == "ControlNet" and os.path.isdir(extension))


def _is_pickle(path: Path) -> bool:
    return path.suffix.lower() in _PICKLES


def _without_suffix(name: str) -> str:
    stem, suffix = os.path.splitext(name)
    return stem if suffix.lower() in (_SAFE, *_PICKLES) else name


def _entries(folder: Path) -> list[os.DirEntry[str]]:
    try:
        return sorted((entry for entry in os.scandir(folder) if entry.name[0] != "."), key=lambda e: e.name)
    except OSError:  # an unreadable folder should not hide the others
        return []


def _subfolders(folder: Path, *names: str) -> list[Path]:
    return [Path(entry) for entry in _entries(folder) if entry.name.lower() in names and os.path.isdir(entry)]


def _walk(folder: Path, above: tuple[str, ...]) -> Iterator[Path]:
    """Weight files, and models in diffusers' layout. Links are followed, as folders are often shared so."""
    real, entries = os.path.realpath(folder), _entries(folder)
    if real in above:
        return
    if above and any(entry.name in _DIFFUSERS for entry in entries):
        yield folder
        return
    for entry in entries:
        if os.path.isdir(entry):
            yield from _walk(Path(entry), (*above, real))
        elif entry.name != _without_suffix(entry.name) and os.path.isfile(entry):
            yield Path(entry)
