"""Fast precision, emulated on PyTorch's operations: asked for, labelled, and never left behind."""

import numpy as np
import pytest
import torch
from PIL import Image
from typer.testing import CliRunner

import sdfast
from sdfast import Engine, Request, SdfastError
from sdfast.backends.operands import FP8_MAX, Conv, Epilogue, Linear, Norm
from sdfast.backends.pytorch import TorchBackend
from sdfast.cli.main import app
from sdfast.networks import fp8

OPS = TorchBackend()


@pytest.fixture
def exact(scribble):
    return Request(scribble=scribble, prompt="a house", size=64, steps=2, seed=1)


@pytest.fixture
def fast(exact):
    return exact.replace(precision="fast")


def relative_error(ours, expected):
    return ((ours - expected).norm() / expected.norm()).item()


def feed_forward(size):
    torch.manual_seed(0)
    norm = Norm(1 + 0.3 * torch.randn(64), 0.3 * torch.randn(64), 1e-5)
    expand = Linear(size * torch.randn(512, 64), size * torch.randn(512), geglu=True).after(norm)
    return expand, Linear(torch.randn(64, 256) / size**2, torch.randn(64))


@pytest.mark.parametrize("size", [0.1, 30])
def test_a_feed_forward_keeps_its_output_whatever_the_size_of_its_weights(size):
    layers, x = feed_forward(size), 50 * torch.randn(100, 64)
    exact, fast = (
        OPS.linear(OPS.linear(x, expand).tensor, contract).tensor
        for expand, contract in (layers, fp8.feed_forward(*layers))
    )
    assert 0.01 < relative_error(fast, exact) < 0.1


def test_no_row_saturates_a_feed_forward_and_the_worst_ones_use_its_range():
    expand, contract = feed_forward(1)
    values, gates = torch.nn.functional.normalize(expand.weight).chunk(2)
    rounded = fp8.feed_forward(expand, contract)[0].widened()
    worst = OPS.layer_norm(torch.cat([gates + values, gates - values]), rounded.norm).float()
    value, gate = torch.nn.functional.linear(worst, rounded.weight, rounded.bias).chunk(2, dim=-1)
    assert FP8_MAX / 2 < (value * gate).abs().max() < FP8_MAX * 1.1  # rounding adds a little


def test_a_shortcut_far_above_its_convolution_stays_within_half_precision():
    torch.manual_seed(0)
    conv = Conv(1e-4 * torch.randn(16, 1, 1, 16).half(), bypass=torch.randn(16, 8).half())
    norm, rounded = fp8.convolution(Norm(torch.ones(16).half(), torch.zeros(16).half(), 1e-5), conv)
    assert norm.fp8 and rounded.bypass.isfinite().all()
    x, epilogue = torch.randn(1, 4, 4, 16).half(), Epilogue((torch.randn(1, 4, 4, 8).half(),))
    ours = OPS.conv2d(x.to(rounded.weight.dtype), rounded, epilogue).tensor
    assert relative_error(ours.float(), OPS.conv2d(x, conv, epilogue).tensor.float()) < 2e-3


def test_each_request_gets_its_own_precision(place, exact, fast):
    engine = Engine(place.pipe())
    first, rounded, second = (engine.generate(request) for request in (exact, fast, exact))
    assert first.images == second.images != rounded.images
    assert [result.request.precision for result in (first, rounded)] == ["exact", "fast"]


def test_a_change_of_precision_orders_its_kernels_before_recording(place, exact, fast, monkeypatch):
    engine, precompiled = Engine(place.pipe()), []
    engine.generate(exact)
    monkeypatch.setattr(type(engine.backend), "wait_for_kernels", lambda ops: precompiled.append(ops))
    engine.generate(fast)
    assert precompiled


@pytest.mark.parametrize("precision", ["exact", "fast"])
def test_the_pipelines_own_call_has_the_precision_of_accelerate(make_pipe, fast, scribble, precision):
    def call(pipe):
        options = {"generator": torch.manual_seed(1), "num_inference_steps": 2, "output_type": "np"}
        return pipe("a house", scribble.resize((64, 64)), **options).images

    engine = Engine(make_pipe())
    engine.generate(fast)
    pipe = (
        engine.model.pipe
        if precision == "exact"
        else sdfast.accelerate(engine.model.pipe, precision=precision)
    )
    assert (np.abs(call(pipe) - call(make_pipe())).max() < 1e-3) == (precision == "exact")


def test_a_picture_that_stays_exact_is_not_called_fast(make_pipe, exact, fast):
    engine = Engine(make_pipe())
    engine.backend.fp8 = False
    for kernels, reason in ((False, "needs the kernels"), (True, "no faster arithmetic")):
        result = engine.generate(fast, kernels=kernels)
        assert result.request.precision == "exact" and reason in result.notices[-1]
        assert result.images == engine.generate(exact, kernels=kernels).images


def test_a_loaded_precision_is_for_requests_that_name_none(tiny_model, exact):
    engine = Engine.load(str(tiny_model), device="cpu", precision="fast")
    assert engine.generate(exact).request.precision == "fast"
    assert engine.generate(exact.replace(precision="exact")).request.precision == "exact"
    with pytest.raises(SdfastError, match="precision"):
        Engine.load("no-such-model", precision="fp8")


def test_a_fast_picture_says_so_and_remakes_itself(tiny_model, scribble, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    scribble.save("house.png")
    common = ["generate", "--model", str(tiny_model), "--device=cpu"]
    for flags in ("house.png --size=64 --steps=2 --precision=FAST -o a.png", "--from a.png -o b.png"):
        run = CliRunner().invoke(app, common + flags.split())
        assert run.exit_code == 0 and "in fast precision" in run.stderr and "only emulated" in run.stderr
    assert "Precision: fast" in Image.open("a.png").text["parameters"]
    assert np.array_equal(Image.open("a.png"), Image.open("b.png"))
