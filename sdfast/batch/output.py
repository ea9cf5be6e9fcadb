"""The output folder: pictures, their manifest and their contact sheet, shared by any number of processes."""

import threading
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import chain
from pathlib import Path

from filelock import FileLock

from sdfast.batch import manifest, sheet
from sdfast.batch.manifest import Record
from sdfast.batch.plan import Picture
from sdfast.batch.spool import Spool
from sdfast.errors import SdfastError
from sdfast.inputs.files.writing import DRAFTS, check_writable, write_atomically, writing
from sdfast.inputs.pictures.images import open_image


class Output:
    def __init__(self, folder: Path) -> None:
        """Refuses a folder that cannot be written, or where a file of the user's would be replaced."""
        self.folder, self.manifest, self.sheet = folder, folder / "manifest.jsonl", folder / "index.html"
        if folder.exists() and not folder.is_dir():
            raise SdfastError(f"cannot write into {folder}: it is not a folder")
        check_writable(self.manifest)
        check_writable(self.sheet)
        deque(manifest.read(self.manifest), maxlen=0)
        if self.sheet.exists():
            with self.sheet.open(encoding="utf-8", errors="replace") as page:
                if page.read(len(sheet.SIGNATURE)) != sheet.SIGNATURE:
                    raise SdfastError(f"{self.sheet} is not sdfast's: move it, or use another folder")
        self._drafts = list(folder.glob(DRAFTS))
        self._threads, self._processes = threading.Lock(), FileLock(folder / ".manifest.lock")

    def has(self, file: str) -> bool:
        path = self.folder / file
        return path.is_file() and path.stat().st_size > 0

    def record(self, record: Record) -> None:
        with self._locked():
            manifest.append(self.manifest, record)

    def tidy(self, pictures: Iterable[Picture]) -> None:
        """Rewrites the manifest with one record for each picture, and the contact sheet from it."""
        for draft in self._drafts:  # one that has outlasted the whole run was left by a kill
            draft.unlink(missing_ok=True)
        with self._locked():
            known: Spool[Record] = Spool()
            current: Spool[Record] = Spool()
            earlier: Spool[Record] = Spool()
            for record in manifest.read(self.manifest):
                known.add(record, record.get("id"))
            for picture in pictures:
                if latest := self._update(picture, known.pop(picture.id)):
                    current.add(latest)
            for record in known:
                if "file" in record and self.has(record["file"]):
                    earlier.add(record)
            write_atomically(self.manifest, map(manifest.encode, chain(current, earlier)))
            page = sheet.render(current, earlier)
            write_atomically(self.sheet, (piece.encode(errors="replace") for piece in page))

    def _update(self, picture: Picture, record: Record | None) -> Record | None:
        """A picture's record as things stand, or None while it is still to be made."""
        if picture.row.error:
            return manifest.describe(picture, error=picture.row.error)
        moved = {"source": picture.row.source, "line": picture.row.line}
        done = self.has(picture.file)
        if record and ("file" in record) == done:
            return record | moved
        return self.describe_unrecorded(picture) if done else None

    def describe_unrecorded(self, picture: Picture) -> Record:
        """A run can end between saving a picture and recording it."""
        size = None
        with suppress(SdfastError), open_image(self.folder / picture.file) as image:
            size = image.size
        return manifest.describe(picture, file=picture.file, size=size, milliseconds=None, notices=[])

    @contextmanager
    def _locked(self) -> Iterator[None]:
        with self._threads, writing(self.manifest):  # threads queue, where the file's lock has to be polled
            self.folder.mkdir(parents=True, exist_ok=True)
            with self._processes:
                yield
