import json
import math
from contextlib import nullcontext

import pytest
import torch
from PIL import Image

from sdfast import Cancelled, Engine, Request
from sdfast.bench.compare import Side, add_side, compare_engine, describe, distance
from sdfast.bench.memory import MemoryMeter


@pytest.fixture(scope="module")
def engine(make_pipe):
    return Engine(make_pipe())


@pytest.fixture
def small(scribble):
    return Request(scribble=scribble, prompt="a house", size=32, steps=2)


def test_both_sides_draw_the_same_picture_from_an_unset_seed(engine, small):
    seen = []
    report = compare_engine(engine, small, rounds=2, progress=lambda *state: seen.append(state))
    (comparison,) = report.comparisons
    stock, ours = comparison.measurements
    assert (stock.backend, ours.backend, ours.fallbacks) == (None, "torch", [])
    assert ours.largest_difference <= 1 and ours.images[0].size == (32, 32)
    assert len(ours.rounds_ms) == 2 and ours.spread_ms == abs(ours.rounds_ms[0] - ours.rounds_ms[1])
    assert list(ours.stages_ms) == ["inputs", "prompt", "denoise", "decode"]
    assert comparison.speed_up("kernels") == stock.median_ms / ours.median_ms
    assert list(dict.fromkeys(seen)) == [
        (side, done, 3) for side in ("stock", "kernels") for done in range(3)
    ]

    saved = json.loads(report.to_json())
    assert (saved["format"], saved["version"]) == ("sdfast-bench", 1)
    assert saved["comparisons"][0]["settings"]["seed"] >= 0
    assert saved["comparisons"][0]["measurements"][1]["median_ms"] == ours.median_ms


def test_a_fallback_is_reported(make_pipe, small):
    pipe = make_pipe()
    pipe.unet.mid_block.resnets[0].register_forward_hook(lambda *_: None)
    stock, ours = compare_engine(Engine(pipe), small, rounds=1).comparisons[0].measurements
    assert stock.fallbacks == []
    assert "hooked ResnetBlock2D" in ours.fallbacks[0]


def test_a_failure_is_recorded_but_cancelling_stops(engine, small):
    def failing(error):
        def generate(request, progress):
            raise error

        return lambda: nullcontext(Side("broken", engine.model, generate))

    comparison = describe("job", engine.model, small)
    add_side(comparison, "broken", failing(RuntimeError("no luck\nat all")), [small] * 2)
    assert comparison.measurements[0].error == "RuntimeError: no luck"
    assert comparison.speed_up("broken") is None
    with pytest.raises(Cancelled):
        add_side(comparison, "broken", failing(Cancelled()), [small] * 2)


def test_distance_covers_every_image():
    black, grey = Image.new("RGB", (4, 4)), Image.new("RGB", (4, 4), (51, 51, 51))
    assert distance([black], [black]) == (0, None)
    assert distance([black, black], [black, grey]) == (51, pytest.approx(10 * math.log10(50)))


@pytest.mark.gpu
def test_peak_memory_counts_a_graphs_pool_and_no_strangers(make_pipe):
    pipe, mebibyte = make_pipe("cuda", torch.float16), 1 << 20
    stranger = torch.empty(512 * mebibyte, dtype=torch.uint8, device="cuda")
    meter = MemoryMeter(pipe)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        torch.ones(128 * mebibyte, dtype=torch.uint8, device="cuda")
    meter.reset_peak()
    graph.replay()
    assert 128 * mebibyte < meter.peak() < 192 * mebibyte < stranger.nbytes
