"""Variations, guidance rescale, prompts that switch, soft masks, extending and inpainting checkpoints."""

import diffusers
import numpy as np
import original_layout
import pytest
import torch
from PIL import Image, ImageFilter
from safetensors.torch import save_file
from test_painting import BASE, DABS, IMAGE, MASK, SIZE, distance, drawn

from sdfast import Engine, Request
from sdfast.models.random.weights import random_union
from sdfast.sampling.noise import vary

pytestmark = pytest.mark.filterwarnings("ignore:__array__:DeprecationWarning")  # diffusers, with NumPy 2

PLAIN = BASE.replace(image=None)
RAMP = Image.linear_gradient("L").resize(SIZE)
VARIED = {"variation_seed": 8, "variation_strength": 0.3}
SWITCHED = {"prompt": "a [red:blue:0.5] house", "negative_prompt": "[fog|]"}


def for_inpainting(pipe):
    old = pipe.unet.conv_in
    more = torch.randn(len(old.weight), 5, 3, 3, generator=torch.Generator().manual_seed(0)) / 8
    old.weight = torch.nn.Parameter(torch.cat([old.weight, more.to(old.weight)], dim=1), requires_grad=False)
    pipe.unet.register_to_config(in_channels=9)
    return pipe


@pytest.fixture(scope="module")
def engines(make_pipe, make_sdxl_pipe):
    union = for_inpainting(make_sdxl_pipe())
    union = diffusers.StableDiffusionXLControlNetUnionPipeline(
        **union.components | {"controlnet": random_union("tiny-sdxl", "cpu", torch.float32, "cpu")}
    )
    pipes = {
        "sd15": make_pipe(),
        "sdxl": make_sdxl_pipe(),
        "nine": for_inpainting(make_pipe()),
        "union": union,
    }
    return {name: Engine(pipe) for name, pipe in pipes.items()}


@pytest.fixture(scope="module")
def picture(engines):
    return lambda request=PLAIN, **settings: engines["sd15"].generate(request.replace(**settings)).images


@pytest.fixture(scope="module")
def mini():
    return Engine.load("mini", device="cpu")


@pytest.mark.parametrize(
    ("model", "settings"),
    [
        ("sd15", VARIED | {"count": 2, "sampler": "euler-a", "guidance_rescale": 0.7}),
        ("sd15", VARIED | SWITCHED | {"image": IMAGE, "guess_mode": True, "count": 2}),
        ("sd15", VARIED | {"image": DABS, "mask": RAMP, "sampler": "dpmpp-2m-sde", "schedule": "beta"}),
        ("sd15", {"image": IMAGE, "mask": RAMP, "sampler": "unipc", "denoise": 0.8}),
        ("sd15", {"image": IMAGE, "extend": "right=32", "scribble": None, "denoise": 0.1}),
        ("sdxl", SWITCHED | {"guidance_rescale": 1, "guess_mode": True}),
        ("sdxl", SWITCHED | VARIED | {"image": IMAGE, "mask": RAMP, "denoise": 1, "sampler": "euler"}),
        ("nine", {"count": 2}),
        ("nine", {"image": IMAGE, "mask": MASK, "sampler": "euler-a"}),
        ("union", SWITCHED | {"image": IMAGE, "extend": "top=32", "guidance": 1}),
    ],
)
def test_kernels_give_the_stock_picture(engines, model, settings):
    ours, stock = (engines[model].generate(PLAIN.replace(**settings), kernels) for kernels in (True, False))
    assert not ours.notices and distance(ours.images, stock.images) <= 1


@pytest.mark.parametrize("nine", [False, True], ids=["four channels", "nine"])
def test_new_values_of_each_share_a_batch_and_a_graph(place, nine):
    engine = Engine(for_inpainting(place.pipe()) if nine else place.pipe())
    base = BASE.replace(mask=RAMP, denoise=1, guidance=3, steps=3, sampler="euler", schedule="beta")
    requests = [base.replace(**VARIED, **SWITCHED), base.replace(mask=RAMP.rotate(90), guidance_rescale=0.7)]
    engine.run([engine.prepare(base)] * 2)
    recordings, together = engine.card.graphs.recordings, engine.run(list(map(engine.prepare, requests)))
    assert engine.card.graphs.recordings == recordings
    for request, result in zip(requests, together, strict=True):
        stock = engine.generate(request, kernels=False).images
        assert distance(result.images, stock) <= (1 if place.device == "cpu" else 8)


