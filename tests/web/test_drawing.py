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
    draw,
    expect,
    generate,
    hand_over,
    ink,
    marked,
    until,
)


def test_draw_erase_undo_redo_clear_and_reshape(page):
    page.uncheck("#live")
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
    page.click("#undo")
    page.locator("#shape").focus()
    page.select_option("#shape", "768x512")
    page.keyboard.press("Control+z")
    assert np.array_equal(ink(page), both)
    page.dispatch_event("body", "keydown", {"key": "\u043d", "code": "KeyY", "ctrlKey": True})  # in Cyrillic
    assert ink(page).shape[1] == 1.5 * ink(page).shape[0]
    assert ink(page).sum() == pytest.approx(both.sum(), rel=0.02)
    generate(page)
    expect(page.locator("#facts")).to_contain_text("384\u00d7256")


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
    assert 0 < areas[0] < areas[1] / 1.5


def test_upload_paste_and_a_file_that_is_no_image(page, tmp_path):
    page.uncheck("#live")
    chalk = Image.new("RGBA", (300, 200))  # white on nothing
    ImageDraw.Draw(chalk).line((60, 60, 240, 60), fill="white", width=4)
    chalk.save(tmp_path / "chalk.png")
    page.set_input_files("#file", tmp_path / "chalk.png")
    expect(page.locator("#shape")).to_have_value("768x512")
    draw(page, DOWN)
    assert marked(ink(page), ON_ACROSS) and marked(ink(page), ON_DOWN) and ink(page).mean() < 0.05

    (broken := tmp_path / "<i>notes.png").write_text("not an image")
    hand_over(page, "drop", broken)
    expect(page.get_by_role("alert")).to_contain_text("Cannot use <i>notes.png: this file is not a PNG")
    assert marked(ink(page), ON_DOWN)

    hand_over(page, "paste", tmp_path / "chalk.png")
    until(page, lambda: not marked(ink(page), ON_DOWN))
    assert marked(ink(page), ON_ACROSS)
