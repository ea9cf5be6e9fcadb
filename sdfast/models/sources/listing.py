"""The models below some folders, found in one walk that reads each folder once."""

import os
import re
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from safetensors import SafetensorError, safe_open

_SAFE = ".safetensors"
_PICKLES = (".ckpt", ".pt", ".pth", ".bin")
# A folder is one model if it has a config and the weights that go with it, under the libraries' own names.
_CONFIGS = {"config.json", "adapter_config.json"}
_OWN_WEIGHTS = re.compile(
    r"(diffusion_pytorch_model|pytorch_lora_weights|adapter_model)(\.fp16|-\d+-of-\d+)*"
)
_CLOCK_TICK = 50_000_000  # nanoseconds within which two changes may give a folder the same time


class Listing:
    """Links are followed, as folders are often shared so. Of two models with one name, the first counts."""

    def __init__(self, roots: Sequence[Path]) -> None:
        self._roots, self._began = roots, time.time_ns()
        self._times: dict[Path, int | None] = {}  # when each folder last changed
        self.others: list[Path] = []  # files that are no models, such as their previews
        found = [
            (without_suffix(path.relative_to(root).as_posix()), path)
            for root in roots
            for path in self._walk(root)
        ]
        self.models: dict[str, Path] = {}
        for name, path in sorted(found, key=lambda entry: (entry[0].lower(), is_pickle(entry[1]))):
            self.models.setdefault(name, path)

    def is_current(self, roots: Sequence[Path]) -> bool:
        """Whether no file has come or gone, which the folders' times tell far sooner than a walk."""
        return roots == self._roots and all(
            _changed(folder) == then and abs(self._began - (then or 0)) > _CLOCK_TICK
            for folder, then in self._times.items()
        )

    def named(self, name: str) -> list[str]:
        """Those that a name can mean: in any letter case, and with or without its suffix and subfolders."""
        wanted = without_suffix(name.replace("\\", "/"))
        ending = f"/{wanted}".lower()
        close = [other for other in self.models if f"/{other}".lower().endswith(ending)]
        whole = [other for other in close if len(other) == len(wanted)]
        return [other for other in whole if other == wanted] or whole or close or self._by_other_way(wanted)

    def trained_as(self, name: str) -> list[str]:
        """The LoRAs that had this name in training, which AUTOMATIC1111 puts in its tags."""
        return [listed for listed, alias in self._aliases.items() if alias.lower() == name.lower()]

    @cached_property
    def _aliases(self) -> dict[str, str]:
        aliases = {}
        for name, path in self.models.items():
            with suppress(OSError, SafetensorError), safe_open(path, "np") as stored:
                if alias := (stored.metadata() or {}).get("ss_output_name"):
                    aliases[name] = alias.strip()
        return aliases

    def _by_other_way(self, name: str) -> list[str]:
        """A folder that several links lead to is listed under one of them, but each names its models."""
        *way, last = name.lower().split("/")
        folders = list(self._roots) if way else []
        for step in way:
            folders = [inner for folder in folders for inner in subfolders(folder, step)]
        return [
            listed
            for listed, path in self.models.items()
            if without_suffix(path.name).lower() == last
            if any(is_same(path.parent, folder) for folder in folders)
        ]

    def _walk(self, root: Path) -> Iterator[Path]:
        """Links wait until last, so that a folder is listed under its own name where it has one."""
        waiting, seen = deque([root]), set()
        while waiting:
            folder = waiting.popleft()
            if (real := os.path.realpath(folder)) in seen:
                continue
            seen.add(real)
            self._times[folder] = _changed(folder)
            entries = _entries(folder)
            names = {entry.name for entry in entries}
            if folder != root and names >= {"model_index.json", "unet"}:
                yield folder
                continue
            files = [Path(entry) for entry in entries if entry.name != without_suffix(entry.name)]
            self.others += [Path(entry) for entry in entries if entry.name == without_suffix(entry.name)]
            apart = [file for file in files if not _OWN_WEIGHTS.fullmatch(file.stem)]
            if folder != root and names & _CONFIGS and apart != files:
                yield folder
                files = apart
            yield from filter(os.path.isfile, files)
            for entry in filter(os.path.isdir, entries):
                (waiting.append if entry.is_symlink() else waiting.appendleft)(Path(entry))


def is_pickle(path: Path) -> bool:
    return path.suffix.lower() in _PICKLES


def is_same(path: Path, other: Path) -> bool:
    with suppress(OSError):  # a link may have lost its target
        return path.samefile(other)
    return False


def without_suffix(name: str) -> str:
    stem, suffix = os.path.splitext(name)
    return stem if suffix.lower() in (_SAFE, *_PICKLES) else name


def subfolders(folder: Path, *names: str) -> list[Path]:
    """Those with one of these names, which are in lower case."""
    return [Path(entry) for entry in _entries(folder) if entry.name.lower() in names and os.path.isdir(entry)]


def _entries(folder: Path) -> list[os.DirEntry[str]]:
    try:
        return sorted((entry for entry in os.scandir(folder) if entry.name[0] != "."), key=lambda e: e.name)
    except OSError:  # an unreadable folder should not hide the others
        return []


def _changed(folder: Path) -> int | None:
    with suppress(OSError):
        return folder.stat().st_mtime_ns
    return None