def test_a_variation_lies_between_the_two_seeds(picture):
    own, other = picture(steps=2), picture(steps=2, seed=8)
    near, far = (picture(steps=2, variation_seed=8, variation_strength=each) for each in (0.02, 1))
    assert 1 < distance(near, own) < distance(other, own) / 4 and distance(far, other) <= 1


def test_variations_keep_the_seed_and_count_their_own(engines):
    result = engines["sd15"].generate(PLAIN.replace(steps=1, count=2, variation_strength=0.5))
    second = result.request.alone(1)
    assert (second.seed, second.variation_seed) == (PLAIN.seed, result.request.variation_seed + 1)
    assert distance(engines["sd15"].generate(second).images, result.images[1:]) <= 1


def test_noise_turns_column_by_column_as_in_automatic1111():
    down, across = torch.tensor([[[2.0, 1], [0, 1]]]), torch.tensor([[[0, 1], [3.0, 1]]])
    expected = torch.tensor([[[2 * 3**0.5 / 2, 1], [3 / 2, 1]]])  # by 30 of 90 degrees, and not at all
    torch.testing.assert_close(vary(down, across, 1 / 3), expected)


def test_guidance_rescale_is_diffusers_own(engines, make_pipe):
    request = PLAIN.replace(scribble=None, guidance_rescale=0.7)
    (expected,) = diffusers.StableDiffusionPipeline.from_pipe(make_pipe())(
        request.full_prompt,
        *SIZE,
        num_inference_steps=request.steps,
        guidance_scale=request.guidance,
        negative_prompt=request.negative_prompt,
        guidance_rescale=0.7,
        generator=torch.Generator().manual_seed(request.seed),
    ).images
    assert distance(engines["sd15"].generate(request).images, [expected]) <= 1


def test_a_switch_is_diffusers_picture_with_its_prompt_replaced_halfway(engines, make_pipe):
    result, pipe = (
        engines["sd15"].generate(PLAIN.replace(prompt="[red:blue:0.5]", added_prompt="")),
        make_pipe(),
    )
    blue = torch.cat(pipe.encode_prompt("blue", "cpu", 1, True, PLAIN.negative_prompt)[::-1])
    (expected,) = pipe(
        "red",
        result.control,
        num_inference_steps=4,
        guidance_scale=PLAIN.guidance,
        negative_prompt=PLAIN.negative_prompt,
        generator=torch.Generator().manual_seed(PLAIN.seed),
        callback_on_step_end=lambda pipe, step, *_: {"prompt_embeds": blue} if step == 1 else {},
    ).images
    assert distance(result.images, [expected]) <= 1


def test_a_switch_counts_the_steps_that_run(picture):
    assert (
        picture(BASE, prompt="[red:blue:0.5]")
        == picture(BASE, prompt="[red|blue]")
        != picture(BASE, prompt="blue")
    )


def test_each_image_makes_its_own_choice_whatever_its_length(engines, picture):
    options = ["a red house", "a blue house BREAK at dusk"]
    request = PLAIN.replace(prompt=f"{{{'|'.join(options)}}} # AND no more", seed=6, count=3, steps=1)
    result, chosen = engines["sd15"].generate(request), set()
    for index, image in enumerate(result.images):
        alone = request.alone(index)
        (choice,) = (each for each in options if distance(picture(alone, prompt=each), [image]) <= 1)
        chosen.add(choice)
    assert len(chosen) == 2 and not result.notices
    assert "AND does not combine" in engines["sd15"].prepare(PLAIN.replace(prompt="a AND b")).notices[0]


def test_an_even_grey_is_white_at_a_lower_denoise(picture):
    grey = MASK.point(lambda level: level * 0.4)
    assert picture(BASE, mask=grey, denoise=1, steps=5) == picture(BASE, mask=MASK, denoise=0.4, steps=5)


@pytest.mark.parametrize("steps", [1, 4, 20])
def test_each_low_denoise_frees_dabs_for_longer_than_the_step_that_does_nothing(engines, steps):
    jobs = [
        engines["sd15"].prepare(BASE.replace(image=DABS, steps=steps, denoise=n / 100)) for n in range(1, 21)
    ]
    assert (np.diff([1, *(job.sampling.steps - job.sampling.holds[0] for job in jobs)]) > 0).all()


def test_a_darker_grey_is_let_go_later(engines):
    bands = Image.fromarray(np.uint8([[0, 51, 153, 255]])).resize(SIZE, Image.Resampling.NEAREST)
    job = engines["sd15"].prepare(BASE.replace(mask=bands, steps=10, denoise=0.5))
    assert job.sampling.first == 5 and (job.first.held[:, ::2] == [5, 4, 2, 0]).all()


