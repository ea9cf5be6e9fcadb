"""Listing a repository on the hub, and downloading its files into Hugging Face's cache."""

import filecmp
import re
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import huggingface_hub as hub
from huggingface_hub import errors
from huggingface_hub.hf_api import RepoSibling
from huggingface_hub.utils import tqdm

from sdfast.errors import Cancelled, SdfastError
from sdfast.models.sources.waits import in_background, report, waiting

_TIMEOUT = 10  # seconds
_PATIENCE = 300  # seconds for which a busy hub is asked again: its rate limit's window
_PATIENCE_WITH_A_COPY = 5
_CLOSING_SECONDS = 1.5
_EARLY_SHARD = re.compile(r"-(\d+)-of-(?!\1\.)")


class DownloadError(SdfastError):
    def __init__(self, repository: str, reason: str) -> None:
        super().__init__(f"cannot download {repository}: {reason.rstrip('.')}")
        self.repository = repository


class Remote:
    """A hub repository at one commit, or the file or folder `within` it."""

    def __init__(self, name: str, within: str = "") -> None:
        self.name, self._within = name, within
        self._cache = Path(hub.constants.HF_HUB_CACHE, "--".join(["models", *name.split("/")]))
        self._token: bool | None = None  # False once the hub has refused the user's
        self._commit = ""
        self._files: dict[str, RepoSibling] = {}
        self._weights: list[str] = []  # those fetched so far

    def list_files(self) -> list[str]:
        """Paths from the root, as `main` has them now. Later fetches keep to that commit."""
        with waiting(), self._explained():
            info = self._ask()
        self._commit, self._files = str(info.sha), {file.rfilename: file for file in info.siblings or []}
        return list(self._files)

    def fetch(self, names: list[str], label: str) -> Path:
        """The snapshot that holds these files."""
        snapshot = self._cache / "snapshots" / self._commit
        if missing := sorted(name for name in names if not (snapshot / name).is_file()):
            with waiting(), self._explained():
                transfer = _Transfer(f"Downloading {label}", [self._files[name] for name in missing])
                download = partial(hub.hf_hub_download, self.name, revision=self._commit, token=self._token)
                transfer.run(download, self._cache / "blobs")
            # Other programs find a copy through this reference, so it must not leave a fuller one.
            if self.earlier_copy() == snapshot:
                with suppress(OSError):
                    (self._cache / "refs").mkdir(exist_ok=True)
                    (self._cache / "refs" / "main").write_text(self._commit)
        self._weights += [name for name in names if name.endswith(".safetensors")]
        return snapshot

    def earlier_copy(self) -> Path | None:
        """The snapshot with the most networks, and the newest of those. An update may have been cut short."""

        def fullness(snapshot: Path) -> tuple[int, int]:
            place = snapshot / self._within
            weights = [place] if place.is_file() else place.rglob("*.safetensors")
            networks = {file.parent for file in weights if not _EARLY_SHARD.search(file.name)}
            return len(networks), snapshot.stat().st_mtime_ns

        snapshots = self._cache.glob("snapshots/*")
        return max((each for each in snapshots if (each / self._within).exists()), key=fullness, default=None)

    def copy_holding(self, names: list[str]) -> Path | None:
        """An earlier copy with these files, unless taking them would mix two versions' weights."""
        copy, snapshot = self.earlier_copy(), self._cache / "snapshots" / self._commit
        if not (copy and all((copy / name).is_file() for name in names + self._weights)):
            return None
        return copy if all(filecmp.cmp(copy / name, snapshot / name) for name in self._weights) else None

    def _ask(self) -> hub.ModelInfo:
        deadline = time.monotonic() + (_PATIENCE_WITH_A_COPY if self.earlier_copy() else _PATIENCE)
        backoff = 1
        while True:
            ask = partial(hub.HfApi().model_info, timeout=_TIMEOUT, files_metadata=True, token=self._token)
            try:
                return in_background(partial(ask, self.name), partial(report, "Asking the hub"))
            except errors.HfHubHTTPError as error:
                response = error.response
                if response.status_code == 401 and "authorization" in response.request.headers:
                    if self._token is False:
                        raise
                    self._token = False  # a public model needs none
                    continue
                asked = response.headers.get("retry-after", "")
                pause = max(backoff, int(asked) if asked.isdecimal() else 0)
                if response.status_code != 429 or time.monotonic() + pause > deadline:
                    raise
            in_background(partial(time.sleep, pause), partial(report, "Waiting for the hub, which is busy"))
            backoff = min(2 * backoff, 60)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except Cancelled:
            raise
        except errors.GatedRepoError:
            reason = "it is gated: accept its terms on the hub, then run `hf auth login`"
        except errors.RepositoryNotFoundError:
            reason = "there is no such file or folder here and no such public model on the hub"
            if self._token is False:
                reason += ", which refused your token: for a private model, run `hf auth login`"
        except errors.HfHubHTTPError as error:
            reason = f"the hub answered with status {error.response.status_code}"
        except errors.OfflineModeIsEnabled:
            reason = "HF_HUB_OFFLINE is set"
        except Exception as error:  # the HTTP client's own types differ between releases of the hub library
            reason = first_line(error.__cause__ or error)
        else:
            return
        raise DownloadError(self.name, reason)


