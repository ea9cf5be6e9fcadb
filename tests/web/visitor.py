"""What a visitor does to the page, and what can be seen on it."""

import base64
import io
import time

import numpy as np
import pytest
from PIL import Image

expect = pytest.importorskip("playwright.sync_api").expect
expect.set_options(timeout=30_000)

# Strokes and points, as shares of the canvas's sides.
ACROSS, DOWN = ((0.2, 0.3), (0.8, 0.3)), ((0.5, 0.5), (0.5, 0.9))
ON_ACROSS, ON_DOWN = (0.5, 0.3), (0.5, 0.7)


def ready(page):
    page.wait_for_selector("#studio[data-ready]")
    return page


def visit(tab, url):
    tab.goto(f"{url}bare")
    return ready(tab)


def saved(page):
    expect(page.locator("#studio[data-saving]")).to_have_count(0)
    return page


def reload(page):
    saved(page).reload()
    return ready(page)


def fill(page, **values):
    for name, value in values.items():
        control = page.locator("#" + name.replace("_", "-"))
        control.fill(str(value))
        control.blur()


def quick(page, live=False):
    """Settings for tests that do not look at the picture."""
    page.set_checked("#live", live)
    fill(page, size=64, steps=2)


def until(page, condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        page.wait_for_timeout(50)


def at(page, point, box=None):
    box = box or page.locator("#sketch").bounding_box()
    return box["x"] + point[0] * box["width"], box["y"] + point[1] * box["height"]


def draw(page, stroke, lift=True, on="#sketch"):
    page.locator(on).scroll_into_view_if_needed()
    box = page.locator(on).bounding_box()
    page.mouse.move(*at(page, stroke[0], box))
    page.mouse.down()
    for point in stroke[1:]:
        page.mouse.move(*at(page, point, box))
    if lift:
        page.mouse.up()


def square_around(point, reach=0.17):
    corners = ((-1, -1), (1, -1), (1, 1), (-1, 1), (-1, -1))
    return [(point[0] + x * reach, point[1] + y * reach) for x, y in corners]


def decode(url):
    return Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2])))


def ink(page):
    return np.asarray(decode(page.evaluate("sketch.toDataURL()")).convert("L")) < 128


def marked(mask, point):
    mask = np.asarray(mask)
    x, y = int(point[0] * mask.shape[1]), int(point[1] * mask.shape[0])
    return bool(mask[y - 1 : y + 2, x - 1 : x + 2].any())


def colour_at(page, point):
    """Whether the picture on the screen is mostly red, green or blue there."""
    read = """([x, y]) => {
        if (picture.hidden || !picture.complete) return null;
        const context = new OffscreenCanvas(1, 1).getContext("2d");
        context.drawImage(picture, -x * picture.naturalWidth, -y * picture.naturalHeight);
        return [...context.getImageData(0, 0, 1, 1).data];
    }"""
    pixel = page.evaluate(read, list(point))
    return pixel and ("red", "green", "blue")[np.argmax(pixel[:3])]


def download(page, path, button="#download", format="png"):
    """With no `format`, the button asks for none."""
    with page.expect_download() as event:
        page.click(button)
        if format:
            page.click(f"#saving [value={format}]")
    event.value.save_as(path)
    return path


def generate(page):
    page.click("#generate")
    expect(page.locator("#generate")).to_be_enabled()


def press(page, button):
    """Waits for the picture that a button makes."""
    pictures = page.locator("#gallery button")
    count = pictures.count()
    page.click(button)
    expect(pictures).to_have_count(count + 1)


def hand_over(page, how, path, to="sketch"):
    """Drop or paste a file."""
    page.evaluate(
        """([how, to, name, bytes]) => {
            const data = new DataTransfer();
            data.items.add(new File([new Uint8Array(bytes)], name));
            const options = { bubbles: true, cancelable: true, dataTransfer: data, clipboardData: data };
            const event = new (how === "drop" ? DragEvent : ClipboardEvent)(how, options);
            document.getElementById(to).dispatchEvent(event);
        }""",
        [how, to, path.name, list(path.read_bytes())],
    )
