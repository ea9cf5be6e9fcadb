"""The browser's database of the release 4f3c95e opens whole. release/record_database.py made it."""

import base64
import io
import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from visitor import ON_ACROSS, decode, download, expect, generate, ink, marked, reload, visit

RELEASE = Path(__file__).parents[1] / "release"
STORED = RELEASE / "stored-4f3c95e" / "browser"
DATABASE = (STORED / "database.json").read_text("utf-8")
PICTURES = json.loads(DATABASE)["stores"]["pictures"]["records"]


@pytest.fixture(scope="module", autouse=True)
def _with_its_lora(model_folder):
    lora = model_folder / "loras" / "ink.safetensors"
    lora.write_bytes((STORED.parent / "models" / "loras" / lora.name).read_bytes())
    yield
    lora.unlink()


@pytest.fixture
def page(tab, url):
    tab.goto(f"{url}studio/static/logo.svg")
    tab.evaluate(f"(text) => {(RELEASE / 'indexeddb.js').read_text()}.load(text)", DATABASE)
    return reload(visit(tab, url))  # so that what this release has made of it is read too


def difference(picture, other):
    return np.abs(np.asarray(picture, int) - np.asarray(other, int))


def pixels_of(record):
    return Image.open(io.BytesIO(base64.b64decode(record["png"]["base64"])))


def choose(page, record):
    page.locator("#gallery").get_by_role("button", name=f"Seed {record['seed']}").click()


def test_the_drawing_its_steps_and_the_settings(page):
    values = {"#prompt": "words for later, café", "#size": "64", "#seed": "5", "#reference-strength": "1.5"}
    for control, value in values.items():
        expect(page.locator(control)).to_have_value(value)
    expect(page.locator("#picked-loras")).to_contain_text("ink")
    expect(page.locator("#reference-picture")).to_be_visible()
    assert not page.is_checked("#live")
    for layer in ("sketch", "painting"):  # browsers smooth edges in their own ways
        drawn = decode(page.evaluate(f"{layer}.toDataURL()"))
        assert difference(drawn, Image.open(STORED / f"{layer}.png")).mean() < 0.2

    assert not marked(ink(page), (0.75, ON_ACROSS[1]))
    page.click("#redo")
    assert marked(ink(page), (0.75, ON_ACROSS[1]))
    page.click("#undo", click_count=7)
    expect(page.locator("#crop")).to_be_visible()  # back at the upload, whose file is still there


def test_the_pictures_and_what_made_them(page, spy, tmp_path):
    expect(page.locator("#gallery button")).to_have_count(len(PICTURES))
    for record in PICTURES:
        choose(page, record)
        assert not difference(Image.open(download(page, tmp_path / "kept.png")), pixels_of(record)).any()

    for record in (record for record in PICTURES if "edit" not in record):
        choose(page, record)
        page.click("#restore")
        expect(page.locator("#prompt")).to_have_value(record["recipe"]["settings"]["prompt"])
        generate(page)
        assert spy.finished[-1].request.seed == int(record["seed"])
        assert difference(spy.finished[-1].images[0], pixels_of(record)).mean() < 1
