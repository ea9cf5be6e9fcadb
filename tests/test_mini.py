"""End to end on trained weights: pictures mean what the scribble and the prompt say."""

import shlex
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw
from safetensors.torch import load_file
from typer.testing import CliRunner

from sdfast import Engine, Request
from sdfast.cli.main import app
from tools.mini.marks import mark
from tools.mini.subjects import COLOURS, MATERIALS
from tools.mini.trials import make_trial
from tools.quality.measures import ssim

ASSETS = Path(__file__).parents[1] / "assets"
PLAIN = "a red shape on a blue background"
QUICK = {"steps": 4, "guidance": 1}  # a third of the defaults' work


def outline(*corners):
    """A polygon's scribble and its inside, made with none of the training's code."""
    scribble, inside = Image.new("L", (256, 256), 255), Image.new("1", (256, 256))
    ImageDraw.Draw(scribble).polygon(corners, outline=0, width=3)
    ImageDraw.Draw(inside).polygon(corners, fill=1)
    return scribble, np.array(inside)


LEFT = outline((20, 30), (120, 50), (110, 150), (30, 130))
RIGHT = outline((190, 100), (240, 230), (120, 230))
LARGE = outline((70, 30), (190, 30), (230, 128), (190, 226), (70, 226), (26, 128))


@pytest.fixture(scope="module")
def engine():
    return Engine.load("mini", device="cpu")


def draw(engine, scribble, prompt=PLAIN, seed=1, kernels=True, **settings):
    result = engine.generate(Request(scribble=scribble, prompt=prompt, seed=seed, **settings), kernels)
    assert not result.notices
    return np.array(result.images[0])


def test_unseen_outlines_are_filled_in_the_right_colours(engine):
    trials = [make_trial(number) for number in range(10)]
    marks = [mark(draw(engine, t.scribble, t.prompt, seed), t.inside) for seed, t in enumerate(trials)]
    assert np.median([m.overlap for m in marks]) >= 0.85
    assert sum(m.colours == t.colours for m, t in zip(marks, trials, strict=True)) >= 9


@pytest.mark.parametrize("kernels", [True, False])
def test_the_object_lands_where_it_was_drawn(engine, kernels):
    for scribble, inside in (LEFT, RIGHT):
        marks = mark(draw(engine, scribble, kernels=kernels, **QUICK), inside)
        assert marks.overlap > 0.9
        assert marks.colours == ("red", "blue")


@pytest.mark.parametrize("index", range(len(COLOURS)), ids=list(COLOURS))
def test_the_prompt_sets_both_colours(engine, index):
    scribble, inside = LARGE
    colour, backdrop = list(COLOURS)[index], list(COLOURS)[index - 3]
    picture = draw(engine, scribble, f"a {colour} shape on a {backdrop} background", **QUICK)
    assert mark(picture, inside).colours == (colour, backdrop)


@pytest.mark.parametrize(
    ("material", "fewest", "most"),
    [("matte", 0, 0), ("glossy", 1, 2), ("striped", 5, 10), ("dotted", 20, 45)],
)
def test_a_material_shows_as_so_many_pale_patches(engine, material, fewest, most):
    scribble, _ = LARGE
    picture = draw(engine, scribble, f"a {material} red shape on a black background", **QUICK)
    _, labels = cv2.connectedComponents((picture[..., 1] > 110).astype(np.uint8))
    areas = np.bincount(labels.ravel())[1:]
    assert fewest <= (areas > 30).sum() <= most


def test_wood_is_brown_unless_painted(engine):
    scribble, inside = LARGE
    for words, colour in (("wooden", "brown"), ("green wooden", "green")):
        picture = draw(engine, scribble, f"a {words} shape on a white background", **QUICK)
        assert mark(picture, inside).colours == (colour, "white")


