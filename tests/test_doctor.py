import re

import pytest
import torch
from typer.testing import CliRunner

from sdfast import Engine, Request
from sdfast.backends.pytorch import TorchBackend
from sdfast.bench.check import StepErrors, step_errors
from sdfast.cli.main import app


@pytest.fixture
def doctor(tiny_model):
    return lambda *flags: CliRunner().invoke(
        app, ["doctor", "--model", str(tiny_model), "--size=64", "--device=cpu", *flags]
    )


def test_a_healthy_model_passes(doctor):
    run = doctor()
    assert run.exit_code == 0, run.output
    topics = [line.split("  ")[0] for line in run.stdout.splitlines()]
    assert {"Device", "Versions", "Cache", "Model", "Backend", "One step"} <= set(topics)
    assert "PyTorch serves every operation (the model is on cpu" in run.stdout and "OK:" in run.stdout


def test_fast_precision_is_measured_beside_the_verdict_on_exact(doctor):
    run = doctor("--precision=fast")
    assert run.exit_code == 0 and "OK:" in run.stdout, run.output
    assert 1e-3 < float(re.search(r"^Fast .*: (\S+)$", run.stdout, re.MULTILINE)[1]) < 0.5


def test_a_slightly_wrong_operation_fails(doctor, monkeypatch):
    attention = TorchBackend.attention
    monkeypatch.setattr(TorchBackend, "attention", lambda *arguments: attention(*arguments) * 1.01)
    run = doctor()
    assert run.exit_code == 1 and "FAILED: sdfast strays" in run.stdout


def test_a_crashing_operation_is_one_line(doctor, monkeypatch):
    def crash(*arguments):
        raise RuntimeError("the driver is too old\nand more")

    monkeypatch.setattr(TorchBackend, "attention", crash)
    run = doctor()
    assert run.exit_code == 1 and run.stderr.endswith("error: RuntimeError: the driver is too old\n")


@pytest.mark.parametrize("settings", [{"guidance": 1}, {"count": 2, "guess_mode": True}])
def test_half_precision_is_judged_against_float32(make_pipe, scribble, settings):
    engine = Engine(make_pipe(dtype=torch.float16))
    request = Request(scribble=scribble, size=64, seed=1, steps=2, **settings)
    before = engine.generate(request).images
    errors = step_errors(engine, request)
    assert 3e-4 < errors.stock < 3e-2 and errors.ours > 3e-4 and errors.passed
    assert engine.generate(request).images == before


def test_a_unet_on_stock_code_has_stocks_error(make_pipe, scribble):
    pipe = make_pipe(dtype=torch.float16)
    pipe.unet.forward = pipe.unet.forward  # as an offloading hook replaces it
    errors = step_errors(Engine(pipe), Request(scribble=scribble, size=64, seed=1))
    assert errors.ours == pytest.approx(errors.stock, rel=0.2)  # only the ControlNet is fused


def test_nan_never_passes():
    assert not StepErrors(float("nan"), 1e-3).passed
    assert not StepErrors(1e-3, float("nan")).passed
