"""From the address to a page that is ready for the pen, in Chromium."""

import io
import json
import re
import threading

import httpx
from mock_hub import Stall
from PIL import Image
from serving import TEAPOT
from visitor import (
    ACROSS,
    ON_ACROSS,
    at,
    draw,
    expect,
    fill,
    generate,
    marked,
    quick,
    ready,
    visit,
)

from sdfast.inputs.request import limits
from sdfast.server.access import Access
from sdfast.web.controls import SETTINGS
from sdfast.web.server import serve
from tools.mini.subjects import COLOURS, MATERIALS


def test_mini_opens_live_with_its_words_and_a_prompt_that_follows_the_model(page):
    expect(page.locator("#model")).to_have_value("mini")
    expect(page.locator("#live")).to_be_checked()
    expect(page.locator("#size")).to_have_value("256")
    presets = page.locator("#preset option").all_inner_texts()
    assert "rough" in presets and "lightning" not in presets  # which is for SDXL
    assert {*COLOURS, *MATERIALS} <= set(page.locator("#hint li").all_inner_texts())
    expect(page.locator("#prompt")).to_have_value("a glossy blue shape on a yellow background")

    expect(page.locator("#reference")).to_be_hidden()

    page.uncheck("#live")
    page.click("#close-banner")
    page.get_by_role("button", name="balloon").click()
    page.select_option("#model", "other")
    expect(page.locator("#hint")).to_have_text("It knows <b>red</b> and blue.")
    expect(page.locator("#prompt")).to_have_value("a hot-air balloon over green hills at sunrise")
    page.fill("#prompt", "my own words")
    page.select_option("#model", "mini")
    expect(page.locator("#size")).to_have_value("256")
    expect(page.locator("#prompt")).to_have_value("my own words")
    expect(page.locator("#banner")).to_be_hidden()


def test_every_setting_is_there_and_the_page_fits_a_laptop_and_a_phone(tab, url, spy):
    page, fetched = tab, []
    page.on("request", note := lambda request: fetched.append(request.url))
    page.set_viewport_size({"width": 1366, "height": 720})
    page.emulate_media(color_scheme="dark")
    page.goto(url)
    ready(page)
    for part in ("#banner", "#hint", "#sketch", "#examples"):
        expect(page.locator(part)).to_be_in_viewport(ratio=0.99)
    x, y = at(page, (0, 0.5))
    edge = page.screenshot(clip={"x": x - 4, "y": y, "width": 8, "height": 1})
    darkest, lightest = Image.open(io.BytesIO(edge)).convert("L").getextrema()
    assert darkest < 40 and lightest > 90

    expect(page.locator("#logout")).to_be_hidden()
    expect(page.locator("#eta")).to_be_hidden()
    page.get_by_text("Advanced").click()
    for name in SETTINGS:
        if name in ("extend", "keep_colours", "legacy_pictures"):  # Extend, Enlarge and Restore set these
            continue
        control = page.locator("#" + name.replace("_", "-"))
        assert control.is_visible() != (name in ("denoise", "reference_strength")), name  # until they count
        if not name.endswith("seed") and (bounds := limits(name)):
            assert (float(control.get_attribute("min")), float(control.get_attribute("max"))) == bounds

    quick(page)
    generate(page)
    spy.gate.clear()
    page.click("#generate")
    phones = (320, 568, "#pen"), (320, 568, "#paint"), (390, 664, "#paint"), (667, 375, "#pen")
    for width, height, tool in phones:
        page.set_viewport_size({"width": width, "height": height})
        page.click(tool)
        page.evaluate("scrollTo(0, 0)")
        for part in ("#kernels", "#generate", "#clear", "#sketch", "#picture", "#progress button"):
            expect(page.locator(part)).to_be_in_viewport(ratio=0.97)
        assert page.evaluate("document.querySelector('#studio').scrollWidth") <= width
        sizes = "all => all.map((part) => Math.min(part.offsetWidth, part.offsetHeight))"
        assert min(page.locator("#studio :is(button, select, summary):visible").evaluate_all(sizes)) >= 44
    page.remove_listener("request", note)
    assert all(address.startswith((url, "data:", "blob:")) for address in fetched)


