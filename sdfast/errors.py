"""The one exception that front ends show to users as it is."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


class SdfastError(Exception):
    """A fault that the user can mend, described in one line."""

    paths: tuple[str, ...] = ()  # of the files and folders that the message may name: see `about`

    def without_paths(self) -> str:
        """The message for someone on another machine, with each file's name in place of its path."""
        message = str(self)
        for path in sorted(self.paths, key=len, reverse=True):
            message = message.replace(path, Path(path).name)
        return message


class Cancelled(SdfastError):
    """Raised by a progress callback to stop a generation between steps."""


class KernelError(SdfastError):
    """A kernel could not be compiled, loaded or launched."""

    def __str__(self) -> str:
        return f"the CUDA kernels cannot run: {super().__str__()}"


class OutOfMemory(SdfastError):
    """The work does not fit the device's memory. Freeing some, such as another model's, may help."""


@contextmanager
def about(*paths: str | Path) -> Iterator[None]:
    """Errors from the block carry these paths, so that their cause can be told without them."""
    try:
        yield
    except SdfastError as error:
        for path in paths:
            expanded = os.path.expanduser(path)
            spellings = str(path), str(Path(expanded)), os.path.abspath(expanded)
            error.paths += tuple(each for each in spellings if Path(each).name)
        raise
