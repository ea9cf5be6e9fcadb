"""Starting from an image, dabs and masks: against diffusers on random weights, and for meaning on mini."""

import diffusers
import numpy as np
import pytest
import torch
from packing import packed
from PIL import Image, ImageDraw

from sdfast import Engine, Request, SdfastError
from sdfast.inputs.parameters.png import format_parameters, parse_parameters
from sdfast.inputs.request import SAMPLERS
from sdfast.models.random.weights import random_taesd

RED, BLUE = (220, 30, 30), (30, 60, 220)


def drawn(mode, size, ground, *boxes):
    image = Image.new(mode, size, ground)
    for box, colour in boxes:
        ImageDraw.Draw(image).rectangle(box, colour)
    return image


def noise(width, height, channels=3):
    return Image.fromarray(np.random.default_rng(0).integers(0, 256, (height, width, channels), np.uint8))


def distance(first, second):
    return np.abs(np.array(first, dtype=int) - np.array(second, dtype=int)).max()


SIZE = (64, 64)  # at 32 the random UNet's last level has one pixel, whose norms magnify every rounding
IMAGE = noise(*SIZE)
DABS = drawn("RGBA", SIZE, 0, ((0, 0, 31, 31), RED))
MASK = drawn("L", SIZE, 0, ((16, 16, 47, 63), 255))
LINES = drawn("L", SIZE, 255, ((8, 28, 56, 30), 0))
BASE = Request(scribble=LINES, image=IMAGE, denoise=0.6, prompt="a house", seed=3, size=64, steps=4)


@pytest.fixture(scope="module")
def engines(make_pipe, make_sdxl_pipe):
    return {"sd15": Engine(make_pipe()), "sdxl": Engine(make_sdxl_pipe())}


@pytest.fixture(scope="module")
def mini():
    return Engine.load("mini", device="cpu")


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        *(("sd15", {"sampler": sampler, "image": DABS, "mask": MASK}) for sampler in SAMPLERS[1::2]),
        *(("sd15", {"sampler": sampler, "mask": MASK}) for sampler in SAMPLERS[::2]),
        ("sd15", {"eta": 1, "count": 2, "control_end": 0.7}),
        ("sd15", {"image": DABS, "steps": 1, "guess_mode": True}),
        ("sd15", {"scribble": None, "denoise": 0.1, "guidance": 1}),
        ("sd15", {"scribble": None, "mask": MASK, "denoise": 1, "sampler": "euler-a", "count": 2}),
        ("sdxl", {"size": "80x64"}),
        ("sdxl", {"mask": MASK, "sampler": "euler-a"}),
        ("sdxl", {"scribble": None, "image": DABS, "sampler": "dpmpp-2m-sde"}),
    ],
)
def test_kernels_give_the_stock_picture(engines, family, settings):
    engine, request, steps = engines[family], BASE.replace(**settings), ([], [])
    ours, stock = (
        engine.generate(request, kernels, lambda *step, seen=seen: seen.append(step))
        for kernels, seen in zip((True, False), steps, strict=True)
    )
    assert not ours.notices
    assert distance(ours.images, stock.images) <= 1
    assert steps[0] == steps[1] and steps[0][-1] == (len(steps[0]),) * 2


@pytest.mark.parametrize("task", ["Img2Img", "Inpaint"])
def test_it_is_the_picture_of_diffusers_own_pipeline(engines, make_pipe, task):
    mask = {"mask_image": MASK} if task == "Inpaint" else {}
    result = engines["sd15"].generate(BASE.replace(mask=mask.get("mask_image"), eta=0.5))
    pipe = getattr(diffusers, f"StableDiffusionControlNet{task}Pipeline").from_pipe(make_pipe())
    (expected,) = pipe(
        BASE.full_prompt,
        image=IMAGE,
        control_image=result.control,
        strength=BASE.denoise,
        negative_prompt=BASE.negative_prompt,
        num_inference_steps=BASE.steps,
        guidance_scale=BASE.guidance,
        eta=0.5,
        controlnet_conditioning_scale=1.0,
        generator=torch.Generator().manual_seed(BASE.seed),
        **mask,
    ).images
    box = (24, 24, 40, 64) if mask else (0, 0, *SIZE)  # within the soft edge
    assert distance(result.images[0].crop(box), expected.crop(box)) <= 1


def test_different_paintings_share_a_batch_and_a_graph(place):
    pipe = place.pipe()
    pipe.vae = random_taesd(pipe.device, pipe.dtype, pipe.device)
    engine, base = Engine(pipe), BASE.replace(mask=MASK, sampler="lcm", steps=4, guidance=1)
    requests = [base, base.replace(image=IMAGE.rotate(90), mask=MASK.rotate(90))]
    for _ in range(2):
        engine.run([engine.prepare(base)] * 2)
    graphs = engine.card.graphs
    recordings, together = graphs.recordings, engine.run(list(map(engine.prepare, requests)))
    assert graphs.recordings == recordings
    for request, result in zip(requests, together, strict=True):
        assert distance(result.images, engine.generate(request, kernels=False).images) <= (
            1 if place.device == "cpu" else 8
        )


def test_a_vae_that_stock_upcasts_gives_its_picture_and_stays_packed(make_sdxl_pipe):
    pipe = make_sdxl_pipe(dtype=torch.float16)
    pipe.vae.register_to_config(force_upcast=True)
    engine, request = Engine(pipe), BASE.replace(size=32, steps=20, denoise=0.05, guidance=1)
    ours, before = engine.generate(request).images, packed(engine)
    assert np.abs(np.array(ours, int) - engine.generate(request, kernels=False).images).mean() < 2
    assert packed(engine) == before


