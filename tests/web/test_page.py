"""The page, in Chromium."""

import base64
import io
import json
import shutil
import time

import numpy as np
import pytest
from PIL import Image, ImageDraw

from sdfast.bench.report import Report
from sdfast.inputs.parameters import read_parameters
from sdfast.inputs.request import Request, limits
from sdfast.web.access import Access
from sdfast.web.server import serve

playwright = pytest.importorskip("playwright.sync_api")
expect = playwright.expect
expect.set_options(timeout=30_000)

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs chromium on the PATH")

ACROSS, DOWN = ((0.2, 0.3), (0.8, 0.3)), ((0.5, 0.5), (0.5, 0.9))
ON_ACROSS, ON_DOWN = (0.5, 0.3), (0.5, 0.7)


@pytest.fixture(scope="module")
def browser(served):
    with playwright.sync_playwright() as driver:
        flags = ["--disable-gpu", "--disable-background-networking", "--disable-component-update"]
        browser = driver.chromium.launch(executable_path=CHROMIUM, args=flags)
        yield browser
        browser.close()


@pytest.fixture(scope="module")
def context(browser):
    return browser.new_context(viewport={"width": 1280, "height": 900}, has_touch=True)


@pytest.fixture
def page(context, url, spy):
    page, faults, fetched = context.new_page(), [], []
    page.on("pageerror", lambda error: faults.append(error))
    page.on("request", lambda request: fetched.append(request.url))
    page.goto(url)
    page.wait_for_selector("#studio[data-ready]")
    yield page
    page.close()
    assert not faults
    assert not [address for address in fetched if not address.startswith((url, "data:", "blob:"))]


def until(page, condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        page.wait_for_timeout(20)


def at(page, point):
    box = page.locator("#sketch").bounding_box()
    return box["x"] + point[0] * box["width"], box["y"] + point[1] * box["height"]


def draw(page, stroke, lift=True):
    page.mouse.move(*at(page, stroke[0]))
    page.mouse.down()
    page.mouse.move(*at(page, stroke[1]), steps=3)
    if lift:
        page.mouse.up()


def decode(url):
    return Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2])))


def ink(page):
    return np.asarray(decode(page.evaluate("sketch.toDataURL()")).convert("L")) < 128


def marked(mask, point):
    mask = np.asarray(mask)
    x, y = int(point[0] * mask.shape[1]), int(point[1] * mask.shape[0])
    return bool(mask[y - 1 : y + 2, x - 1 : x + 2].any())


def download(page, path, button="#download"):
    with page.expect_download() as event:
        page.click(button)
    event.value.save_as(path)
    return path


def generate(page):
    page.click("#generate")
    expect(page.locator("#generate")).to_be_enabled()


def hand_over(page, how, path):
    """Drop or paste a file."""
    page.evaluate(
        """([how, name, bytes]) => {
            const data = new DataTransfer();
            data.items.add(new File([new Uint8Array(bytes)], name));
            const options = { bubbles: true, cancelable: true, dataTransfer: data, clipboardData: data };
            sketch.dispatchEvent(new (how === "drop" ? DragEvent : ClipboardEvent)(how, options));
        }""",
        [how, path.name, list(path.read_bytes())],
    )


def test_opens_on_mini_with_a_banner_its_hint_and_every_setting(page):
    expect(page.locator("#model")).to_have_value("mini")
    for words in ("sd15 could not be loaded", "no such file or folder", "To get Stable Diffusion 1.5"):
        expect(page.locator("#banner")).to_contain_text(words)
    expect(page.locator("#hint")).to_have_text("It knows <b>red</b> and blue.")
    expect(page.locator("#live")).to_be_checked()
    expect(page.locator("#size")).to_have_value("64")
    expect(page.locator("#eta")).to_be_hidden()

    page.get_by_text("Advanced").click()
    for name in Request.model_fields.keys() - {"scribble"}:
        control = page.locator("#" + name.replace("_", "-"))
        assert control.is_visible(), name
        if bounds := limits(name):
            assert (float(control.get_attribute("min")), float(control.get_attribute("max"))) == bounds

    page.set_viewport_size({"width": 360, "height": 740})
    assert page.evaluate("document.querySelector('#studio').scrollWidth") <= 360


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
    page.select_option("#shape", "768x512")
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
    assert 0 < areas[0] < areas[1] / 1.5


def test_the_picture_follows_the_pen_and_the_newest_drawing_wins(page, spy, tmp_path):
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
    page.click("#show-control")
    expect(page.locator("#control")).to_be_visible()


