"""Downloads and the latency panel, in Chromium."""

import json

import numpy as np
from visitor import (
    ACROSS,
    ON_ACROSS,
    decode,
    download,
    draw,
    expect,
    generate,
    hand_over,
    ink,
    marked,
    ready,
    until,
)

from sdfast.bench.report import Report
from sdfast.inputs.parameters import read_parameters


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
    page.check("#guess-mode")
    page.select_option("#shape", "768x512")
    draw(page, ACROSS)
    generate(page)
    first = download(page, tmp_path / "first.png")
    fields, recorded = read_parameters(first)
    assert (fields["prompt"], recorded["Model"]) == (typed["#prompt"], "other")

    page.reload()
    ready(page)
    hand_over(page, "drop", first)
    until(page, lambda: marked(ink(page), ON_ACROSS))
    chosen = {
        "#seed": fields["seed"],
        "#size": "64",
        "#shape": "768x512",
        "#model": "other",
        "#preset": "rough",
    }
    for control, value in (typed | chosen).items():
        expect(page.locator(control)).to_have_value(value)
    generate(page)
    assert download(page, tmp_path / "again.png").read_bytes() == first.read_bytes()


def test_compare_shows_what_it_exports(page, spy, tmp_path):
    page.uncheck("#live")
    draw(page, ACROSS)
    page.fill("#steps", "2")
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


def test_compare_can_be_cancelled_and_names_a_fallback(page, spy):
    page.uncheck("#live")
    page.fill("#steps", "2")
    page.fill("#runs", "1")
    spy.gate.clear()
    page.click("#compare")
    expect(page.locator("#compare-progress")).to_contain_text("Timing stock")
    page.get_by_role("button", name="Cancel").click()
    until(page, lambda: spy.cancelled)
    expect(page.locator("#findings")).to_be_hidden()
    spy.gate.set()

    block = spy.engine.pipe.unet.down_blocks[0].resnets[0]
    with block.register_forward_hook(lambda *_: None):
        page.click("#compare")
        expect(page.locator("#findings")).to_contain_text("hooked ResnetBlock2D")
    expect(page.locator("#findings")).not_to_contain_text("Nothing fell back")
