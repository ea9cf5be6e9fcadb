from xml.etree import ElementTree

import pytest

from sdfast import SdfastError
from sdfast.bench.report import Report
from tools.chart import draw_chart

# Made-up figures in version 1 of the format, which every later release must read.
RECORDED = """{
 "format": "sdfast-bench", "version": 1,
 "environment": {"device": "Card <A&B>", "versions": {"torch": "2.11.0"}, "time": "2026-01-02T03:04:05Z"},
 "comparisons": [{
  "job": "headline", "model": "sd15-random", "dtype": "float16",
  "notices": ["sd15-random has random weights: its pictures are noise, good only for timing and parity."],
  "settings": {"count": 1, "size": [512, 512], "steps": 20, "guidance": 9.0, "sampler": "ddim"},
  "flops": 46000000000000,
  "measurements": [
   {"side": "stock", "rounds_ms": [1000.0, 1200.0, 900.0]},
   {"side": "kernels", "error": null, "rounds_ms": [100.0, 99.0, 130.0],
    "stages_ms": {"inputs": 1.0, "prompt": 2.0, "denoise": 90.0, "decode": 7.0},
    "first_image_ms": 3000.0, "peak_memory_bytes": 4000000000, "largest_difference": 2, "psnr_db": 55.5,
    "backend": "cuda", "fallbacks": [], "shapes_by_kernel": {"gemm_sm90": 80, "vendor (faster)": 1},
    "vendor_shapes": {"linear 154 768>24960": "vendor (faster)"}, "share_on_our_kernels": 0.99,
    "median_ms": 100.0, "spread_ms": 31.0},
   {"side": "sm80", "error": "RuntimeError: no luck", "rounds_ms": [], "median_ms": null},
   {"side": "compile", "rounds_ms": [250.0, 250.0, 251.0]}
  ]}]}"""


def test_a_version_1_file_is_read_whole():
    ours = Report.model_validate_json(RECORDED).comparisons[0].get("kernels")
    assert (ours.median_ms, ours.spread_ms, ours.psnr_db, ours.share_on_our_kernels) == (100, 31, 55.5, 0.99)
    assert ours.model_fields_set == set(type(ours).model_fields) - {"images"}


def test_the_chart_leads_with_the_ratio_and_names_card_and_weights():
    svg = ElementTree.fromstring(draw_chart(Report.model_validate_json(RECORDED), ["headline"]))
    texts = [element.text for element in svg.findall("{*}text")]
    assert texts[0] == "2.50\u00d7 as fast as torch.compile"
    assert texts[1] == "sd15-random: 512x512, 20 DDIM steps, guidance 9, 46 TFLOP"
    assert texts[-2].startswith("Card <A&B>, float16")
    assert "random weights" in texts[-1]
    assert [float(bar.get("width")) for bar in svg.findall("{*}rect")[1:]] == [40, 100, 400]


def test_fast_precision_is_labelled_and_stays_out_of_the_title():
    fast = RECORDED.replace('"stock", "rounds_ms": [1000.0, 1200.0, 900.0]', '"fast", "rounds_ms": [50.0]')
    svg = draw_chart(Report.model_validate_json(fast), ["headline"])
    assert "changes the picture" in svg and "<title>sdfast is 2.50" in svg


def test_a_recording_without_the_peer_is_refused():
    with pytest.raises(SdfastError, match="record it with --compile"):
        draw_chart(Report.model_validate_json(RECORDED.replace('"compile"', '"pipe"')), ["headline"])