@pytest.mark.parametrize(
    "prompt",
    [
        "A cute Red dragon, sitting proudly against a BLUE sky! Oil painting, 8k",
        "one of a hundred lovely pictures, " * 12 + PLAIN,
    ],
    ids=["chatty", "long"],
)
def test_other_words_do_no_harm(engine, prompt):
    scribble, inside = LARGE
    marks = mark(draw(engine, scribble, prompt, steps=4), inside)
    assert marks.overlap > 0.9
    assert marks.colours == ("red", "blue")


def test_strength_0_ignores_the_scribble(engine):
    first, second = (draw(engine, scribble, strength=0, **QUICK) for scribble, _ in (LEFT, RIGHT))
    assert np.array_equal(first, second)
    assert max(mark(first, inside).overlap for _, inside in (LEFT, RIGHT)) < 0.6


@pytest.mark.parametrize(
    "options",
    [
        pytest.param({"device": "cpu"}, id="cpu"),
        pytest.param({"device": "cuda"}, id="cuda", marks=pytest.mark.gpu),
        pytest.param({"device": "cuda", "force": True}, id="cuda-forced", marks=pytest.mark.gpu),
        pytest.param(
            {"device": "cuda", "backend": "cuda-sm80", "force": True}, id="sm80-forced", marks=pytest.mark.gpu
        ),
    ],
)
def test_kernels_on_and_off_agree(options):
    engine = Engine.load("mini", **options)
    for name, material in (("teapot", "glossy"), ("balloon", "striped")):
        job = ASSETS / "examples" / f"{name}.png", f"a {material} red shape on a blue background"
        psnr = cv2.PSNR(draw(engine, *job), draw(engine, *job, kernels=False))
        print(f"{name} on {engine.backend.name}: {psnr:.1f} dB")
        assert psnr >= 40
    assert engine.backend.name.startswith("cuda" if options["device"] == "cuda" else "torch")
    scribble, inside = LARGE
    assert mark(draw(engine, scribble, **QUICK), inside).overlap > 0.9


def test_the_folder_is_small_and_in_fp16():
    folder = ASSETS / "mini"
    assert sum(file.stat().st_size for file in folder.rglob("*") if file.is_file()) <= 16_000_000
    weights = [load_file(file) for file in folder.glob("*/*.safetensors")]
    assert [{tensor.dtype for tensor in network.values()} for network in weights] == [{torch.float16}] * 4


@pytest.fixture
def run(hub, tmp_path, monkeypatch):
    """Runs a command beside sketches/left.png, while the hub refuses everything."""
    hub.refusal = (403, "")
    (tmp_path / "sketches").mkdir()
    LEFT[0].save(tmp_path / "sketches" / "left.png")
    monkeypatch.chdir(tmp_path)
    return lambda line: CliRunner().invoke(app, shlex.split(line), catch_exceptions=False)


def test_the_command_draws_offline_and_lists_what_mini_knows(run):
    result = run(f"generate sketches/left.png -o out.png --model mini --seed 1 --steps 4 --prompt '{PLAIN}'")
    assert result.exit_code == 0
    assert all(word in result.stderr for word in (*COLOURS, *MATERIALS))
    with Image.open("out.png") as picture:
        assert mark(np.array(picture), LEFT[1]).overlap > 0.9


@pytest.mark.parametrize(
    "line",
    [
        "generate sketches/left.png -o out.png",
        "generate sketches/left.png -o out.png --preset live",
        "batch sketches -o out --prompt cat",
        "doctor",
        "bench",
        "profile",
    ],
)
def test_commands_name_mini_and_never_substitute_it(run, line):
    result = run(line)
    error = result.stderr.splitlines()[-1]
    assert result.exit_code == 1
    assert error.startswith("error: cannot download") and "status 403" in error and "--model mini" in error
    assert list(Path().rglob("*.png")) == [Path("sketches/left.png")]


def test_fast_precision_keeps_the_picture(engine):
    request = Request(scribble=LARGE[0], prompt="a yellow striped shape on a green background", seed=1)
    exact, fast = (engine.generate(request.replace(precision=name)).images[0] for name in ("exact", "fast"))
    assert 0.95 < ssim(exact, fast) < 1