def test_nothing_is_cut_off_on_the_narrowest_phone(page):
    page.set_viewport_size({"width": 320, "height": 568})
    paper, words = (page.locator(part).bounding_box() for part in ("#paper", "#invitation"))
    assert paper["x"] < words["x"] < words["x"] + words["width"] < paper["x"] + paper["width"]
    page.click("#close-banner")
    expect(page.locator("#examples button").last).to_be_in_viewport(ratio=0.97)
    fits = "(part) => part.scrollWidth <= part.clientWidth && part.scrollHeight <= part.clientHeight + 2"
    fill(page, size="2048x1024")
    assert page.locator("#size").evaluate(fits)
    quick(page)
    generate(page)
    page.click("#paint")
    draw(page, ACROSS)
    assert page.get_by_role("button", name="Take them out").evaluate(fits)
    toast, picture = (page.locator(part).bounding_box() for part in ("#toast", "#picture"))
    assert toast["y"] + toast["height"] < picture["y"]
    page.click("#dismiss")
    assert page.locator("#facts").evaluate(fits)
    page.evaluate("scrollTo(0, 0); document.querySelector('#start-mask').click()")
    for part in ("#mask", "#redo-part"):
        expect(page.locator(part)).to_be_in_viewport(ratio=0.97)


def test_the_banner_says_why_until_the_default_model_has_been_downloaded(tab, hub, make_model_cache):
    hub.refusal = (503, "Unavailable")
    with serve(make_model_cache(config=None), Access()) as server:
        page = visit(tab, server.url)
        expect(page.locator("#model")).to_have_value("mini")
        for words in (
            "This is mini",
            "answered with status 503",
            "To get Stable Diffusion 1.5",
            "choose sd15",
        ):
            expect(page.locator("#banner")).to_contain_text(words)

        hub.refusal = None
        with Stall(hub, "unet/diffusion"):
            page.select_option("#model", "sd15")
            expect(page.locator("#progress")).to_contain_text("Downloading stable-diffusion-v1-5/unet")
            page.get_by_role("button", name="Cancel").click()
            expect(page.locator("#model")).to_have_value("mini")
            quick(page)
            generate(page)
            expect(page.locator("#picture")).to_be_visible()
        page.select_option("#model", "sd15")
        expect(page.locator("#steps")).to_have_value("20")
        for part in ("#banner", "#hint"):
            expect(page.locator(part)).to_be_hidden()
        expect(page.locator("#prompt")).to_have_value("")
        assert (
            json.loads(httpx.post(f"{server.url}studio/open", json={}).text.splitlines()[-1])["model"]
            == "sd15"
        )


def test_behind_a_login_the_pen_works_while_a_slow_model_loads_and_warms_up(tab, make_model_cache, spy):
    page = tab
    model_cache, loading = make_model_cache(model="other"), threading.Event()
    load = model_cache.load
    model_cache.load = lambda choice: loading.wait(60) and spy.watch(load(choice))
    spy.gate.clear()
    with serve(model_cache, Access(login=("artist", "secret"))) as server:
        page.goto(server.url)
        page.locator("input[type=text]").fill("artist")
        page.locator("input[type=password]").fill("secret")
        page.get_by_role("button", name="Login").click()
        expect(page.locator("#progress [role=status]")).to_have_text(re.compile("^Loading other"))
        draw(page, ACROSS)
        fill(page, steps=3)
        page.get_by_role("button", name="Cancel").click()
        expect(ready(page).locator("#model")).to_have_value("other")
        page.select_option("#model", "other")
        fill(page, size=72)

        spy.patient = True
        loading.set()
        expect(page.locator("#progress")).to_contain_text("Warming up · 1 of 2")
        page.wait_for_timeout(1000)
        spy.gate.set()
        expect(page.locator("#guidance")).to_have_value("1")
        expect(page.locator("#size")).to_have_value("72")
        expect(page.locator("#steps")).to_have_value("3")
        expect(page.locator("#live")).not_to_be_checked()
        expect(page.locator("#banner")).to_be_hidden()
        page.check("#live")
        expect(page.locator("#download")).to_be_enabled()
        assert marked(spy.finished[-1].control, ON_ACROSS)

        page.context.clear_cookies()
        page.set_input_files("#file", TEAPOT)
        expect(page.get_by_role("alert").get_by_role("link", name="Log in")).to_be_visible()
        page.get_by_role("link", name="Log out").click()
        expect(page.get_by_role("button", name="Login")).to_be_visible()
