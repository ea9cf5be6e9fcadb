"""Retakes assets/screenshot.png. Flags go to `sdfast ui`; with none, it shows the mini model."""

import sys

from driver import ROOT, open_app
from playwright.sync_api import Page

EXAMPLES = ("teapot", "cat", "mushroom", "fish", "balloon")
# Where the cottage is filled, as shares of the canvas's sides.
FILLS = {
    "red": [(0.5, 0.25), (0.66, 0.25)],
    "yellow": [(0.52, 0.7)],
    "brown": [(0.38, 0.74)],
    "blue": [(0.05, 0.05)],
}


def choose_example(page: Page, name: str) -> None:
    page.fill("#prompt", "")
    page.get_by_role("button", name=name).click()
    page.wait_for_function("document.querySelector('#prompt').value")


def generate(page: Page) -> None:
    page.click("#generate")
    page.wait_for_selector("#generate:enabled")


def paint_cottage(page: Page) -> None:
    box = page.locator("#sketch").bounding_box()
    assert box
    page.click("#fill")
    for colour, points in FILLS.items():
        page.locator("#swatches").get_by_label(colour).click()
        for x, y in points:
            page.mouse.click(box["x"] + x * box["width"], box["y"] + y * box["height"])


def main() -> None:
    with open_app(sys.argv[1:] or ["--model", "mini"], viewport={"width": 1440, "height": 1000}) as app:
        page = app.page
        page.uncheck("#live")
        page.fill("#seed", "1")
        for name in EXAMPLES:
            choose_example(page, name)
            generate(page)
        choose_example(page, "cottage")
        page.fill("#prompt", "a glossy shape")
        paint_cottage(page)
        generate(page)
        page.check("#live")
        page.mouse.move(0, 0)
        panel = page.locator("#comparison").bounding_box()
        assert panel
        page.screenshot(
            path=ROOT / "assets" / "screenshot.png",
            clip={"x": 0, "y": 0, "width": 1440, "height": panel["y"] + panel["height"] + 20},
            animations="disabled",
        )


if __name__ == "__main__":
    main()
