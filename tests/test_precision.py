"""Fast precision, emulated on PyTorch's operations: asked for, labelled, and never left behind."""

import numpy as np
import pytest
import torch
from PIL import Image
from typer.testing import CliRunner

import sdfast
from sdfast import Engine, Request, SdfastError
from sdfast.backends import int8
from sdfast.backends.operands import Conv, Epilogue, Linear, Norm
from sdfast.backends.pytorch import TorchBackend
from sdfast.cli.main import app

OPS = TorchBackend()


@pytest.fixture
def exact(scribble):
    return Request(scribble=scribble, prompt="a house", size=64, steps=2, seed=1)


@pytest.fixture
def fast(exact):
    return exact.replace(precision="fast")


def relative_error(ours, expected):
    return ((ours - expected).norm() / expected.norm()).item()


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(len(shape) + sum(shape)))


def test_the_rotation_keeps_products_and_spreads_an_outlier_or_a_mean():
    matrix = int8.rotate(torch.eye(64))
    torch.testing.assert_close(matrix @ matrix.T, torch.eye(64))
    assert (matrix.abs() == 1 / 8).all() and (int8.rotate(torch.ones(64)).abs() == 1).all()


@pytest.mark.parametrize("size", [1e-3, 1, 300])
def test_a_linear_layer_is_off_by_a_hundredth_whatever_its_rows_outputs_and_outliers(size):
    x = noise(50, 128) * torch.logspace(-3, 3, 50)[:, None]
    x[:, 5] *= 100
    layer = Linear(size * noise(32, 128) * torch.logspace(-2, 0, 32)[:, None])
    exact, fast = (OPS.linear(x, each).tensor for each in (layer, int8.quantise_layer(layer)))
    for across in (0, 1):
        assert 0.002 < ((fast - exact).norm(dim=across) / exact.norm(dim=across)).median() < 0.02


def test_a_layer_norm_goes_with_the_quantising():
    x, norm = noise(20, 64) + 30, Norm(1 + 0.3 * noise(64), noise(2, 64)[0], 1e-5)
    layer = Linear(noise(64, 64), noise(3, 64)[0], geglu=True)
    exact = OPS.linear(OPS.layer_norm(x, norm), layer).tensor
    assert 1e-3 < relative_error(OPS.linear(x, int8.quantise_layer(layer, norm)).tensor, exact) < 0.02


def test_a_bright_pixel_coarsens_only_the_cells_that_read_it():
    x, conv = noise(2, 13, 27, 64), Conv(noise(32, 3, 3, 64), padding=(1, 1), bypass=noise(32, 8))
    x[0, 2, 2] *= 1000
    epilogue = Epilogue((10 * noise(2, 13, 27, 8),))
    exact, fast = (OPS.conv2d(x, each, epilogue).tensor for each in (conv, int8.quantise_layer(conv)))
    for elsewhere in ((0, slice(None), slice(8, None)), (0, slice(8, None)), 1):
        assert 1e-3 < relative_error(fast[elsewhere], exact[elsewhere]) < 0.015
    assert relative_error(fast[0, 5:8, 5:8], exact[0, 5:8, 5:8]) > 0.1


def test_attention_ignores_what_its_keys_have_in_common():
    query, key, value = noise(3, 2, 150, 80)
    exact, fast = (OPS.attention(query, key + 50 * noise(80), value, 2, int8=each) for each in (False, True))
    assert 1e-3 < relative_error(fast, exact) < 0.02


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
    engine.backend.int8_speedup = 0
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
