"""Downloads and the latency panel, in Chromium."""

import numpy as np
from PIL import Image
from PIL.PngImagePlugin import PngInfo
from visitor import (
    ACROSS,
    DOWN,
    ON_ACROSS,
    ON_DOWN,
    decode,
    download,
    draw,
    expect,
    fill,
    generate,
    hand_over,
    ink,
    marked,
    press,
    quick,
    reload,
    until,
)

from sdfast.bench.breakdown import Breakdown
from sdfast.bench.report import Report
from sdfast.inputs.parameters.png import read_parameters


def test_a_download_dropped_back_restores_everything(page, tmp_path):
    page.uncheck("#live")
    page.select_option("#model", "other")
    expect(page.locator("#hint")).to_have_text("It knows <b>red</b> and blue.")
    page.select_option("#preset", "rough")
    expect(page.locator("#sampler")).to_have_value("euler")
    page.get_by_text("Advanced").click()
    typed = {"#prompt": 'a "fox",\nSteps: 3 \u72d0', "#guidance": "2.5", "#control-end": "0.9", "#steps": "3"}
    for control, value in typed.items():
        page.fill(control, value)
    fill(page, seed=2**40, clip_skip=2)
    page.check("#guess-mode")
    assert page.locator("#model option").all_inner_texts()[-1] == "mine/dream"
    for menu, key in (("#sampler", "l"), ("#loras", "p"), ("#loras", "ArrowDown")):
        page.press(menu, key)
    page.keyboard.press("Escape")
    assert page.input_value("#sampler") == "euler" and not page.inner_text("#picked-loras")
    page.select_option("#loras", "styles/ink, <b>wet")
    strength = page.get_by_label("Strength of styles/ink, <b>wet")
    strength.fill("0.35")
    page.select_option("#shape", "768x512")
    draw(page, ACROSS)
    generate(page)
    first = download(page, tmp_path / "first.png")
    fields, recorded = read_parameters(first)
    assert (fields["prompt"], recorded["Model"]) == (typed["#prompt"], "other")
    assert (recorded["LoRAs"], recorded["Backend"]) == ("ink, <b>wet:0.35", "torch")
    expect(page.locator("#facts")).to_contain_text("other · rough · styles/ink, <b>wet 0.35")
    page.click("#remove")
    page.get_by_label("Remove styles/ink").click()

    page.select_option("#model", "mini")
    expect(page.locator("#size")).to_have_value("256")
    mine = {"#prompt": "my own words", "#seed": "7", "#size": "128", "#model": "mini", "#clip-skip": ""}
    fill(page, prompt="my own words", seed=7, size=128, clip_skip="")
    page.click("#clear")
    draw(page, DOWN)
    press(page, "#live")
    hand_over(page, "drop", first)
    until(page, lambda: marked(ink(page), ON_ACROSS))
    expect(page.locator("#canvas-height")).to_have_value("512")
    chosen = {
        "#seed": str(2**40),
        "#clip-skip": "2",
        "#size": "64",
        "#shape": "768x512",
        "#model": "other",
        "#preset": "rough",
    }
    for control, value in (typed | chosen).items():
        expect(page.locator(control)).to_have_value(value)
    assert download(reload(page), tmp_path / "shown.png").read_bytes() == first.read_bytes()
    expect(page.locator("#gallery button")).to_have_count(2)
    page.uncheck("#live")
    generate(page)
    expect(strength).to_have_value("0.35")
    assert download(page, tmp_path / "again.png").read_bytes() == first.read_bytes()

    page.click("#undo")
    expect(strength).to_have_count(0)
    for control, value in mine.items():
        expect(page.locator(control)).to_have_value(value)
    assert marked(ink(page), ON_DOWN) and not marked(ink(page), ON_ACROSS)

    info = PngInfo()
    info.add_text("parameters", "a fox\nSteps: 12, Sampler: Restart, Seed: 5, Hires upscale: 2")
    Image.new("RGB", (8, 8)).save(tmp_path / "foreign.png", pnginfo=info)
    hand_over(page, "drop", tmp_path / "foreign.png")
    expect(page.get_by_role("alert")).to_contain_text("Not taken from the picture: sampler: Restart; Hires")
    expect(page.locator("#steps")).to_have_value("12")
    assert marked(ink(page), ON_DOWN)