def test_denoise_runs_from_keeping_the_image_to_ignoring_it(engines):
    def picture(**settings):
        return engines["sd15"].generate(BASE.replace(steps=2, **settings)).images

    assert picture(denoise=0) == picture(denoise=0, mask=MASK) == [IMAGE]
    assert picture(denoise=1) == picture(image=Image.new("RGBA", SIZE)) == picture(image=None)


@pytest.mark.parametrize("channels", [3, 4])
def test_a_small_part_of_a_large_picture_is_worked_alone_and_the_rest_stays(engines, channels):
    image, mask = noise(2501, 303, channels), Image.new("L", (2501, 303))
    ImageDraw.Draw(mask).ellipse((2400, 100, 2440, 150), 255)
    image.paste(image.convert("RGB"), mask=mask)  # what is see-through there would be filled
    request = BASE.replace(image=image, mask=mask, steps=2)
    job = engines["sd15"].prepare(request)
    (result,) = engines["sd15"].run([job])
    assert job.size == (64, 64) and result.control.size == image.size
    change = np.abs(np.array(result.images[0], int) - np.array(image, int))[..., :3].max(axis=-1)
    outside = np.array(mask) == 0
    assert (np.array(result.images[0])[outside] == np.array(image)[outside]).all()
    assert 0 < change[100, 2415:2426].mean() < change[120:130, 2415:2426].mean() / 4


def test_the_size_only_caps_the_work_on_a_region(mini):
    def worked_at(box, size):
        mask = drawn("L", (1024, 1024), 0, (box, 255))
        return mini.prepare(Request(image=Image.new("RGB", mask.size), mask=mask, size=size)).size

    assert worked_at((10, 10, 40, 40), 1024) == (256, 256)
    assert worked_at((0, 0, 399, 399), 1024) == (512, 512)
    assert worked_at((0, 0, 399, 399), 256) == (256, 256)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"image": None, "mask": MASK}, "a mask needs the image"),
        ({"mask": Image.new("L", SIZE, 10)}, "the mask marks nothing"),
        ({"image": None, "extend": 8}, "extend needs the image"),
        ({"extend": "left=8,up=8"}, "extend should be pixels for every side"),
        ({"image": noise(16000, 8), "extend": 2000}, "more than 64 million pixels"),
        ({"mask": Image.new("L", (64, 16), 255)}, "the mask is 64x16 and the image 64x64"),
        ({"image": noise(64, 32), "size": 2048}, "64x32 image at size 2048 gives 4096x2048"),
        ({"image": "lost.png"}, "cannot read lost.png"),
    ],
)
def test_bad_input_is_named(engines, settings, message):
    with pytest.raises(SdfastError, match=message):
        engines["sd15"].prepare(BASE.replace(**settings))


def test_mini_keeps_painted_colours_and_fills_in_the_rest(mini):
    size, shape, middle, corner = (128, 128), (32, 32, 96, 96), (52, 52, 76, 76), (0, 0, 16, 16)
    outline = Image.new("L", size, 255)
    ImageDraw.Draw(outline).rectangle(shape, outline=0, width=2)
    base = Request(scribble=outline, prompt="a matte shape on a green background", seed=1, size=128)

    def picture(kernels=True, **settings):
        return mini.generate(base.replace(**settings), kernels).images[0]

    def hues(image):
        return "".join("rgb"[np.array(image.crop(box)).mean((0, 1)).argmax()] for box in (middle, corner))

    painted = picture(image=drawn("RGB", size, BLUE, (shape, RED)), denoise=0.4, prompt="a matte shape")
    assert hues(painted) == "rb"
    for colour, expected in ((RED, "rg"), (BLUE, "bg")):
        assert (
            hues(picture(image=drawn("RGBA", size, 0, ((44, 44, 84, 84), colour)), denoise=0.4)) == expected
        )

    redo = {"image": painted, "mask": drawn("L", size, 0, ((24, 24, 104, 104), 255)), "denoise": 1}
    redo |= {"prompt": "a matte green shape on a blue background"}
    redone = picture(**redo)
    assert hues(redone) == "gb"
    assert distance(redone, picture(kernels=False, **redo)) <= 1

    enlarged = picture(scribble=None, image=painted.resize((64, 64)), denoise=0.3, prompt="a matte shape")
    assert np.abs(np.array(enlarged, int) - np.array(painted, int)).mean() < 10


def test_keep_colours_enlarges_a_picture_that_its_prompt_does_not_describe(scribble, tmp_path):
    engine, image = Engine.load("mini", device="cpu"), Image.new("RGB", (64, 64), "blue")
    image.paste("yellow", (32, 32, 64, 64))
    request = Request(scribble=scribble, image=image, prompt="a red shape", size=128, steps=4, seed=1)
    free, kept = (engine.generate(request.replace(keep_colours=keep)) for keep in (False, True))

    def distance(result):
        return np.abs(np.asarray(result.images[0].resize((16, 16)), int) - image.resize((16, 16))).mean()

    assert distance(kept) < 4 < 20 < distance(free)
    assert np.asarray(kept.images[0])[:56, :56, 2].std() > 1  # the model's detail, where the image is flat
    text = format_parameters(kept.request, (128, 128), {})
    assert Request(**parse_parameters(text)[0]).keep_colours
