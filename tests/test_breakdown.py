import math
import random
from collections import Counter

import pytest
import torch

from sdfast import Engine, Request
from sdfast.bench import breakdown, kinds
from sdfast.bench.breakdown import break_down
from sdfast.bench.intervals import SpeedUp


@pytest.fixture
def small(scribble):
    return Request(scribble=scribble, prompt="a house", size=64, steps=2, seed=1)


@pytest.mark.parametrize("rounds", [2, 3, 5, 20])
def test_the_interval_holds_the_true_ratio_95_times_in_100_however_the_load_drifts(rounds):
    chance, found = random.Random(rounds), []
    for _ in range(1000):
        loads = [chance.uniform(1, 5) for _ in range(rounds)]
        theirs, ours = ([load * time * math.exp(chance.gauss(0, 0.1)) for load in loads] for time in (2, 1))
        found.append(SpeedUp.of(theirs, ours))
    assert 930 <= sum(each.low <= 2 <= each.high for each in found) <= 970
    assert rounds < 5 or all(each.clear for each in found)


def test_an_interval_that_spans_1_is_no_clear_difference():
    assert str(SpeedUp.of([2.06, 0.86, 1.57, 0.75], [1] * 4)) == "no clear difference (0.56 to 2.59)"
    assert str(SpeedUp.of([3], [1])) == "no clear difference (one round)"
    assert str(SpeedUp.of([1, 1.01, 0.99], [2] * 3)) == "0.50 (0.49 to 0.51)"


def test_each_technique_makes_the_same_picture_and_leaves_the_engine_as_it_was(place, small, loops):
    engine = Engine(place.pipe())
    before = [engine.generate(small, kernels).images for kernels in (False, True)]
    loops.clear()
    found = break_down(engine, small, rounds=2)
    assert not found.remarks and [each.why_not for each in found.techniques] == [None] * 4
    assert all(each.milliseconds > 0 and (each.psnr_db or 99) > 30 for each in found.techniques)
    assert Counter(loops)["theirs"] == 3 * small.steps  # our UNet in diffusers' loop: a warm-up, two rounds
    assert all(each.stock_ms > 0 and each.ours_ms > 0 for each in found.kinds) and len(found.kinds) == 5
    stock, ours = found.comparisons[0].measurements
    assert found.speed_ups == {"kernels": SpeedUp.of(stock.rounds_ms, ours.rounds_ms)}
    assert [engine.generate(small, kernels).images for kernels in (False, True)] == before


def test_the_sides_take_turns_and_a_technique_that_cannot_run_says_why(make_pipe, small, monkeypatch):
    pipe, turns = make_pipe(), []
    pipe.unet.register_forward_hook(lambda *_: None)
    engine, timed = Engine(pipe), breakdown._Turns._time
    monkeypatch.setattr(breakdown._Turns, "_time", lambda *given: turns.append(given[1]) or timed(*given))
    found = break_down(engine, small.replace(size=32, steps=1), rounds=2)
    assert turns[-4:] == ["stock", "kernels", "kernels", "stock"]
    reasons = [None, "CUDA graphs need an NVIDIA GPU", "UNet2DConditionModel is not packed", None]
    assert [each.why_not for each in found.techniques] == reasons


def test_a_step_has_one_call_for_each_of_its_layers(make_pipe, small, monkeypatch):
    engine, noted = Engine(pipe := make_pipe()), []
    monkeypatch.setattr(
        kinds, "_Notes", lambda device, make=kinds._Notes: noted.append(make(device)) or noted[-1]
    )
    for kernels in (False, True):
        kinds.time_kinds(engine, engine.prepare(small.replace(steps=3)), kernels)
    stock, ours = (Counter(kind for kind, _ in notes.calls) for notes in noted)
    layers = Counter(type(module) for network in (pipe.unet, pipe.controlnet) for module in network.modules())
    assert (stock["convolution"], stock["linear"]) == (layers[torch.nn.Conv2d], layers[torch.nn.Linear])
    assert stock["norm"] == layers[torch.nn.GroupNorm] + layers[torch.nn.LayerNorm]
    assert (ours["attention"], ours["norm"]) == (stock["attention"], layers[torch.nn.GroupNorm])


@pytest.mark.gpu
def test_the_full_size_model_has_every_technique_and_kind(scribble):
    request = Request(scribble=scribble, steps=4, seed=1)
    found = break_down(Engine.load("sd15-random"), request, rounds=2)
    stock, graphs, networks, loop = found.techniques
    assert not found.remarks and all((each.psnr_db or 99) > 30 for each in (graphs, networks, loop))
    assert len(found.kinds) == 5 and all(each.stock_ms > 0 for each in found.kinds)
    assert stock.speed_up is None and loop.speed_up