class _Transfer:
    """Files that are downloaded in turn, under one progress bar."""

    _running: ClassVar[set["_Transfer"]] = set()

    def __init__(self, doing: str, files: list[RepoSibling]) -> None:
        self._doing, self._files = doing, files
        self._done = 0  # bytes
        self._writing: RepoSibling | None = None
        self._abandoned, self._ended = threading.Event(), threading.Event()

    def run(self, download: Callable[..., Any], blobs: Path) -> None:
        total = sum(file.size or 0 for file in self._files)
        bar = tqdm(desc=self._doing, total=total, unit="B", unit_scale=True, delay=1, disable=None)

        def show() -> None:
            bar.update(self._done - bar.n)
            report(self._doing, self._done, total)

        self._running.add(self)
        try:
            in_background(partial(self._download, download), show)
        except (Cancelled, KeyboardInterrupt):
            self._abandon(blobs)
            raise
        finally:
            self._running.discard(self)
            bar.close()

    def _download(self, download: Callable[..., Any]) -> None:
        try:
            for file in self._files:
                if self._abandoned.is_set():
                    return
                before = self._done
                download(file.rfilename, tqdm_class=self._counter(file))
                self._done, self._writing = before + (file.size or 0), None
        finally:
            self._ended.set()

    def _counter(self, file: RepoSibling) -> type[tqdm]:
        """A hidden progress bar, which is the hub library's only hook into a download."""
        transfer = self

        class Counter(tqdm):
            def __init__(self, **options: Any) -> None:
                super().__init__(disable=True)
                transfer._writing = file

            def update(self, count: Any = 1) -> None:
                if transfer._abandoned.is_set():
                    raise Cancelled("cancelled")
                transfer._done += count

            def update_transfer(self, *bytes_received: Any, **options: Any) -> None:
                """Without this, Xet would make a second bar for the network, and bytes would count twice."""

            set_transfer_postfix_str = set_postfix_str = update_transfer

        return Counter

    def _abandon(self, blobs: Path) -> None:
        self._abandoned.set()
        if self._running == {self}:  # Xet downloads in native code, and stops only all its transfers at once
            with suppress(ImportError):
                from huggingface_hub.utils._xet import abort_xet_session

                abort_xet_session()
        # The library never resumes a partial file, and would delete it only if the process lived to see it.
        if file := self._writing:
            for partial_file in blobs.glob(f"{file.lfs.sha256 if file.lfs else file.blob_id}*.incomplete"):
                try:
                    partial_file.unlink(missing_ok=True)
                except OSError:  # Windows deletes no open file: give the library time to close and delete it
                    self._ended.wait(_CLOSING_SECONDS)


def first_line(error: BaseException) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__)[:200]
