import random

import pytest
from PIL import Image

from sdfast import Request, SdfastError
from sdfast.inputs.files.writing import check_writable
from sdfast.inputs.parameters.png import (
    format_parameters,
    parse_parameters,
    png_info,
    read_parameters,
)
from sdfast.inputs.parameters.saving import save_picture
from sdfast.inputs.request import FILE_FIELDS, SAMPLERS, SCHEDULES

# As version 1 was first written. Later releases must read it unchanged.
SAMPLE = (
    "a turtle, best quality\n"
    "Negative prompt: lowres\n"
    "Steps: 12, Sampler: DPM++ 2M Karras, CFG scale: 7.5, Seed: 43, Size: 768x512, Model: sd15, "
    'LoRAs: "ink:0.5", RNG: CPU, Eta DDIM: 0.25, ControlNet 0: "Model: scribble, Weight: 1.2, '
    'Guidance Start: 0.1, Guidance End: 0.9, Control Mode: ControlNet is more important", '
    "Requested size: 512, Ink: photo, Added prompt: best quality, sdfast: 1"
)
SAMPLE_REQUEST = Request(
    scribble="a.png",
    prompt="a turtle",
    added_prompt="best quality",
    negative_prompt="lowres",
    seed=43,
    size=512,
    steps=12,
    guidance=7.5,
    strength=1.2,
    guess_mode=True,
    eta=0.25,
    sampler="dpmpp-2m-karras",
    control_start=0.1,
    control_end=0.9,
    ink="photo",
)


def test_the_format_is_stable_and_describes_one_image_of_a_batch():
    labels = {"Model": "sd15", "LoRAs": "ink:0.5", "ControlNet": "scribble"}
    assert (
        format_parameters(SAMPLE_REQUEST.replace(seed=41, count=3), (768, 512), labels, 2)
        == SAMPLE[:-1] + "2"
    )
    fields, recorded = parse_parameters(SAMPLE)
    assert fields.keys() == Request.model_fields.keys() - {
        *FILE_FIELDS,
        "denoise",
        "extend",
        "reference_strength",
        "legacy_pictures",
    }
    assert dict(Request(scribble="a.png", **fields)) == dict(SAMPLE_REQUEST)
    assert labels.items() <= recorded.items()


def test_any_request_comes_back_exactly_from_a_png(tmp_path):
    generator, image = random.Random(0), Image.new("L", (8, 8))
    pieces = [
        *'a, :"\\\n\r\t\0\u00e9\u732b\u2028\U0001f422',
        ", ",
        " # ",
        "{a|b}",
        "\nNegative prompt: ",
        "\nSteps: 3, Seed: 1",
    ]
    for _ in range(300):
        texts = ["".join(generator.choices(pieces, k=generator.randrange(5))) for _ in range(3)]
        request = Request(
            scribble="a.png",
            **dict(zip(("prompt", "added_prompt", "negative_prompt"), texts, strict=True)),
            **{
                name: generator.random()
                for name in ("guidance", "guidance_rescale", "strength", "eta", "control_start")
            },
            seed=generator.randrange(2**64),
            size=generator.choice([9, (8, 8), (9, 10)]),
            sampler=(sampler := generator.choice(SAMPLERS)),
            schedule=generator.choice(SCHEDULES[sampler]),
            **generator.choice(
                [{}, {"variation_seed": generator.randrange(2**64), "variation_strength": 0.3}]
            ),
            clip_skip=generator.choice([None, 1, 2]),
            guess_mode=generator.random() < 0.5,
        )
        image.save(tmp_path / "p.png", pnginfo=png_info(request, image, {"Model": texts[0]}))
        assert dict(Request(scribble="a.png", **read_parameters(tmp_path / "p.png")[0])) == dict(request)


def test_automatic1111s_own_text_is_understood():
    fields, recorded = parse_parameters(
        "a cat,\nsleeping\nSteps: 25, Sampler: DPM++ 2M, Schedule type: Karras, CFG scale: 7, Seed: 5, "
        'Size: 512x768, Model hash: 6ce0161689, Model: dream, Lora hashes: "a: 1, b: 2", Version: v1.10.1'
    )
    request = Request(scribble="a.png", **fields)
    assert (request.full_prompt, request.negative_prompt) == ("a cat,\nsleeping", "")
    assert (request.sampler, request.size, request.seed) == ("dpmpp-2m-karras", (512, 768), 5)
    assert recorded["Model"] == "dream"


@pytest.mark.parametrize(("text", "cause"), [("a cat", "do not end in"), ("Steps: 1, sdfast: 3", "newer")])
def test_other_text_is_refused(text, cause):
    with pytest.raises(SdfastError, match=cause):
        parse_parameters(text)


def test_a_folder_that_denies_writing_is_asked_once(tmp_path, monkeypatch):
    asked = []

    def deny(path, *_):
        asked.append(path)
        raise PermissionError(13, "Access is denied")

    with monkeypatch.context() as denied, pytest.raises(SdfastError, match="Access is denied"):
        denied.setattr("os.open", deny)
        check_writable(tmp_path / "p.png")
    assert len(asked) == 1


def test_a_failed_write_keeps_the_old_file_and_leaves_no_other(tmp_path, monkeypatch):
    def full_disk(descriptor):
        raise OSError(28, "No space left on device")

    (tmp_path / "p.png").write_text("old")
    monkeypatch.setattr("os.fsync", full_disk)
    with pytest.raises(SdfastError, match=r"cannot write .*p.png: No space left"):
        save_picture(Image.new("L", (8, 8)), tmp_path / "p.png", {})
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]
