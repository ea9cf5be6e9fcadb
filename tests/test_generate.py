"""`sdfast generate`, and what all commands share."""

import os
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from PIL.PngImagePlugin import PngInfo
from typer.testing import CliRunner

from sdfast import Engine, Request
from sdfast.cli.main import app


@pytest.fixture
def run(hub, scribble, tmp_path, monkeypatch):
    """Runs the command in a folder that holds only house.png."""
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    scribble.resize((500, 333)).save("house.png")
    return lambda line: CliRunner().invoke(app, ["generate", *shlex.split(line)], catch_exceptions=False)


@pytest.fixture
def quick(tiny_model):
    return f"--model {shlex.quote(str(tiny_model))} --device cpu"


def pixels(path):
    with Image.open(path) as image:
        return np.array(image, int)


def assert_refused(result, message, status=1):
    assert result.exit_code == status
    assert result.stderr.splitlines()[-1].startswith("error: ") and message in result.stderr.splitlines()[-1]
    assert os.listdir() == ["house.png"]


def test_pictures_carry_all_that_from_needs_to_make_them_again(run, quick):
    settings = "--prompt 'a (red:1.2) house' --size 28 --steps 2 --seed 7 --sampler 'Euler a' --guess-mode"
    result = run(f"house.png -o new/out.png --count 2 --save-control seen.png {settings} {quick}")
    assert result.stdout.splitlines() == ["new/out-1.png: 40x32, seed 7", "new/out-2.png: 40x32, seed 8"]
    assert "2/2" in result.stderr and "torch backend" in result.stderr
    assert pixels("seen.png").shape == (32, 40) and set(pixels("seen.png").flat) == {0, 255}

    assert "stock diffusers" in run(f"--from new/out-2.png -o again.png --kernels OFF {quick}").stderr
    assert abs(pixels("again.png") - pixels("new/out-2.png")).max() <= 1
    assert run(f"house.png --from new/out-2.png -o first.png --seed 7 {quick}").exit_code == 0
    assert abs(pixels("first.png") - pixels("new/out-1.png")).max() <= 1

    unknown = run("--from again.png -o other.png")
    assert unknown.exit_code == 1 and "made with 'tiny'" in unknown.stderr


@pytest.mark.parametrize("suffix", ["png", "JPEG", "webp"])
def test_each_format_can_be_made_again_or_hold_nothing(run, quick, suffix):
    run(f"house.png -o a.png --prompt 'a 猫, {{red|blue}}' --size 32 --steps 1 --seed 7 {quick}")
    run(f"--from a.png -o full.{suffix} {quick}")
    run(f"--from full.{suffix} -o again.png {quick}")
    assert (pixels("again.png") == pixels("a.png")).all()
    run(f"--from a.png -o bare.{suffix} --no-metadata {quick}")
    with Image.open(f"bare.{suffix}") as bare:
        assert bare.format == suffix.upper() and not bare.getexif() and not getattr(bare, "text", None)
    assert abs(pixels(f"bare.{suffix}") - pixels("a.png")).mean() < 20


def test_from_repeats_an_extended_variation(run, quick):
    Image.new("RGB", (48, 32), "red").save("paint.png")
    settings = (
        "--image paint.png --extend 'Left=16 top:8' --variation-seed 5 --variation-strength 0.5 --seed 7"
    )
    settings += " --guidance-rescale 0.7 --sampler 'Euler Beta' --size 32 --steps 2"
    result = run(f"house.png -o out.png --count 2 {settings} {quick}")
    assert result.stdout.splitlines()[1] == "out-2.png: 64x40, seed 7, variation seed 6"
    assert "note" not in run(f"--from out-2.png -o again.png {quick}").stderr
    assert abs(pixels("again.png") - pixels("out-2.png")).max() <= 1


def test_from_recalls_a_named_model_and_preset_and_notes_what_differs(run, tiny_model):
    Path("mine.toml").write_text(
        f"[models.Mine]\nbase = '{tiny_model}'\nnotice = 'Just a toy.'\nhint = 'Knows nothing.'\n"
        "[presets.pair]\ndefaults = { count = 2, size = 16, steps = 1 }"
    )
    first = run(f"house.png -o a.png --config mine.toml --model mine --preset pair --vae '{tiny_model}'")
    assert "note: Just a toy." in first.stderr and "note: Knows nothing." in first.stderr
    second = run("--from a-2.png -o b.png --config mine.toml")
    assert "had VAE 'tiny'; this one has 'none'" in second.stderr
    with Image.open("b.png") as image:
        assert "Model: mine, Preset: pair" in image.text["parameters"]


