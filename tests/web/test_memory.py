"""What the browser remembers, in Chromium."""

import numpy as np
from PIL import Image
from visitor import (
    ACROSS,
    DOWN,
    ON_ACROSS,
    ON_DOWN,
    download,
    draw,
    expect,
    fill,
    generate,
    ink,
    marked,
    quick,
    ready,
    reload,
    saved,
    until,
    visit,
)

from sdfast.server.access import Access
from sdfast.web.server import serve


def test_everything_survives_a_reload_and_back_and_a_picture_restores_what_made_it(page, url, spy, tmp_path):
    page.uncheck("#live")
    page.select_option("#model", "other")
    expect(page.locator("#size")).to_have_value("64")
    page.get_by_role("button", name="cat").click()
    until(page, lambda: ink(page).any())
    draw(page, ACROSS)
    fill(page, prompt="a red shape", seed=2**53, count=2, steps=3)
    generate(page)
    original = ink(page)

    page.select_option("#model", "mini")
    expect(page.locator("#size")).to_have_value("256")
    page.uncheck("#kernels")
    fill(page, prompt="later words", steps=5, brush=12)
    page.click("#clear")
    page.locator("#gallery button").first.click()
    draw(page, DOWN)
    later = ink(page)
    draw(page, ACROSS)
    page.click("#undo")

    reload(page)
    saved(page).goto(f"{url}studio/static/logo.svg")
    page.go_back()
    for control, value in {"#prompt": "later words", "#steps": "5", "#brush": "12", "#model": "mini"}.items():
        expect(ready(page).locator(control)).to_have_value(value)
    assert not page.is_checked("#live") and not page.is_checked("#kernels") and page.is_visible("#picture")
    assert np.array_equal(ink(page), later)
    page.click("#redo")
    assert marked(ink(page), ON_ACROSS)
    page.click("#undo", click_count=3)
    assert np.array_equal(ink(page), original)
    page.dblclick("#redo")

    page.locator("#gallery").get_by_role("button", name=f"Seed {2**53 + 1}").click()
    second = np.asarray(Image.open(download(page, tmp_path / "second.png")), int)
    page.click("#restore")
    expect(page.locator("#model")).to_have_value("other")
    assert np.array_equal(ink(reload(page)), original)
    generate(page)
    request, kernels = spy.started[-1]
    assert (request.prompt, request.seed, request.count, kernels) == ("a red shape", 2**53 + 1, 1, True)
    assert np.abs(second - spy.finished[-1].images[0]).max() <= 1  # it was one of a batch
    page.click("#undo")
    expect(page.locator("#prompt")).to_have_value("later words")
    assert np.array_equal(ink(page), later)

    page.dblclick("#remove")
    expect(page.locator("#gallery button")).to_have_count(2)
    page.click("#offer")
    expect(reload(page).locator("#gallery button")).to_have_count(3)


def test_each_tab_keeps_its_own_drawing(page, url):
    page.uncheck("#live")
    draw(page, ACROSS)
    with saved(page).context.new_page() as other:
        assert marked(ink(visit(other, url)), ON_ACROSS)
        draw(other, DOWN)
        saved(other)
        assert not marked(ink(reload(page)), ON_DOWN)
        assert marked(ink(reload(other)), ON_DOWN)


def test_a_server_that_stops_says_so_and_the_page_goes_on_when_it_is_back(tab, make_model_cache, spy):
    model_cache = make_model_cache(model="other")
    load = model_cache.load
    model_cache.load = lambda choice: spy.watch(load(choice))
    with serve(model_cache, Access()) as server:
        page = visit(tab, server.url)
        page.check("#live")
        page.uncheck("#live")  # now a choice, which holds however quickly the next server warms up
        draw(page, ACROSS)
        generate(page)
        spy.gate.clear()
        page.click("#generate")
        expect(page.locator("#progress")).to_contain_text("1 of 2")
    expect(page.get_by_role("alert")).to_contain_text("The server stopped")
    draw(page, DOWN)

    spy.gate.set()
    with serve(make_model_cache(model="other"), Access(port=int(server.url.split(":")[2].strip("/")))):
        expect(page.get_by_role("alert")).to_be_hidden()
        assert marked(ink(reload(page)), ON_DOWN)
        generate(page)
        expect(page.locator("#gallery button")).to_have_count(2)


def test_storage_that_fills_says_so_and_deletes_nothing(context, url, spy, tmp_path):
    # A profile of its own, since Chromium remembers for a while how much room an address has.
    with context.browser.new_page() as page:
        page.goto(f"{url}studio/static/logo.svg")
        quota = {"origin": url.rstrip("/"), "quotaSize": 24 * 2**20}
        page.context.new_cdp_session(page).send("Storage.overrideQuotaForOrigin", quota)
        quick(visit(page, url))
        draw(page, ACROSS)
        generate(page)
        warnings = [""]
        while "is full" not in warnings[-1]:  # an upload is stored whole, for as long as Undo reaches it
            Image.new("L", (64, 64), "white").save(path := tmp_path / f"{len(warnings)}.png")
            path.write_bytes(path.read_bytes() + np.random.default_rng(len(warnings)).bytes(3 * 2**20))
            page.set_input_files("#file", path)
            expect(page.locator("#reading")).to_be_hidden()
            warnings.append(saved(page).text_content("#unsaved"))
            assert len(warnings) < 15
        assert not warnings[1] and "nearly full" in warnings[-2]

        asked = []
        page.on("dialog", lambda dialog: (asked.append(dialog.type), dialog.accept()))
        expect(reload(page).locator("#gallery button")).to_have_count(1)
        page.click("#undo", click_count=len(warnings) - 2)
        assert marked(ink(page), ON_ACROSS) and asked == ["beforeunload"]


def test_a_store_of_a_later_version_is_left_alone(tab, url):
    tab.goto(f"{url}studio/static/logo.svg")
    tab.evaluate("new Promise((done) => (indexedDB.open('sdfast', 1000).onsuccess = () => done()))")
    quick(page := visit(tab, url))
    expect(page.locator("#unsaved")).to_contain_text("storage cannot be used")
    generate(page)
    expect(page.locator("#gallery button")).to_have_count(1)
    assert page.evaluate("indexedDB.databases()") == [{"name": "sdfast", "version": 1000}]
