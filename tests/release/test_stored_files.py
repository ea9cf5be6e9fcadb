"""What users stored with each release still opens whole. The record scripts say how it was made."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import record as first
import record_4f3c95e as second
from PIL import Image
from record import config_entries, run

# Each with its release's folder.
PICTURES = [pytest.param(first.STORED, name, "", id=name) for name in first.PICTURES] + [
    pytest.param(second.STORED, name, second.NOT_IN_THE_PNG.get(name, ""), id=name)
    for name in second.PICTURES
]
BATCHES = [pytest.param(first.STORED, "pictures", first.BATCHES, id="pictures")] + [
    pytest.param(second.STORED, f"batches/{name}", [line], id=name) for name, line in second.BATCHES.items()
]


@pytest.fixture(autouse=True)
def _in_a_copy(stored, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(stored, tmp_path / "stored"))


def assert_same_picture(path, stored):
    """To within rounding, which differs between CPUs, and which fast precision magnifies."""
    with Image.open(path) as new, Image.open(stored) as old:
        assert new.size == old.size
        errors = abs(np.array(new, int) - np.array(old, int))
        is_fast = "Precision: fast" in old.text["parameters"]
    assert errors.mean() < 12 if is_fast else errors.max() <= 2 and errors.mean() < 0.1, stored.name


def assert_holds(new, old):
    """`new` may have more keys, at any depth."""
    if isinstance(old, dict):
        for key, value in old.items():
            assert_holds(new[key], value)
    else:
        assert new == old


def records(folder):
    return {
        record["id"]: record
        for record in map(json.loads, (folder / "manifest.jsonl").read_bytes().splitlines())
    }


def job_of(record):
    return record["source"], record["line"] or 0, record["seed"]


def pngs(folder):
    return {path.name: path.read_bytes() for path in folder.glob("*.png")}


@pytest.mark.parametrize("kernels", ["on", "off"])
@pytest.mark.parametrize(("stored", "name", "flags"), PICTURES)
def test_a_png_remakes_its_picture(stored, name, flags, kernels):
    flags += f" --config config.toml --device cpu --kernels {kernels}"
    assert "The earlier picture had" not in run(f"generate --from {name} -o again.png {flags}").stderr
    assert_same_picture("again.png", stored / name)


@pytest.mark.parametrize(
    ("stored", "names"), [(first.STORED, ("dream", "loose")), (second.STORED, ("pony", "soft"))]
)
def test_a_config_loads_whole(stored, names):
    assert_holds(config_entries(*names), json.loads((stored / "config.json").read_text()))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("stored", "folder", "lines"), BATCHES)
def test_a_batch_resumes_with_nothing_to_make(stored, folder, lines, device):
    for line in lines:
        assert re.search(r"\b0 to make", run(f"batch {line} -o {folder} --device {device}").stderr)
    assert pngs(Path(folder)) == pngs(stored / folder)
    assert_holds(records(Path(folder)), records(stored / folder))


@pytest.mark.parametrize(("stored", "folder", "lines"), BATCHES)
def test_the_same_jobs_give_the_same_seeds_and_pictures(stored, folder, lines):
    for line in lines:
        run(f"batch {line} -o anew --device cpu")
    new, old = (sorted(records(each).values(), key=job_of) for each in (Path("anew"), stored / folder))
    for ours, theirs in zip(new, old, strict=True):
        assert job_of(ours) == job_of(theirs)
        assert_same_picture(Path("anew", ours["file"]), stored / folder / theirs["file"])