def test_from_takes_what_it_can_of_another_tools_picture(run, quick):
    info = PngInfo()
    info.add_text("parameters", "a fox\nSteps: 2, Sampler: Heun\x1b[2J, Seed: 5, Size: 32x16, Model: dream")
    Image.new("L", (8, 8)).save("theirs.png", pnginfo=info)
    result = run(f"house.png --from theirs.png -o a.png {quick}")
    assert result.stdout == "a.png: 32x16, seed 5\n"
    assert result.stderr.splitlines()[:2] == [
        r"note: Not taken from the picture: sampler: Heun\x1b[2J.",
        "note: The earlier picture had Model 'dream'; this one has 'tiny'.",
    ]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("absent.png -o a.png", "cannot read absent.png"),
        ("'\x1b[2J.png' -o a.png", r"cannot read \x1b[2J.png"),
        ("-o a.png", "name a scribble"),
        ("house.png -o a.png --steps 101", "steps should be from 1 to 100"),
        ("house.png -o a.png --prompt '(a:500)'", "the limit is 100"),
        ("house.png -o a.gif", "end the name in .png, .jpg or .webp"),
        ("house.png -o house.png", "would overwrite the scribble"),
        ("house.png -o a.png --save-control a.png", "would overwrite the picture"),
        ("house.png -o house.png/a.png", "cannot write house.png/a.png"),
        (f"house.png -o {'a' * 300}.png", "too long"),
        ("--from house.png -o a.png", "carries no generation parameters"),
    ],
    ids=lambda text: text[:40],
)
def test_bad_input_is_refused_in_one_line_before_a_model_is_loaded(run, monkeypatch, line, message):
    monkeypatch.setattr(Engine, "load", lambda *_, **__: pytest.fail("a model was loaded"))
    result = run(line)
    assert_refused(result, message)
    assert len(result.output.splitlines()) == 1


def test_a_wrong_flag_value_is_one_line_too(run):
    assert_refused(run("house.png -o a.png --kernels maybe"), "--kernels", status=2)


def test_the_default_model_is_not_replaced_when_it_cannot_be_had(run, hub):
    hub.refusal = (403, "")
    assert_refused(run("house.png -o a.png"), "status 403. --model mini")


@pytest.mark.parametrize(
    ("fault", "message", "status"),
    [(KeyboardInterrupt(), "interrupted", 130), (OSError(5, "I/O error", "cache"), "cache: I/O error", 1)],
)
def test_ctrl_c_and_system_errors_leave_no_file(run, quick, monkeypatch, fault, message, status):
    def fail(*arguments, **options):
        raise fault

    monkeypatch.setattr(Engine, "generate", fail)
    assert_refused(run(f"house.png -o new/a.png {quick}"), message, status)


def test_help_has_a_flag_for_every_field_and_imports_no_torch():
    command = [sys.executable, "-X", "importtime", "-m", "sdfast", "generate", "--help"]
    result = subprocess.run(
        command, capture_output=True, text=True, check=True, cwd=Path(__file__).parents[1]
    )
    flags = [name.replace("_", "-").replace("controls", "control") for name in Request.model_fields]
    assert all(f"--{flag} " in result.stdout for flag in flags[1:])
    assert not {"torch", "gradio"} & set(result.stderr.split())


def test_from_finds_the_other_pictures_again_or_names_the_one_that_is_missing(run, quick, tiny_model):
    Image.new("RGB", (101, 67), "red").save("paint.png")
    Image.linear_gradient("L").resize((101, 67)).save("part.png")
    settings = "--image paint.png --mask part.png --denoise 0.5 --size 32 --steps 2"
    assert run(f"house.png -o out.png {settings} {quick}").stdout.startswith("out.png: 101x67")
    assert "Denoising strength: 0.5" in Image.open("out.png").text["parameters"]
    assert "note" not in run(f"--from out.png -o again.png {quick}").stderr
    assert (pixels("again.png") == pixels("out.png")).all()
    assert "would overwrite the image" in run(f"--from out.png -o paint.png {quick}").stderr

    os.rename("paint.png", "moved.png")
    Image.new("RGB", (101, 67), "blue").save("paint.png")
    refused = run(f"--from out.png -o other.png {quick}")
    assert refused.exit_code == 1 and "the image paint.png, which is missing or has changed" in refused.stderr

    control = f"--control {shlex.quote(f'model={tiny_model},map=paint.png,strength=0.5')}"
    assert run(f"--from out.png --image moved.png {control} -o two.png {quick}").exit_code == 0
    assert (pixels("two.png") != pixels("out.png")).any()
    assert "model=tiny,map=paint.png,strength=0.5" in run(f"--from two.png -o other.png {quick}").stderr
    assert str(tiny_model.parent) not in Image.open("two.png").text["parameters"]
