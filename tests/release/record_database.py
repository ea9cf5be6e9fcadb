"""Works in the page of the release 4f3c95e, and writes what Chromium then holds to stored-4f3c95e/browser/.

git worktree add ../released 4f3c95e
PYTHONPATH=../released:../released/tests/web python tests/release/record_database.py
"""

import shutil
from pathlib import Path

from playwright.sync_api import sync_playwright
from record_4f3c95e import STORED
from sdfast.web.access import Access
from test_paint import dip, press
from visitor import (
    ACROSS,
    DOWN,
    decode,
    draw,
    expect,
    fill,
    hand_over,
    ready,
    saved,
    square_around,
)

from sdfast.cli.commands.ui import model_cache_for
from sdfast.cli.options import ModelFlags
from sdfast.web.server import serve


def work(page):
    """Leaves every kind of step and of picture."""
    page.uncheck("#live")
    hand_over(page, "drop", STORED / "sketches/house.png")
    expect(page.locator("#crop")).to_be_visible()
    fill(page, prompt="a red shape on a blue background", size=64, steps=2, seed=2**53 + 1)
    press(page, "#generate")

    page.click("#start-mask")
    fill(page, mask_brush=160, part_prompt="a green shape")
    draw(page, ((0.4, 0.4), (0.6, 0.4)), on="#mask")
    press(page, "#redo-part")
    page.keyboard.press("Escape")
    page.click("#keep")
    expect(page.locator("#paint")).to_have_attribute("aria-pressed", "true")

    page.click("#clear")
    page.click("#pen")
    draw(page, square_around((0.3, 0.4)))
    page.click("#paint")
    dip(page, "green")
    draw(page, DOWN)
    page.click("#eraser")
    draw(page, [DOWN[1]])
    page.click("#fill")
    dip(page, "red")
    draw(page, [(0.3, 0.4)])
    fill(page, prompt="a glossy shape", size=64, seed=5)
    press(page, "#generate")

    page.click("#pen")
    draw(page, ACROSS)
    page.click("#undo")
    page.select_option("#loras", "ink")
    hand_over(page, "drop", STORED / "paint.png", to="reference")
    fill(page, reference_strength=1.5, prompt="words for later, café")


if __name__ == "__main__":
    folder = STORED / "browser"
    folder.mkdir(exist_ok=True)
    models = model_cache_for(ModelFlags(model="mini", device="cpu", models=STORED / "models"))
    with serve(models, Access()) as server, sync_playwright() as driver:
        flags = ["--disable-gpu", "--disable-background-networking", "--disable-component-update"]
        browser = driver.chromium.launch(executable_path=shutil.which("chromium"), args=flags)
        page = browser.new_page(viewport={"width": 1100, "height": 800})
        server.opening.result()
        page.goto(server.url)
        work(ready(page))
        script = Path(__file__).with_name("indexeddb.js").read_text()
        (folder / "database.json").write_text(saved(page).evaluate(f"{script}.dump()") + "\n", "utf-8")
        for layer in ("sketch", "painting"):
            decode(page.evaluate(f"{layer}.toDataURL()")).save(folder / f"{layer}.png", optimize=True)
