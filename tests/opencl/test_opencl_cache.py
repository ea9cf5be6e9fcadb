"""A bad cache or home costs a recompile. PoCL reads its folder once, so each start is a process."""

import os
import subprocess
import sys
import zipfile
from pathlib import Path
from types import SimpleNamespace

import pytest

from sdfast.backends.opencl import cache

PRODUCT = """
import torch
from sdfast.backends.opencl import opencl_backend

q = torch.ones(1, 4, 8)
print(opencl_backend().attention(q, q, q, 1).sum().item())
"""


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Plays one process, whose driver compiles `kernels`. Returns what it found compiled, and where."""
    monkeypatch.setenv("SDFAST_CACHE", str(tmp_path))

    def run(**kernels):
        at_exit = []
        with monkeypatch.context() as patch:
            patch.setattr(os, "environ", {"SDFAST_CACHE": os.environ["SDFAST_CACHE"]})
            patch.setattr(cache.atexit, "register", lambda *call: at_exit.append(call))
            cache.prepare_pocl()
            folder = Path(os.environ["POCL_CACHE_DIR"])
        found = {path.stem: path.read_bytes() for path in folder.glob("*/*.so")}
        (folder / "AB").mkdir(parents=True, exist_ok=True)
        for name, code in kernels.items():
            (folder / "AB" / f"{name}.so").write_bytes(code)
        ((finish, *arguments),) = at_exit
        finish(*arguments)
        assert not folder.exists()
        return found, folder

    return run


def test_kernels_are_kept_from_run_to_run(run):
    assert run(conv=b"1")[0] == {}
    assert run(attention=b"2")[0] == {"conv": b"1"}
    assert run()[0] == {"conv": b"1", "attention": b"2"}


def test_no_damage_to_the_archive_reaches_the_driver(run, tmp_path):
    run(conv=b"machine code")
    archive = tmp_path / "opencl" / "pocl.zip"
    whole = archive.read_bytes()
    for place in range(len(whole)):
        for damaged in (whole[:place], whole[:place] + bytes([whole[place] ^ 0x55]) + whole[place + 1 :]):
            archive.write_bytes(damaged)
            assert run()[0] in ({}, {"conv": b"machine code"})
    archive.write_bytes(b"rubbish")
    run(conv=b"anew")
    assert run()[0] == {"conv": b"anew"}


def test_a_full_cache_is_read_but_not_worked_in(run, tmp_path, monkeypatch):
    run(conv=b"1")
    monkeypatch.setattr(
        cache.shutil,
        "disk_usage",
        lambda path: SimpleNamespace(free=0 if tmp_path in path.parents else 2**40),
    )
    found, folder = run()
    assert found == {"conv": b"1"} and tmp_path not in folder.parents


def test_an_archive_past_its_limit_starts_again(run, monkeypatch):
    monkeypatch.setattr(cache, "_ROOM", 10)
    run(conv=b"123456")
    assert run(attention=b"123456")[0] and not run()[0]


def test_a_cache_that_cannot_be_written_is_not_needed(run, tmp_path):
    (tmp_path / "opencl").touch()  # nothing can be made under a file, even by root
    found, folder = run(conv=b"1")
    assert found == {} and tmp_path not in folder.parents


def test_the_real_driver_needs_no_home(opencl, tmp_path):
    (tmp_path / "home").touch()
    inherited = ("POCL_CACHE_DIR", "PYOPENCL_NO_CACHE", "XDG_CACHE_HOME")
    environment = {name: value for name, value in os.environ.items() if name not in inherited}
    environment |= {"HOME": str(tmp_path / "home"), "SDFAST_CACHE": str(tmp_path)}
    done = subprocess.run([sys.executable, "-c", PRODUCT], env=environment, capture_output=True, text=True)
    assert done.stdout == "32.0\n", done.stderr
    if opencl.queue.device.platform.name == "Portable Computing Language":
        with zipfile.ZipFile(tmp_path / "opencl" / "pocl.zip") as kernels:
            assert any(name.endswith("attention.so") for name in kernels.namelist())
