"""What users stored with the release d52c4f8 still opens whole. record.py says how it was made."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from record import BATCHES, PICTURES, STORED, config_entries, run


@pytest.fixture(autouse=True)
def _in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "stored"))


def assert_same_picture(path, stored):
    """To within rounding, which differs between CPUs."""
    with Image.open(path) as new, Image.open(stored) as old:
        assert new.size == old.size
        errors = abs(np.array(new, int) - np.array(old, int))
    assert errors.max() <= 2 and errors.mean() < 0.1, stored.name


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


def pngs(folder):
    return {path.name: path.read_bytes() for path in folder.glob("*.png")}


@pytest.mark.parametrize("kernels", ["on", "off"])
@pytest.mark.parametrize("name", PICTURES)
def test_a_png_remakes_its_picture(name, kernels):
    result = run(f"generate --from {name} -o again.png --config config.toml --device cpu --kernels {kernels}")
    assert "The earlier picture had" not in result.stderr
    assert_same_picture("again.png", STORED / name)


def test_a_config_loads_whole():
    assert_holds(config_entries(), json.loads((STORED / "config.json").read_text()))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_batch_resumes_with_nothing_to_make(device):
    for line in BATCHES:
        assert "0 to make" in run(f"batch {line} -o pictures --device {device}").stderr
    assert pngs(Path("pictures")) == pngs(STORED / "pictures")
    assert_holds(records(Path("pictures")), records(STORED / "pictures"))


def test_the_same_jobs_give_the_same_names_and_pictures():
    for line in BATCHES:
        run(f"batch {line} -o anew --device cpu")
    assert pngs(Path("anew")).keys() == pngs(STORED / "pictures").keys()
    for path in Path("anew").glob("*.png"):
        assert_same_picture(path, STORED / "pictures" / path.name)