def test_an_inpainting_checkpoint_reads_what_diffusers_gives_it(make_pipe):
    pipe, read = for_inpainting(make_pipe()), []
    pipe.vae.quant_conv.bias[4:] = -100  # no variance, since diffusers samples what we take the mean of
    engine, request = Engine(pipe), BASE.replace(mask=MASK, scribble=None)
    with pipe.unet.conv_in.register_forward_pre_hook(lambda _, inputs: read.append(inputs[0])):
        engine.generate(request, kernels=False)
        diffusers.StableDiffusionInpaintPipeline.from_pipe(pipe)(
            "",
            IMAGE,
            MASK,
            None,
            *SIZE,
            strength=0.6,
            num_inference_steps=4,
            generator=torch.Generator().manual_seed(3),
        )
    torch.testing.assert_close(read[0], read[2], atol=1e-4, rtol=0)


@pytest.mark.parametrize("layout", ["folder", "file"])
def test_an_inpainting_checkpoint_loads(engines, make_pipe, hub, tmp_path, layout):
    pipe, source = (
        for_inpainting(make_pipe()),
        tmp_path / ("model" if layout == "folder" else "model.safetensors"),
    )
    if layout == "folder":
        diffusers.StableDiffusionInpaintPipeline.from_pipe(pipe).save_pretrained(source)
    else:
        save_file(original_layout.checkpoint(pipe), source)
    request = BASE.replace(mask=MASK, steps=2)
    loaded = Engine.load(source, device="cpu").generate(request).images
    assert distance(loaded, engines["nine"].generate(request).images) <= 1


def test_a_scribble_stays_over_the_picture_that_is_extended(engines):
    request = BASE.replace(extend="left=32")
    control = engines["sd15"].prepare(request).control
    assert control.size == (96, 64) and control.crop((32, 0, 96, 64)) == engines["sd15"].prepare(BASE).control
    assert engines["sd15"].prepare(request.replace(scribble=control, ink="light")).control == control


SCENE = Request(prompt="a matte red shape on a blue background", seed=1, size=128)


def change(image, original):
    return np.abs(np.array(image, int) - np.array(original, int)).mean(axis=-1)


def test_mini_redoes_more_where_the_mask_is_lighter(mini):
    image, mask = Image.new("RGB", (128, 128), (30, 160, 60)), Image.linear_gradient("L").resize((128, 128))
    (result,) = mini.generate(SCENE.replace(image=image, mask=mask, denoise=1, guidance=5)).images
    rows = change(result, image)[:, :16].mean(axis=1)
    assert rows[:12].max() == 0 < rows[20] < rows[40] < rows[80] and abs(np.diff(rows)).max() < rows[80] / 10


@pytest.mark.parametrize("sampler", ["dpmpp-2m", "ddim"])
@pytest.mark.parametrize("ground", [0, "blue"], ids=["dabs", "whole"])
def test_on_mini_a_lower_denoise_holds_the_paint_more(mini, sampler, ground):
    box, paint = (16, 16, 48, 48), drawn("RGBA", SIZE, ground, ((0, 0, 55, 55), "green"))
    paint.paste(IMAGE.crop(box).filter(ImageFilter.BLUR), box)
    request = SCENE.replace(image=paint, size=64, steps=4, sampler=sampler)
    held, *others = (
        mini.generate(request.replace(denoise=each)).images[0].crop(box)
        for each in (0.01, 0.05, 0.1, 0.15, 0.2)
    )
    changes = [change(each, held).mean() for each in others]
    assert 0 < changes[0] < changes[1] < changes[2] < changes[3]


def test_mini_extends_a_picture_with_no_hard_edge(mini):
    (image,) = mini.generate(
        SCENE.replace(scribble=drawn("L", (128, 128), 255, ((44, 44, 84, 84), 0)))
    ).images
    image = image.point(lambda level: level * 0.85)  # the model's own blue is 30 levels lighter
    (result,) = mini.generate(SCENE.replace(image=image, extend={"left": 30, "bottom": 41})).images
    assert (result.size, result.mode) == ((158, 169), "RGB")
    assert result.crop((46, 0, 158, 112)) == image.crop((16, 0, 128, 112))
    pixels = np.array(result, int)
    across, down = pixels[:30, :60].mean(0), pixels[100:, 128:].mean(1)  # through the background
    assert max(abs(np.diff(line, axis=0)).max() for line in (across, down)) < 6
