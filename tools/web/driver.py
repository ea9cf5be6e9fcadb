"""Starts the web app in a process of its own, and opens it in Chromium."""

import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from playwright.sync_api import Page, sync_playwright

ROOT = Path(__file__).resolve().parents[2]


class App(NamedTuple):
    page: Page
    pid: int  # of the server
    folder: Path  # its temporary files


@contextmanager
def open_app(flags: list[str], **page_options: Any) -> Iterator[App]:
    """`flags` are those of `sdfast ui`."""
    with tempfile.TemporaryDirectory() as folder, sync_playwright() as playwright:
        command = [sys.executable, str(ROOT / "app.py"), *flags]
        server = subprocess.Popen(
            command, env=os.environ | {"TMPDIR": folder}, stdout=subprocess.PIPE, text=True
        )
        try:
            assert server.stdout
            address, ready = server.stdout.readline(), server.stdout.readline()
            if not ready:
                sys.exit("the server did not start")
            browser = playwright.chromium.launch(
                executable_path=shutil.which("chromium"),
                args=["--disable-gpu", "--disable-background-networking", "--disable-component-update"],
            )
            page = browser.new_page(**page_options)
            page.set_default_timeout(600_000)
            page.goto(address.split()[-1])
            page.wait_for_selector("#studio[data-ready]")
            yield App(page, server.pid, Path(folder))
        finally:
            server.terminate()
            server.wait()
