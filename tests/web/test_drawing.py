"""The canvas, in Chromium."""

import numpy as np
import pytest
from PIL import Image, ImageDraw
from visitor import (
    ACROSS,
    DOWN,
    ON_ACROSS,
    ON_DOWN,
    at,
    download,
    draw,
    expect,
    fill,
    generate,
    hand_over,
    ink,
    marked,
    quick,
    reload,
    until,
)


def test_draw_erase_undo_redo_clear_and_reshape(page):
    quick(page)
    draw(page, ACROSS)
    first = ink(page)
    page.locator("#brush").fill("24")
    draw(page, DOWN)
    both = ink(page)
    assert marked(first, ON_ACROSS) and not marked(first, ON_DOWN) and marked(both, ON_DOWN)
    assert (both & ~first).sum() > 2 * first.sum()  # a shorter stroke, with a wider brush

    page.keyboard.press("e")
    draw(page, ((0.5, 0.2), (0.5, 0.35)))
    assert not marked(ink(page), ON_ACROSS) and marked(ink(page), (0.25, 0.3))
    for keys, expected in (("Control+z", both), ("Control+z", first), ("Control+Shift+z", both)):
        page.keyboard.press(keys)
        assert np.array_equal(ink(page), expected)

    page.click("#clear")
    assert not ink(page).any()
    expect(page.locator("#pen")).to_have_attribute("aria-pressed", "true")
    page.click("#undo")
    page.locator("#shape").focus()
    page.select_option("#shape", "768x512")
    page.keyboard.press("Control+z")
    assert np.array_equal(ink(page), both)
    page.dispatch_event("body", "keydown", {"key": "\u043d", "code": "KeyY", "ctrlKey": True})  # in Cyrillic
    assert ink(page).shape[1] == 1.5 * ink(page).shape[0]
    assert ink(page).sum() == pytest.approx(both.sum(), rel=0.02)
    generate(page)
    expect(page.locator("#facts")).to_contain_text("96\u00d764")


def test_finger_and_stylus(page):
    page.uncheck("#live")
    send = page.context.new_cdp_session(page).send
    for kind, point in (("touchStart", ACROSS[0]), ("touchMove", ACROSS[1]), ("touchEnd", None)):
        touches = [dict(zip("xy", at(page, point), strict=True))] if point else []
        send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": touches})
    assert marked(ink(page), ON_ACROSS)

    areas = []
    for x, force in ((0.3, 0.1), (0.7, 1.0)):
        before = ink(page).sum()
        for kind, y in (("mousePressed", 0.5), ("mouseMoved", 0.9), ("mouseReleased", 0.9)):
            pen = {"type": kind, "pointerType": "pen", "button": "left", "buttons": 1, "force": force}
            send("Input.dispatchMouseEvent", pen | dict(zip("xy", at(page, (x, y)), strict=True)))
        areas.append(ink(page).sum() - before)
    assert 0 < areas[0] < areas[1] / 3


def test_upload_paste_and_a_file_that_is_no_image(page, tmp_path):
    page.uncheck("#live")
    chalk = Image.new("RGBA", (300, 200))  # white on nothing
    ImageDraw.Draw(chalk).line((60, 60, 240, 60), fill="white", width=4)
    chalk.save(tmp_path / "chalk.png")
    held = []
    page.route("**/studio/upload*", lambda route: held.append(route), times=1)
    page.set_input_files("#file", tmp_path / "chalk.png")
    expect(page.locator("#reading")).to_contain_text("Reading chalk.png")
    until(page, lambda: held)
    held[0].continue_()
    expect(page.locator("#shape")).to_have_value("768x512")
    expect(page.locator("#reading")).to_be_hidden()
    draw(page, DOWN)
    assert marked(ink(page), ON_ACROSS) and marked(ink(page), ON_DOWN) and ink(page).mean() < 0.05

    (broken := tmp_path / "<i>notes.png").write_text("not an image")
    hand_over(page, "drop", broken)
    expect(page.get_by_role("alert")).to_contain_text("Cannot use <i>notes.png: this file is not a PNG")
    assert marked(ink(page), ON_DOWN)

    hand_over(page, "paste", tmp_path / "chalk.png")
    until(page, lambda: not marked(ink(page), ON_DOWN))
    assert marked(ink(page), ON_ACROSS)


def test_shading_that_reaches_the_edge_reaches_the_model_and_the_png(page, spy, tmp_path):
    quick(page)
    page.locator("#brush").fill("24")
    draw(page, [(x, row / 30) for row in range(20, 31) for x in ((0.01, 0.99), (0.99, 0.01))[row % 2]])
    generate(page)
    control = np.asarray(spy.finished[-1].control) > 0
    assert control[46:, 2:-2].all() and not control[:38].any()

    picture = download(page, tmp_path / "shaded.png")
    page.click("#clear")
    hand_over(page, "drop", picture)
    expect(page.get_by_role("alert")).to_contain_text("Restored")
    assert all(marked(ink(page), (x, 0.97)) for x in (0.05, 0.5, 0.95)) and not marked(ink(page), ON_ACROSS)


def test_an_upload_is_read_again_cropped_and_rotated_with_what_was_drawn_on_it(page, tmp_path):
    page.uncheck("#live")
    photo = Image.new("L", (200, 300), "white")
    ImageDraw.Draw(photo).line((60, 240, 60, 180), fill="black", width=4)
    orientation = Image.Exif()
    orientation[0x0112] = 6  # upright, it is 300 by 200, with a line from (60, 60) to (120, 60)
    photo.save(tmp_path / "photo.jpg", exif=orientation)
    expect(page.locator("#crop")).to_be_hidden()
    hand_over(page, "drop", tmp_path / "photo.jpg")
    until(page, lambda: marked(ink(page), (0.3, 0.3)))
    draw(page, ((0.1, 0.7), (0.3, 0.7)))
    page.keyboard.press("e")
    draw(page, ((0.3, 0.2), (0.3, 0.4)))
    fill(page, prompt="my own words")
    drawn = ink(page)

    reload(page).get_by_text("Advanced").click()
    page.select_option("#ink", "photo")
    until(page, lambda: not np.array_equal(ink(page), drawn))
    assert marked(ink(page), (0.2, 0.7))
    expect(page.locator("#prompt")).to_have_value("my own words")
    page.click("#undo")
    expect(page.locator("#ink")).to_have_value("auto")

    page.click("#crop")
    expect(page.locator("#cropper")).to_be_visible()
    draw(page, ((0.001, 0.001), (0.5, 0.999)), on="#photo")
    page.click("#rotate")
    page.get_by_role("button", name="Apply").click()
    expect(page.locator("#shape")).to_have_value("680x512")
    cut = ink(page)
    assert marked(cut, (0.7, 0.45)) and marked(cut, (0.7, 0.75)) and not marked(cut, (0.7, 0.6))  # its gap
    assert marked(cut, (0.3, 0.4)) and not marked(cut, (0.2, 0.7))  # the stroke
    page.click("#undo")
    assert np.array_equal(ink(page), drawn)
