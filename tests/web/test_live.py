"""Live frames and Generate, in Chromium."""

import numpy as np
from PIL import Image
from visitor import (
    ACROSS,
    DOWN,
    ON_DOWN,
    at,
    colour_at,
    decode,
    download,
    draw,
    expect,
    fill,
    generate,
    ink,
    marked,
    quick,
    square_around,
    until,
)


def test_the_object_appears_where_it_is_drawn_before_the_pen_lifts(page, spy):
    left, right = (0.27, 0.35), (0.73, 0.65)
    fill(page, seed=1, size=128)
    page.fill("#prompt", "a red shape on a blue background")
    draw(page, square_around(left), lift=False)
    until(page, lambda: [colour_at(page, point) for point in (left, right)] == ["red", "blue"])
    page.mouse.up()
    draw(page, square_around(right))
    page.fill("#prompt", "a green shape on a blue background")
    until(page, lambda: [colour_at(page, point) for point in (left, right)] == ["green", "green"])
    page.click("#undo")
    until(page, lambda: [colour_at(page, point) for point in (left, right)] == ["green", "blue"])


def test_the_picture_follows_the_pen_and_the_newest_drawing_wins(page, spy, tmp_path):
    quick(page, live=True)
    draw(page, ACROSS, lift=False)
    expect(page.locator("#picture")).to_be_visible()  # while the pen is down
    page.mouse.up()
    expect(page.locator("#download")).to_be_enabled()

    spy.gate.clear()
    frames = len(spy.started)
    draw(page, ((0.1, 0.1), (0.1, 0.2)), lift=False)
    until(page, lambda: len(spy.started) > frames)
    page.mouse.move(*at(page, DOWN[0]), steps=5)
    page.mouse.move(*at(page, DOWN[1]), steps=5)
    assert len(spy.started) == frames + 1  # nothing piles up behind a frame
    page.mouse.up()
    spy.gate.set()
    expect(page.locator("#gallery button")).to_have_count(1)
    until(page, lambda: marked(decode(page.get_attribute("#control", "src")), ON_DOWN))

    assert len(spy.started) == frames + 2
    assert len({result.request.seed for result in spy.finished}) == 1
    saved = Image.open(download(page, tmp_path / "live.png"))
    assert np.array_equal(saved, spy.finished[-1].images[0])


def test_the_control_map_follows_the_pen_and_is_what_download_saves(page, spy, tmp_path):
    quick(page, live=True)
    page.click("#show-control")
    draw(page, DOWN, lift=False)
    expect(page.locator("#control")).to_be_visible()
    until(page, lambda: marked(decode(page.get_attribute("#control", "src")), ON_DOWN))
    expect(page.locator("#gallery button")).to_have_count(0)
    page.mouse.up()
    saved = download(page, tmp_path / "map.png", format=None)
    assert np.array_equal(Image.open(saved), spy.finished[-1].control)


def test_a_slow_live_frame_can_be_cancelled(page, spy):
    quick(page)
    draw(page, ACROSS)
    spy.gate.clear()
    page.check("#live")
    page.get_by_role("button", name="Cancel").click()
    until(page, lambda: spy.cancelled)
    page.wait_for_timeout(200)
    assert len(spy.started) == 1
    expect(page.locator("#progress")).to_be_hidden()


def test_pictures_that_look_the_same_say_why(page):
    page.uncheck("#live")
    draw(page, square_around((0.5, 0.5), 0.3))
    for prompt, hints in (("a matte red shape on a blue background", 1), ("a shape", 0)):
        fill(page, prompt=prompt, seed=1, count=2, steps=2, size=128)
        generate(page)
        expect(page.locator("#notices li", has_text="almost the same")).to_have_count(hints)
        if hints:
            expect(page.get_by_role("alert").filter(has_text="almost the same")).to_be_in_viewport()


def test_generate_finishes_the_live_picture_and_the_switch_acts_on_the_next(page, spy):
    fill(page, size=64, steps=5, count=2)
    page.get_by_role("button", name="teapot").click()
    expect(page.locator("#gallery button")).to_have_count(1)
    live = spy.finished[-1].request
    assert (live.steps, live.count, live.prompt) == (4, 1, "a glossy blue shape on a yellow background")

    page.press("#prompt", "Enter")
    expect(page.locator("#gallery button")).to_have_count(3)
    full = spy.finished[-1].request
    assert (full.steps, full.count, full.seed) == (5, 2, live.seed)
    expect(page.locator("#facts")).to_contain_text("torch")
    expect(page.locator("#latency")).to_contain_text("s")

    page.uncheck("#live")
    page.fill("#steps", "1")
    page.uncheck("#kernels")
    generate(page)
    assert spy.started[-1][1] is False and spy.finished[-1].request.seed == live.seed
    expect(page.locator("#facts")).to_contain_text("stock")
    generate(page)
    assert spy.finished[-1].request.seed != live.seed

    page.get_by_role("button", name=f"Seed {live.seed + 1}").last.click()
    page.click("#reuse-seed")
    expect(page.locator("#seed")).to_have_value(str(live.seed + 1))


def test_cancel_stops_the_engine_and_errors_keep_the_drawing(page, spy):
    page.uncheck("#live")
    draw(page, ACROSS)
    drawing = ink(page)
    page.fill("#steps", "2")
    spy.gate.clear()
    page.click("#generate")
    expect(page.locator("#progress")).to_contain_text("1 of 2")
    page.get_by_role("button", name="Cancel").click()
    until(page, lambda: spy.cancelled)
    assert not spy.finished
    spy.gate.set()

    fill(page, size="count", count=13)
    generate(page)
    for words in ("Images should be from 1 to 12", "Resolution should be the short side", "not 'count'"):
        expect(page.get_by_role("alert")).to_contain_text(words)
    page.get_by_text("Advanced").click()
    fill(page, size=64, count=1.2, control_start=1, seed="lucky")
    expect(page.get_by_role("alert")).to_be_hidden()
    generate(page)
    expect(page.locator("#message")).to_have_text("Seed should be a whole number, not 'lucky'.")
    fill(page, seed="")
    page.get_by_text("Advanced").click()
    generate(page)
    expect(page.get_by_role("alert")).to_contain_text("Control start (1) should be below Control end (1)")
    expect(page.locator("#control-start[aria-invalid]")).to_be_visible()
    # The server would call the last two Steps and Denoise, so the page keeps them in range.
    fill(page, control_start=0, live_steps=0, enlarge_denoise=5)
    assert [page.input_value(control) for control in ("#live-steps", "#enlarge-denoise")] == ["1", "1"]
    page.select_option("#model", "sd15")
    expect(page.get_by_role("alert")).to_contain_text(
        "Cannot open sd15: cannot load absent: there is no such"
    )
    expect(page.locator("#model")).to_have_value("mini")
    page.evaluate("""() => {
        const { send } = WebSocket.prototype;
        WebSocket.prototype.send = function () {
            WebSocket.prototype.send = send;
            this.close();
        };
    }""")
    page.check("#live")
    expect(page.get_by_role("alert")).to_contain_text("cannot be reached")

    expect(page.locator("#picture")).to_be_visible()  # with no help from the user
    expect(page.get_by_role("alert")).to_be_hidden()
    assert np.array_equal(ink(page), drawing)
