"""Pictures whose settings are of version 1 are made again as they were."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from typer.testing import CliRunner

from sdfast import Request
from sdfast.cli.main import app
from sdfast.inputs.legacy import has_changed


@pytest.fixture(autouse=True)
def _in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).parent / "cases/version-1", tmp_path / "stored"))


def distance(earlier, output, flags=""):
    result = CliRunner().invoke(app, f"generate --from {earlier} -o {output} --device cpu {flags}")
    assert result.exit_code == 0, result.output
    return abs(np.array(Image.open(output), int) - np.array(Image.open(earlier))).max()


@pytest.mark.parametrize("name", ["redone.png", "words.png"])
def test_it_is_made_again_and_so_is_its_copy(name):
    assert distance(name, "again.png") <= 2
    assert distance("again.png", "once-more.png") == 0
    assert distance(name, "anew.png", "--no-legacy-pictures") > 20


def test_a_file_is_read_in_the_old_way_only_if_it_is_the_same_one():
    Path("dark.png").rename("moved.png")
    assert distance("words.png", "again.png", "--image moved.png") <= 2
    Image.open("moved.png").save("other.tiff")
    assert distance("words.png", "anew.png", "--image other.tiff") > 20


def test_which_requests_have_changed():
    plain, hard = Image.new("RGB", (64, 64)), Image.new("L", (64, 64), 255)
    assert not has_changed(Request(prompt="a [b] | {c} #1", scribble="dark.png", image=plain, mask=hard))
    assert not has_changed(Request(image=plain, denoise=0.33))
    for fields in (
        {"negative_prompt": "[a|b]"},
        {"image": "dark.png"},
        {"image": "holed.png", "denoise": 0.33},
        {"image": plain, "mask": Image.new("L", (64, 64), 200)},
        {"reference": "holed.png"},
        {"image": plain, "mask": "holed.png"},
        {"image": Image.new("RGBA", (64, 64)), "mask": hard},
    ):
        assert has_changed(Request(**fields)), fields
