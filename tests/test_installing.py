"""What `pip install` and `make run` ask for, and what works without the parts that they leave out."""

import re
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from sdfast import SdfastError
from sdfast.inputs.pictures.images import read_pixels

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize(("python", "asked"), [("3.14", True), ("3.15", False)])
def test_releases_are_asked_for_only_where_they_have_wheels(python, asked):
    dependencies = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    (heif,) = (line for line in dependencies if "heif" in line)
    (torch,) = re.findall(r"^TORCH \?= (.*)", (ROOT / "Makefile").read_text(), re.MULTILINE)
    for requirement in map(Requirement, (heif, torch)):
        assert requirement.marker.evaluate({"python_version": python}) == asked


def test_without_a_decoder_a_heic_file_says_what_to_install(monkeypatch):
    for decoder in ("pi_heif", "pillow_heif"):
        monkeypatch.setitem(sys.modules, decoder, None)
    with pytest.raises(SdfastError, match=r"turned\.heic is a HEIC image.*pip install pillow-heif"):
        read_pixels(ROOT / "tests/turned.heic")
