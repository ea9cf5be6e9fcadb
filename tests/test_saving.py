"""Pictures as PNG, JPEG and WebP files."""

import numpy as np
import pytest
from PIL import Image

from sdfast import Request
from sdfast.inputs.parameters.png import picture_texts
from sdfast.inputs.parameters.saving import save_picture
from sdfast.inputs.parameters.texts import read_texts
from sdfast.inputs.sketches.scribble import control_map

REQUEST = Request(scribble="a.png", prompt="猫 🐢 é", seed=1)


@pytest.mark.parametrize("name", ["a.png", "a.jpg", "a.webp"])
def test_a_picture_given_as_a_scribble_gives_its_own(tmp_path, scribble, name):
    control = control_map(Request(scribble=scribble))
    texts = picture_texts(REQUEST, control, {})
    assert not save_picture(Image.new("RGB", control.size, "red"), tmp_path / name, texts)
    assert read_texts(tmp_path / name) == texts
    assert np.array_equal(control_map(Request(scribble=tmp_path / name)), control)


def test_a_sketch_that_a_jpeg_has_no_room_for_costs_only_itself(tmp_path):
    control = Image.fromarray(np.random.default_rng(0).random((800, 800)) > 0.5)
    texts, picture = picture_texts(REQUEST, control, {}), Image.new("RGB", (8, 8))
    (notice,) = save_picture(picture, tmp_path / "a.jpg", texts)
    assert "too long for a JPEG" in notice
    assert read_texts(tmp_path / "a.jpg") == {"parameters": texts["parameters"]}
    assert not save_picture(picture, tmp_path / "a.webp", texts) and read_texts(tmp_path / "a.webp") == texts


@pytest.mark.parametrize(("name", "last_channel"), [("a.jpg", 255), ("a.webp", 0)])
def test_what_is_transparent_stays_so_or_is_white(tmp_path, name, last_channel):
    save_picture(Image.new("RGBA", (8, 8)), tmp_path / name, {})
    with Image.open(tmp_path / name) as saved:
        assert saved.getpixel((0, 0))[-1] == last_channel
