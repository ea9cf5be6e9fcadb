"""Retakes assets/screenshot.png. Flags go to `sdfast ui`; with none, it shows the mini model."""

import sys

from driver import ROOT, open_app

EXAMPLES = ("cottage", "cat", "mushroom", "fish", "balloon", "teapot")


def main() -> None:
    with open_app(sys.argv[1:] or ["--model", "mini"], viewport={"width": 1440, "height": 1000}) as app:
        page = app.page
        page.uncheck("#live")
        page.fill("#seed", "1")
        for count, name in enumerate(EXAMPLES, start=1):
            prompt = page.input_value("#prompt")
            page.get_by_role("button", name=name).click()
            page.wait_for_function("old => document.querySelector('#prompt').value !== old", arg=prompt)
            page.click("#generate")
            page.wait_for_selector(f"#gallery button:nth-child({count})")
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
