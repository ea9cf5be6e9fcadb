import json
import math
from collections import Counter, defaultdict
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch
from PIL import Image

from sdfast import Cancelled, Engine, Request
from sdfast.bench import compare
from sdfast.bench.compare import Side, add_side, compare_engine, describe, distance
from sdfast.bench.memory import MemoryMeter
from sdfast.models import Model
from sdfast.networks.controlnet import ControlNet


@pytest.fixture(scope="module")
def engine(make_pipe):
    return Engine(make_pipe())


@pytest.fixture
def small(scribble):
    return Request(scribble=scribble, prompt="a house", size=32, steps=2, seed=1)


def test_both_sides_draw_the_same_picture_from_an_unset_seed(engine, small):
    seen, request = [], small.replace(size=64, seed=-1)  # at 32, tiny norms magnify some seeds' rounding
    report = compare_engine(engine, request, rounds=2, progress=lambda *state: seen.append(state))
    (comparison,) = report.comparisons
    stock, ours = comparison.measurements
    assert (stock.backend, ours.backend, ours.fallbacks) == (None, "torch", [])
    assert ours.largest_difference <= 1 and ours.images[0].size == (64, 64)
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


def test_fast_precision_is_a_third_side_and_leaves_the_others_exact(engine, small):
    report = compare_engine(engine, small.replace(size=64, precision="fast"), rounds=1)
    stock, ours, fast = report.comparisons[0].measurements
    assert (stock.fallbacks, ours.fallbacks) == ([], []) and "only emulated" in fast.fallbacks[0]
    assert fast.side == "fast" and ours.largest_difference <= 1 < fast.largest_difference


def test_both_sides_have_one_clock(engine, small, monkeypatch):
    def taking(seconds, function):
        def slow(*arguments):
            now[0] += seconds
            return function(*arguments)

        return slow

    expected, now = engine.generate(small, kernels=False).images, [0]
    engine.generate(small)
    monkeypatch.setattr(compare, "time", SimpleNamespace(perf_counter=lambda: now[0]))
    monkeypatch.setattr(Model, "use_prompt_loras", taking(1, Model.use_prompt_loras))  # in no stage
    stock, ours = compare_engine(engine, small, rounds=2).comparisons[0].measurements
    assert stock.rounds_ms == ours.rounds_ms == [1000, 1000]
    assert stock.images == expected and ours.largest_difference <= 1


def test_each_round_of_each_side_encodes_the_prompts_and_the_scribble(engine, small, monkeypatch):
    def counted(name, function):
        def count(owner, *arguments, **options):
            if name == "scribbles" or owner is engine.model.pipe.text_encoder.get_input_embeddings():
                work[rounds[-1]][name] += 1 if name == "scribbles" else len(arguments[0])
            return function(owner, *arguments, **options)

        return count

    work, rounds = defaultdict(Counter), []
    monkeypatch.setattr(torch.nn.Embedding, "forward", counted("texts", torch.nn.Embedding.forward))
    monkeypatch.setattr(ControlNet, "embed_hint", counted("scribbles", ControlNet.embed_hint))
    compare_engine(engine, small, rounds=2, progress=lambda side, done, total: rounds.append((side, done)))
    assert [each["texts"] for each in work.values()] == [2] * 6
    assert [work["kernels", done]["scribbles"] for done in range(3)] == [1] * 3


def test_sdxl_is_compared_too(make_sdxl_pipe, small):
    engine, request = Engine(make_sdxl_pipe()), small.replace(size=64)
    stock, ours = compare_engine(engine, request, rounds=1).comparisons[0].measurements
    assert not (stock.error or ours.error or ours.fallbacks) and ours.largest_difference <= 1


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
    model, mebibyte = Model(make_pipe("cuda", torch.float16)), 1 << 20
    stranger = torch.empty(512 * mebibyte, dtype=torch.uint8, device="cuda")
    meter = MemoryMeter(model)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        torch.ones(128 * mebibyte, dtype=torch.uint8, device="cuda")
    meter.reset_peak()
    graph.replay()
    assert 128 * mebibyte < meter.peak() < 192 * mebibyte < stranger.nbytes