def test_a_coarse_control_map_comes_back_smooth(page, tmp_path):
    quick(page)
    fill(page, size=128)
    page.locator("#brush").fill("16")
    draw(page, ((0.1, 0.3), (0.9, 0.5)))
    generate(page)
    hand_over(page, "drop", download(page, tmp_path / "coarse.png"))
    expect(page.get_by_role("alert")).to_contain_text("Restored")
    lines = ink(page)
    columns = np.arange(len(lines) // 4, len(lines) * 3 // 4)
    upper_edge = lines.argmax(axis=0)[columns]
    stairs = upper_edge - np.polyval(np.polyfit(columns, upper_edge, 1), columns)
    assert lines[:, columns].any(axis=0).all() and stairs.std() < 0.1 * len(lines) / 128  # unsmoothed, 0.29


def test_compare_shows_what_it_exports_and_keeps_it(page, spy, tmp_path):
    quick(page)
    draw(page, ACROSS)
    page.fill("#runs", "2")
    page.click("#compare")
    expect(page.locator("#findings")).to_be_visible()
    assert len({result.request.seed for result in spy.finished}) == 1
    assert all(marked(result.control, ON_ACROSS) for result in spy.finished)

    exported = download(reload(page), tmp_path / "report.json", "#export", format=None)
    assert [len(side.rounds_ms) for side in Report.read(exported).comparisons[0].measurements] == [2, 2]
    found = Breakdown.read(exported)
    speed_up = found.speed_ups["kernels"]
    expect(page.locator(".verdict")).to_contain_text(f"{speed_up.low:.2f} to {speed_up.high:.2f} times")
    verdict = f"{speed_up.times:.2f}" if speed_up.clear else "No clear difference"
    expect(page.locator("#speed-up")).to_contain_text(verdict)
    for words in (found.environment.device, "Peak memory", "No custom kernel ran", "need an NVIDIA GPU"):
        expect(page.locator("#findings")).to_contain_text(words)
    expect(page.locator("#techniques .bar")).to_have_count(3)
    expect(page.locator("#kinds .bar")).to_have_count(10)
    stock, ours, difference = (
        decode(img.get_attribute("src")) for img in page.locator("#findings img").all()
    )
    assert any(np.array_equal(stock, result.images[0]) for result in spy.finished)
    assert [read_parameters(picture)[1]["Backend"] for picture in (stock, ours)] == ["stock", "torch"]
    assert np.asarray(difference).mean() < 8

    for button, outdated in (("#kernels", False), ("#clear", True), ("#undo", False)):
        page.click(button)
        expect(page.locator("#outdated")).to_be_visible(visible=outdated)


def test_compare_can_be_cancelled_and_has_fast_precision_as_a_third_side(page, spy):
    quick(page)
    fill(page, steps=1, runs=1)
    page.get_by_text("Advanced").click()
    page.get_by_label("Fast precision").check()
    generate(page)
    expect(page.locator("#facts")).to_contain_text("fast precision")
    spy.gate.clear()
    page.click("#compare")
    expect(page.locator("#compare-progress")).to_contain_text("Warming up stock")
    page.get_by_role("button", name="Cancel").click()
    until(page, lambda: spy.cancelled)
    expect(page.locator("#findings")).to_be_hidden()
    spy.gate.set()

    page.click("#compare")
    expect(page.locator("#findings th[scope=col]")).to_have_text(["Stock", "Accelerated", "Fast precision"])
    expect(page.locator("#findings img")).to_have_count(5)
    expect(page.locator(".verdict")).to_contain_text("One run cannot tell")
