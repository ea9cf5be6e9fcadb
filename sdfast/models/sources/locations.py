"""Where weights come from: a .safetensors file, a folder, or a repository on the hub."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any

from sdfast.errors import SdfastError
from sdfast.models.sources.downloads import DownloadError, Remote, first_line
from sdfast.models.sources.waits import read_ahead

__all__ = ["DownloadError", "Repository", "label", "locate", "reading"]

_PICKLES = (".bin", ".ckpt", ".pt", ".pth", ".pkl")
_NO_PICKLES = "pickled weights can run code, so sdfast reads only .safetensors"
_HUB_SOURCE = re.compile(r"(\w[\w.-]*/\w[\w.-]*)((?:/[^/.][^/]*)*)/?", re.ASCII)  # a repository, a path in it
_WEIGHTS = re.compile(r"(?:diffusion_pytorch_)?model(?:\.(fp16))?(?:-\d+-of-\d+)?\.safetensors")


class Repository:
    """A folder, here or in a hub repository, from which only the files that are needed get fetched."""

    def __init__(self, name: str, folder: Path | None = None) -> None:
        self.name, self._folder, self.on_hub = name, folder, folder is None
        repository, self._subfolder = _split(name) if folder is None else (name, "")
        self._remote = Remote(repository, self._subfolder)
        self._unreachable: DownloadError | None = None  # why an earlier download stands in for the hub

    def __str__(self) -> str:
        return self.name

    @cached_property
    def files(self) -> list[str]:
        """Paths from the folder. When the hub cannot be reached, those of an earlier download."""
        if (folder := self._folder) is None:
            try:
                listed = map(PurePosixPath, self._remote.list_files())
            except DownloadError as error:
                folder = self._fall_back(self._remote.earlier_copy(), error)
            else:
                inside = [name for name in listed if PurePosixPath(self._subfolder) in name.parents]
                if self._subfolder and not inside:
                    raise SdfastError(f"{self._remote.name} has no folder {self._subfolder}")
                return [str(name.relative_to(self._subfolder)) for name in inside]
        paths = (path for pattern in ("*", "*/*") for path in folder.glob(pattern) if path.is_file())
        return sorted(path.relative_to(folder).as_posix() for path in paths)

    @cached_property
    def configs(self) -> Path:
        """The local folder, holding at least every config and the tokenizer."""
        return self.fetch([name for name in self.files if name.endswith((".json", "merges.txt"))])

    def has(self, network: str) -> bool:
        return f"{network}/config.json" in self.files

    def lacks(self, what: str) -> SdfastError:
        """The error for something missing, which in an unfinished download is no fault of the model."""
        return self._unreachable or SdfastError(f"{self} has no {what}")

    def config(self, name: str) -> dict[str, Any]:
        """A JSON file's contents, or an empty dictionary if there is no such file."""
        if name not in self.files:
            return {}
        with reading(f"{self}/{name}"):
            return dict(json.loads((self.configs / name).read_text("utf-8")))

    def fetch(self, names: list[str]) -> Path:
        """The local folder, holding at least these files."""
        place = PurePosixPath(label(self.name), names[0] if len(names) == 1 else "")
        shown = str(place.parent if len(names) == 1 else place)  # as in stable-diffusion-v1-5/unet
        folder = self._folder or self._download(names, shown)
        if self._unreachable and not all((folder / name).is_file() for name in names):
            raise self._unreachable
        with reading(self):
            read_ahead(shown, (folder / name for name in names))
        return folder

    def fetch_weights(self, part: str, half: bool) -> tuple[Path, str | None]:
        """A network's folder and the variant in it: `fp16` if that is wanted, or if there is no other."""
        names = [PurePosixPath(name) for name in self.files]
        inside = [name for name in names if name.parent == PurePosixPath(part)]
        variants: dict[str | None, list[str]] = {}
        for name in inside:
            if match := _WEIGHTS.fullmatch(name.name):
                variants.setdefault(match[1], []).append(str(name))
        if not variants:
            reason = f": {_NO_PICKLES}" if any(name.suffix in _PICKLES for name in inside) else ""
            raise self.lacks(f".safetensors weights for its {part or 'network'}{reason}")
        variant = "fp16" if "fp16" in variants and (half or None not in variants) else None
        return self.fetch(variants[variant]) / part, variant

    def fetch_only_file(self) -> Path:
        """The one .safetensors file at the root, as a LoRA's repository has."""
        names = [name for name in self.files if name.endswith(".safetensors") and "/" not in name]
        names = [name for name in names if name == "pytorch_lora_weights.safetensors"] or names
        if not names:
            raise self.lacks(".safetensors file")
        if len(names) > 1:
            raise SdfastError(f"{self} holds {len(names)} .safetensors files: give the path of one")
        return self.fetch(names) / names[0]

    def _download(self, names: list[str], shown: str) -> Path:
        paths = [str(PurePosixPath(self._subfolder, name)) for name in names]
        try:
            return self._remote.fetch(paths, shown) / self._subfolder
        except DownloadError as error:
            return self._fall_back(self._remote.copy_holding(paths), error)

    def _fall_back(self, copy: Path | None, error: DownloadError) -> Path:
        if copy is None:
            raise error
        self._folder, self._unreachable = copy / self._subfolder, error
        return self._folder


def locate(source: str) -> Path | Repository:
    """A single file, fetched if need be, or a repository. What exists on disk wins over the hub."""
    path = Path(source).expanduser()
    with reading(source):
        if path.is_dir():
            return Repository(source, path)
        if path.suffix.lower() in _PICKLES:
            raise SdfastError(f"cannot load {source}: {_NO_PICKLES}")
        if path.is_file():
            if path.suffix.lower() != ".safetensors":
                raise SdfastError(f"cannot load {source}: it is not a .safetensors file")
            read_ahead(label(source), [path])
            return path
    if _HUB_SOURCE.fullmatch(source):
        repository, inside = _split(source)
        mistyped = inside and Path(path.parts[0]).is_dir()  # a path that starts here is not sent to the hub
        if not mistyped and path.suffix.lower() != ".safetensors":
            return Repository(source)
        if not mistyped and inside:
            return _hub_file(repository, inside)
    raise SdfastError(f"cannot load {source}: there is no such file or folder")


def _hub_file(repository: str, name: str) -> Path:
    remote = Remote(repository, within=name)
    try:
        if name not in (listed := remote.list_files()):
            raise SdfastError(f"{repository} has no file {name}")
        beside = [config] if (config := str(PurePosixPath(name).with_suffix(".yaml"))) in listed else []
        snapshot = remote.fetch([name, *beside], label(name))
    except DownloadError:
        if not (copy := remote.earlier_copy()):
            raise
        snapshot = copy
    with reading(f"{repository}/{name}"):
        read_ahead(label(name), [snapshot / name])
    return snapshot / name


def _split(source: str) -> tuple[str, str]:
    """A hub repository's id, and the path within it."""
    owner, name, *inside = source.rstrip("/").split("/")
    return f"{owner}/{name}", "/".join(inside)


def label(source: str) -> str:
    """A short name for pictures' metadata, which should not reveal the user's folders."""
    return Path(source).absolute().name.removesuffix(".safetensors")


@contextmanager
def reading(source: object) -> Iterator[None]:
    """Report in one line whatever the libraries raise on a damaged or foreign file; it can be of any type."""
    try:
        yield
    except SdfastError:
        raise
    except Exception as error:
        raise SdfastError(f"cannot load {source}: {first_line(error)}") from error
