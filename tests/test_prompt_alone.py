"""A prompt with no scribble, image or map."""

import numpy as np
import pytest
import torch
from diffusers import StableDiffusionPipeline
from PIL import Image
from PIL.PngImagePlugin import PngInfo
from typer.testing import CliRunner

from sdfast import Engine, Request
from sdfast.cli.main import app
from sdfast.inputs.sketches.scribble import picture_size


@pytest.mark.parametrize(("size", "sides"), [(32, (32, 32)), ("48x24", (48, 24))])
def test_it_gives_the_picture_of_diffusers_without_a_controlnet(make_pipe, size, sides):
    parts = {name: part for name, part in make_pipe().components.items() if name != "controlnet"}
    plain = StableDiffusionPipeline(**parts, requires_safety_checker=False)
    generator = torch.Generator().manual_seed(3)
    expected = plain("a fox", *sides[::-1], 2, guidance_scale=9, generator=generator).images[0]
    engine = Engine(make_pipe())
    request = Request(prompt="a fox", added_prompt="", negative_prompt="", size=size, steps=2, seed=3)
    assert picture_size(request) == sides
    for kernels in (True, False):
        result = engine.generate(request, kernels)
        assert abs(np.array(result.images[0], int) - np.array(expected)).max() <= 1
        assert not any("scribble" in notice for notice in result.notices)


def test_the_command_takes_it_and_makes_it_again(tiny_model, scribble, tmp_path, monkeypatch):
    def run(line):
        return CliRunner().invoke(app, ["generate", *line.split(), "--model", str(tiny_model)])

    monkeypatch.chdir(tmp_path)
    assert run("--prompt fox --size 24 --steps 1 --seed 2 -o a.png").stdout == "a.png: 24x24, seed 2\n"
    assert "note" not in run("--from a.png -o b.png").stderr
    assert Image.open("a.png").tobytes() == Image.open("b.png").tobytes()

    scribble.save("house.png")
    run("house.png --size 24 --steps 1 -o c.png")
    info = PngInfo()
    info.add_text("parameters", Image.open("c.png").text["parameters"])
    scribble.save("stripped.png", pnginfo=info)
    assert "holds no scribble" in run("--from stripped.png -o d.png").stderr
