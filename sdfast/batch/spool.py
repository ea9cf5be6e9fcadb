"""A sorted mapping in a temporary file, so that memory does not grow with the number of jobs."""

import pickle
import sqlite3
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Generic, TypeVar

from sdfast.errors import SdfastError

Value = TypeVar("Value")


class Spool(Generic[Value]):
    """For one thread. The file has no name, so nothing else can read it and a kill leaves nothing behind."""

    def __init__(self) -> None:
        self._database = sqlite3.connect("")
        weakref.finalize(self, self._database.close).atexit = False
        self._execute("PRAGMA cache_size = -128")
        self._execute("PRAGMA journal_mode = OFF")
        self._execute("CREATE TABLE items (key BLOB UNIQUE, place BLOB, value BLOB)")
        self._execute("CREATE INDEX places ON items (place)")

    def add(self, value: Value, key: str | None = None, place: str = "") -> None:
        """Values come back sorted by `place`, and then as they were added. A key holds its latest value."""
        item = (key and _encode(key), _encode(place), pickle.dumps(value))
        self._execute("REPLACE INTO items VALUES (?, ?, ?)", *item)

    def pop(self, key: str) -> Value | None:
        found = self._execute("SELECT value FROM items WHERE key = ?", _encode(key))
        self._execute("DELETE FROM items WHERE key = ?", _encode(key))
        return pickle.loads(found[0]) if found else None

    def __iter__(self) -> Iterator[Value]:
        with _in_temporary_folder():  # reading writes too, when it pushes a changed page out of the cache
            for (value,) in self._database.execute("SELECT value FROM items ORDER BY place, rowid"):
                yield pickle.loads(value)

    def __len__(self) -> int:
        return self._execute("SELECT count(*) FROM items")[0]

    def _execute(self, statement: str, *values: Any) -> Any:
        """The first row of the answer, if there is one."""
        with _in_temporary_folder():
            return self._database.execute(statement, values).fetchone()


@contextmanager
def _in_temporary_folder() -> Iterator[None]:
    try:
        yield
    except sqlite3.DatabaseError as error:
        advice = "free some space there, or set TMPDIR (TMP on Windows) to another"
        raise SdfastError(
            f"cannot keep the list of jobs in the temporary folder ({error}): {advice}"
        ) from None


def _encode(text: str) -> bytes:
    return text.encode(errors="surrogatepass")  # a file's name need not be valid Unicode
