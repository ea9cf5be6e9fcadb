"""Where weights come from: a .safetensors file, a folder, or a repository on the hub."""

import glob
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any

import huggingface_hub as hub
from huggingface_hub import errors
from huggingface_hub.file_download import repo_folder_name

from sdfast.errors import SdfastError

_PICKLES = (".bin", ".ckpt", ".pt", ".pth", ".pkl")
_NO_PICKLES = "pickled weights can run code, so sdfast reads only .safetensors"
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_WEIGHTS = re.compile(r"(?:diffusion_pytorch_)?model(?:\.(fp16))?(?:-\d+-of-\d+)?\.safetensors")
_HUB_TIMEOUT = 10  # seconds


class DownloadError(SdfastError):
    def __init__(self, repository: str, reason: str) -> None:
        super().__init__(f"cannot download {repository}: {reason.rstrip('.')}")
        self.repository = repository


class Repository:
    """A folder or a hub repository, from which only the files that are needed get fetched."""

    def __init__(self, name: str, folder: Path | None = None) -> None:
        self.name, self._folder = name, folder
        self._commit = ""
        self._unreachable: DownloadError | None = None  # why an earlier download stands in for the hub

    def __str__(self) -> str:
        return self.name

    @cached_property
    def files(self) -> list[str]:
        """Paths from the root. When the hub cannot be reached, those of an earlier download."""
        if self._folder is None:
            try:
                with self._downloading():
                    info = hub.HfApi().model_info(self.name, timeout=_HUB_TIMEOUT)
                self._commit = str(info.sha)
                return [file.rfilename for file in info.siblings or []]
            except DownloadError as error:
                self._folder, self._unreachable = self._cached(), error
                if self._folder is None:
                    raise
        paths = (path for pattern in ("*", "*/*") for path in self._folder.glob(pattern) if path.is_file())
        return sorted(path.relative_to(self._folder).as_posix() for path in paths)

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
        if self._folder:
            return self._folder
        snapshot = self._cache / "snapshots" / self._commit
        if all((snapshot / name).is_file() for name in names):
            return snapshot  # spares a request and a progress bar
        with self._downloading():
            return Path(hub.snapshot_download(self.name, allow_patterns=list(map(glob.escape, names))))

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

    @property
    def _cache(self) -> Path:
        return Path(hub.constants.HF_HUB_CACHE, repo_folder_name(repo_id=self.name, repo_type="model"))

    def _cached(self) -> Path | None:
        main = self._cache / "refs" / "main"
        return self._cache / "snapshots" / main.read_text().strip() if main.is_file() else None

    @contextmanager
    def _downloading(self) -> Iterator[None]:
        try:
            yield
        except errors.GatedRepoError:
            reason = "it is gated: accept its terms on the hub, then run `hf auth login`"
        except errors.RepositoryNotFoundError:
            reason = "there is no such folder here and no such public model on the hub"
        except errors.HfHubHTTPError as error:
            reason = f"the hub answered with status {error.response.status_code}"
        except errors.OfflineModeIsEnabled:
            reason = "HF_HUB_OFFLINE is set"
        except Exception as error:  # the HTTP client's own types differ between releases of the hub library
            reason = _first_line(error.__cause__ or error)
        else:
            return
        raise DownloadError(self.name, reason)


def locate(source: str) -> Path | Repository:
    """A single file or a repository. What exists on disk wins over a hub id."""
    path = Path(source).expanduser()
    with reading(source):
        if path.is_dir():
            return Repository(source, path)
        if path.suffix.lower() in _PICKLES:
            raise SdfastError(f"cannot load {source}: {_NO_PICKLES}")
        if path.is_file():
            if path.suffix.lower() != ".safetensors":
                raise SdfastError(f"cannot load {source}: it is not a .safetensors file")
            return path
    if _HUB_ID.fullmatch(source) and path.suffix.lower() != ".safetensors":
        return Repository(source)
    raise SdfastError(f"cannot load {source}: there is no such file or folder")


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
        raise SdfastError(f"cannot load {source}: {_first_line(error)}") from error


def _first_line(error: BaseException) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__)[:200]
