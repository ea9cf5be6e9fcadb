"""Drawing, reloading and downloading in Firefox, through Marionette: Playwright needs a build of its own."""

import shutil

import numpy as np
import pytest
from PIL import Image
from serving import until
from visitor import ON_ACROSS, decode, marked

marionette_driver = pytest.importorskip("marionette_driver.marionette")


@pytest.fixture
def firefox(tmp_path):
    if not (binary := shutil.which("firefox-esr") or shutil.which("firefox")):
        pytest.skip("needs firefox on the PATH")
    preferences = {
        "browser.download.folderList": 2,
        "browser.download.dir": str(tmp_path),
        "network.dns.disabled": True,  # the server has a number, and nothing else is to be reached
    }
    browser = marionette_driver.Marionette(
        bin=binary, port=0, headless=True, prefs=preferences, workspace=str(tmp_path), gecko_log=str(tmp_path)
    )
    browser.start_session()
    yield browser
    browser.quit(in_app=False)
    browser.cleanup()


def test_a_drawing_makes_a_picture_that_outlasts_a_reload_and_is_downloaded(firefox, url, spy, tmp_path):
    def wait_for(selector):
        until(lambda: firefox.find_elements("css selector", selector))
        return firefox.find_element("css selector", selector)

    firefox.set_window_rect(width=1100, height=900)
    firefox.navigate(url)
    wait_for("#studio[data-ready]")
    canvas = wait_for("#sketch")
    width, height = canvas.rect["width"], canvas.rect["height"]
    mouse = firefox.actions.sequence("pointer", "mouse", {"pointerType": "mouse"})
    mouse.pointer_move(int(-0.3 * width), int(-0.2 * height), origin=canvas).pointer_down()
    mouse.pointer_move(int(0.3 * width), int(-0.2 * height), origin=canvas).pointer_up().perform()
    wait_for("#download:enabled")
    result = spy.finished[-1]
    assert marked(result.control, ON_ACROSS)

    wait_for("#studio:not([data-saving])")
    firefox.refresh()
    wait_for("#studio[data-ready]")
    lines = decode(firefox.execute_script("return document.getElementById('sketch').toDataURL()"))
    assert marked(np.asarray(lines.convert("L")) < 128, ON_ACROSS)
    wait_for("#download:enabled").click()
    wait_for("#saving [value=png]").click()
    saved = tmp_path / f"sdfast-{result.request.seed}.png"
    until(lambda: saved.exists() and saved.read_bytes().endswith(b"IEND\xaeB`\x82"))
    assert np.array_equal(Image.open(saved), result.images[0]) and spy.finished[-1] is result