def test_generate_finishes_the_live_picture_and_the_switch_acts_on_the_next(page, spy):
    page.fill("#steps", "9")
    page.fill("#count", "2")
    page.get_by_role("button", name="teapot").click()
    expect(page.locator("#gallery button")).to_have_count(1)
    live = spy.finished[-1].request
    assert (live.steps, live.count, live.prompt) == (8, 1, "a glossy blue shape on a yellow background")

    page.press("#prompt", "Enter")
    expect(page.locator("#gallery button")).to_have_count(3)
    full = spy.finished[-1].request
    assert (full.steps, full.count, full.seed) == (9, 2, live.seed)
    expect(page.locator("#facts")).to_contain_text("torch")
    expect(page.locator("#latency")).to_contain_text("s")

    page.uncheck("#live")
    page.fill("#steps", "1")
    page.uncheck("#kernels")
    generate(page)
    assert spy.started[-1][1] is False and spy.finished[-1].request.seed != live.seed
    expect(page.locator("#facts")).to_contain_text("stock")

    page.get_by_role("button", name=f"Seed {live.seed + 1}").click()
    page.click("#reuse-seed")
    expect(page.locator("#seed")).to_have_value(str(live.seed + 1))


def test_cancel_stops_the_engine_and_errors_keep_the_drawing(page, spy):
    page.uncheck("#live")
    draw(page, ACROSS)
    drawing = ink(page)
    spy.gate.clear()
    page.click("#generate")
    expect(page.locator("#progress")).to_contain_text("1 of 2")
    page.get_by_role("button", name="Cancel").click()
    until(page, lambda: spy.cancelled)
    assert not spy.finished
    spy.gate.set()

    page.fill("#size", "huge")
    generate(page)
    expect(page.get_by_role("alert")).to_contain_text("Size should be the short side")
    page.select_option("#model", "sd15")
    expect(page.get_by_role("alert")).to_contain_text("no such file or folder")
    expect(page.locator("#model")).to_have_value("mini")
    page.fill("#size", "64")
    page.route("**/studio/render", lambda route: route.abort(), times=1)
    generate(page)
    expect(page.get_by_role("alert")).to_contain_text("cannot be reached")

    generate(page)
    expect(page.locator("#picture")).to_be_visible()
    expect(page.get_by_role("alert")).to_be_hidden()
    assert np.array_equal(ink(page), drawing)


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


def test_a_download_dropped_back_restores_everything(page, tmp_path):
    page.uncheck("#live")
    page.select_option("#model", "other")
    expect(page.locator("#hint")).to_have_text("Another one.")
    page.select_option("#preset", "rough")
    expect(page.locator("#sampler")).to_have_value("euler")
    page.get_by_text("Advanced").click()
    typed = {"#prompt": 'a "fox",\nSteps: 3 \u72d0', "#guidance": "2.5", "#control-end": "0.9", "#steps": "3"}
    for control, value in typed.items():
        page.fill(control, value)
    page.check("#guess-mode")
    page.select_option("#shape", "680x512")
    draw(page, ACROSS)
    generate(page)
    first = download(page, tmp_path / "first.png")
    fields, recorded = read_parameters(first)
    assert (fields["prompt"], recorded["Model"]) == (typed["#prompt"], "other")

    page.reload()
    page.wait_for_selector("#studio[data-ready]")
    page.uncheck("#live")
    hand_over(page, "drop", first)
    until(page, lambda: marked(ink(page), ON_ACROSS))
    for control, value in (typed | {"#seed": fields["seed"], "#model": "other", "#preset": "rough"}).items():
        expect(page.locator(control)).to_have_value(value)
    generate(page)
    assert download(page, tmp_path / "again.png").read_bytes() == first.read_bytes()


def test_compare_shows_what_it_exports(page, spy, tmp_path):
    page.uncheck("#live")
    draw(page, ACROSS)
    page.fill("#runs", "2")
    page.click("#compare")
    expect(page.locator("#findings")).to_be_visible()
    assert [kernels for _, kernels in spy.started].count(False) == len(spy.started) / 2 >= 3
    assert len({result.request.seed for result in spy.finished}) == 1
    assert all(marked(result.control, ON_ACROSS) for result in spy.finished)

    exported = download(page, tmp_path / "report.json", "#export")
    report = Report.read(exported)
    comparison = report.comparisons[0]
    assert [len(side.rounds_ms) for side in comparison.measurements] == [2, 2]
    assert (json.loads(exported.read_text())["comparisons"][0]["measurements"][1]["psnr_db"] or 99) > 40
    expect(page.locator("#speed-up")).to_contain_text(f"{comparison.speed_up('kernels'):.2f}")
    for words in (report.environment.device, "Spread", "Warm-up", "Peak memory", "No custom kernel ran"):
        expect(page.locator("#findings")).to_contain_text(words)
    expect(page.locator("#findings .bar span")).to_have_count(8)
    stock, _, difference = (decode(img.get_attribute("src")) for img in page.locator("#findings img").all())
    assert any(np.array_equal(stock, result.images[0]) for result in spy.finished)
    assert np.asarray(difference).mean() < 8


def test_login_then_draw(context, make_shelf):
    with serve(make_shelf(model="mini"), Access(login=("artist", "secret"))) as server:
        page = context.new_page()
        page.goto(server.url)
        page.locator("input[type=text]").fill("artist")
        page.locator("input[type=password]").fill("secret")
        page.get_by_role("button", name="Login").click()
        page.wait_for_selector("#studio[data-ready]")
        expect(page.locator("#banner")).to_be_hidden()
        draw(page, ACROSS)
        expect(page.locator("#download")).to_be_enabled()
        page.close()
