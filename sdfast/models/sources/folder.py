"""The user's own models, in a folder as AUTOMATIC1111 or ComfyUI keeps it."""

import difflib
import os
import re
from pathlib import Path
from typing import Literal

from sdfast.errors import SdfastError
from sdfast.models.sources.listing import Listing, is_pickle, is_same, subfolders
from sdfast.models.sources.yaml_files import extra_model_paths

Kind = Literal["checkpoint", "LoRA", "VAE", "ControlNet", "embedding"]
PICTURES = (".png", ".webp", ".jxl", ".avif")

# The names of the folders that hold each kind, in lower case.
_FOLDERS: dict[Kind, tuple[str, ...]] = {
    "checkpoint": ("stable-diffusion", "checkpoints", "diffusers"),
    "LoRA": ("lora", "loras", "lycoris"),
    "VAE": ("vae",),
    "ControlNet": ("controlnet",),
    "embedding": ("embeddings",),
}


class ModelFolder:
    """Files by name: the path below their kind's folder, without the suffix, as in `styles/ink`."""

    def __init__(self, root: str | Path) -> None:
        self.root = Path(os.path.abspath(Path(root).expanduser()))
        if not os.path.isdir(self.root):
            raise SdfastError(f"there is no model folder {root}")
        self._top = self.root.parent if self.root.name.lower() == "models" else self.root
        extras = self._top / "extra_model_paths.yaml"
        self._extras = list(extra_model_paths(extras)) if os.path.isfile(extras) else []
        self._listings: dict[Kind, Listing] = {}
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
        listing = self._listings[kind] = Listing(self._folders(kind))
        return {
            name: path
            for name, path in listing.models.items()
            if path.suffix.lower() in readable or not is_pickle(path)
            if not (kind == "checkpoint" and name.lower().endswith(".vae"))  # a VAE beside its model
        }

    def embeddings(self) -> dict[str, Path]:
        """All that a prompt may mean, readable or not. AUTOMATIC1111 can keep one in a picture."""
        listing = Listing(self._folders("embedding"))
        previewed = {file.stem.lower() for file in listing.models.values()}
        pictures = (each for each in listing.others if each.suffix.lower() in PICTURES)
        return listing.models | {each.stem: each for each in pictures if each.stem.lower() not in previewed}

    def find(self, kind: Kind, name: str) -> Path | None:
        """By a name in any letter case, with or without its suffix and, if that is clear, its subfolders.

        Pickles are found too, so that loading can say why it refuses them.
        """
        # A prompt may name a LoRA in every live frame, which should not cost a walk through the folder.
        listing, folders, name = self._listings.get(kind), self._folders(kind), name.strip()
        if not (listing and listing.is_current(folders)):
            listing = self._listings[kind] = Listing(folders)
        matches = listing.named(name) or (listing.trained_as(name) if kind == "LoRA" else [])
        paths = [listing.models[match] for match in matches]
        if not all(is_same(paths[0], other) for other in paths[1:]):
            raise SdfastError(f"the {kind} {name} could be {' or '.join(matches)}: name one in full")
        return paths[0] if paths else None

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
        text = str(error)
        folders = {self.root, self._top, *(path for _, path in self._extras)}
        for folder in sorted(folders, key=lambda folder: -len(folder.parts)):
            text = text.replace(os.path.join(folder, ""), "") if folder.name else text
        return text

    def _folders(self, kind: Kind) -> list[Path]:
        # AUTOMATIC1111 keeps its embeddings beside models/, and its ControlNet extension has a folder too.
        parents = [self.root, *subfolders(self.root, "models")] + [self._top] * (kind == "embedding")
        folders = [folder for parent in parents for folder in subfolders(parent, *_FOLDERS[kind])]
        folders += [self._top / "extensions" / "sd-webui-controlnet" / "models"] * (kind == "ControlNet")
        folders += [path for key, path in self._extras if key in _FOLDERS[kind]]
        return list(filter(os.path.isdir, dict.fromkeys(folders)))
