"""Whole pictures through the OpenCL backend."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw
from typer.testing import CliRunner

import sdfast
from sdfast.cli.main import app
from sdfast.cli.options import ModelFlags


def levels(image):
    return np.asarray(image, dtype=int)


def test_the_engine_gives_stocks_pictures_with_every_product_on_the_device(opencl, make_pipe, scribble):
    engine = sdfast.Engine(make_pipe(), backend="opencl")
    request = sdfast.Request(scribble=scribble, size="72x56", steps=2, seed=1, count=2, guess_mode=True)
    ours, stock = engine.generate(request), engine.generate(request, kernels=False)
    assert ours.notices == stock.notices
    assert abs(levels(ours.images) - levels(stock.images)).max() <= 1 < levels(stock.images).std()
    on_device = {shape.split()[0] for shape, place in engine.backend.routes().items() if place == opencl.name}
    assert on_device == {"conv2d", "linear", "attention"}


def test_a_changed_weight_reaches_the_device(opencl, make_pipe, scribble):
    def picture():
        image, generator = scribble.resize((32, 32)), torch.Generator().manual_seed(1)
        return levels(pipe("a house", image, num_inference_steps=1, generator=generator).images)

    pipe = sdfast.accelerate(make_pipe(), backend="opencl")
    before = picture()
    pipe.unet.conv_out.weight.mul_(-1)
    after = picture()
    sdfast.restore(pipe)
    stock = picture()
    assert abs(after - stock).max() <= 1 and abs(after - before).max() > 10


def test_mini_draws_stocks_picture(opencl, tmp_path):
    sketch = Image.new("L", (256, 256), "white")
    ImageDraw.Draw(sketch).ellipse((50, 50, 206, 206), outline="black", width=4)
    sketch.save(tmp_path / "sketch.png")

    def generate(option):
        flags = ["--model=mini", "--prompt=a red shape on a blue background", "--seed=1", "--steps=4", option]
        command = ["generate", str(tmp_path / "sketch.png"), "-o", str(output := tmp_path / f"{option}.png")]
        run = CliRunner().invoke(app, [*command, *flags, "--device=cpu"])
        assert run.exit_code == 0, run.output
        return run.output, levels(Image.open(output))

    (printed, ours), (_, stock) = generate("--backend=opencl"), generate("--kernels=off")
    assert "the opencl backend" in printed and abs(ours - stock).max() <= 1
    assert (ours[128, 128].argmax(), ours[10, 10].argmax()) == (0, 2)  # red inside, blue outside


def test_the_model_stays_on_the_host_unless_a_device_is_named():
    assert ModelFlags(backend="opencl").device == "cpu"
    assert ModelFlags(backend="opencl", device="cuda").device == "cuda"


def test_bfloat16_is_refused(make_pipe):
    with pytest.raises(sdfast.SdfastError, match="fp32 or fp16, not bfloat16"):
        sdfast.accelerate(make_pipe(dtype=torch.bfloat16), backend="opencl")


def test_a_missing_pyopencl_names_the_extra(make_pipe, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyopencl", None)
    with pytest.raises(sdfast.SdfastError, match="`opencl` extra"):
        sdfast.accelerate(make_pipe(), backend="opencl")


@pytest.mark.parametrize("choice", ["99", "0:99", "no such platform"])
def test_a_wrong_choice_of_device_is_named(opencl, make_pipe, monkeypatch, choice):
    monkeypatch.setenv("PYOPENCL_CTX", choice)
    with pytest.raises(sdfast.SdfastError, match=f"PYOPENCL_CTX={choice} names no"):
        sdfast.accelerate(make_pipe(), backend="opencl")


def test_a_machine_with_no_driver_gets_one_line(opencl, tmp_path):
    environment = {name: value for name, value in os.environ.items() if "OCL_" not in name}
    environment |= {"OCL_ICD_VENDORS": str(tmp_path), "PYOPENCL_CTX": ""}
    command = [sys.executable, "-m", "sdfast", "bench", "conv", "--backend=opencl"]
    run = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert run.returncode == 1 and run.stderr.count("\n") == 1
    assert run.stderr.startswith("error: there is no OpenCL device: install")
