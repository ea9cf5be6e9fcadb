"""What Ctrl-C does to a run."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NoReturn

_SHOW_CURSOR = b"\x1b[?25h"  # a progress bar hides it


@contextmanager
def second_interrupt_kills() -> Iterator[None]:
    """The first Ctrl-C unwinds, and so saves what is finished. The second is the system's, and ends the
    process at once: a batch survives a kill, whereas an exception could land anywhere in the cleaning up.
    """
    in_main_thread = threading.current_thread() is threading.main_thread()
    if in_main_thread and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, _interrupt)
    try:
        yield
    finally:
        if in_main_thread and signal.getsignal(signal.SIGINT) is _interrupt:
            signal.signal(signal.SIGINT, signal.default_int_handler)


def _interrupt(*_: object) -> NoReturn:
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    with suppress(OSError):  # not through sys.stderr, whose lock the interrupted code may hold
        cursor = _SHOW_CURSOR if os.isatty(2) else b""
        os.write(2, cursor + b"\nSaving what is finished. Another Ctrl-C stops at once.\n")
    raise KeyboardInterrupt
