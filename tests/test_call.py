"""`pipe(...)` after `accelerate`: an ordinary call runs on our loop, and any other on diffusers'."""

import copy
import inspect
import logging
import pickle

import diffusers
import numpy as np
import pytest
import torch
from loops import stock
from PIL import Image
from test_pipelines import convert, seeded

import sdfast
from sdfast.adapter.tracker import tracker_of
from sdfast.errors import KernelError
from sdfast.sampling.loop import Denoiser

PICTURE = Image.effect_mandelbrot((45, 64), (-2, -1.5, 1, 1.5), 20).convert("RGB")  # the pipeline resizes it
OTHER = PICTURE.rotate(180)
TEXT = torch.randn(2, 1, 77, 32, generator=torch.Generator().manual_seed(0))


def call(pipe, prompt="a (red:1.5) house", **options):
    """The output, and the generators' states afterwards."""
    generator = torch.Generator().manual_seed(0)
    shape = {"image": PICTURE} if hasattr(pipe, "controlnet") else {"width": 40, "height": 64}
    usual = {"num_inference_steps": 2, "guidance_scale": 3, "generator": generator, "output_type": "np"}
    return pipe(prompt, **usual | shape | options), generator.get_state()


def assert_stocks(pipe, **options):
    ours, state = call(pipe, **options)
    with stock():
        theirs, stock_state = call(pipe, **options)
    assert type(ours) is type(theirs) and torch.equal(state, stock_state)
    images, expected = (torch.as_tensor(output[0]).float().cpu() for output in (ours, theirs))
    tolerance = 1e-3 if pipe.device.type == "cpu" else 0.05
    assert (images - expected).abs().max() < tolerance * max(1, expected.abs().max())
    return images


@pytest.fixture(scope="module")
def pipe(make_pipe):
    return sdfast.accelerate(make_pipe())


def test_a_call_replays_its_graphs_and_runs_no_stock_layer(place, loops, monkeypatch):
    pipe = sdfast.accelerate(place.pipe())
    graphs = tracker_of(pipe.unet).accelerator.graphs(pipe.device)
    first, recordings = assert_stocks(pipe), graphs.recordings
    options = {"prompt": "a boat", "image": OTHER, "guidance_scale": 2, "num_inference_steps": 3}
    second = assert_stocks(pipe, **options)
    assert (first - second).abs().max() > 0.2
    for layer in (torch.nn.Embedding, torch.nn.GroupNorm):
        monkeypatch.delattr(layer, "forward")
    assert np.array_equal(call(pipe, **options)[0].images, second)
    assert loops == ["ours"] * 3 and graphs.recordings == recordings


ORDINARY = {
    "no-guidance": {"guidance_scale": 1, "negative_prompt": "a tree"},
    "batch": {
        "prompt": ["a house", "a boat"],
        "negative_prompt": ["snow", ""],
        "image": [PICTURE, OTHER],
        "num_images_per_prompt": 2,
    },
    "control": {"controlnet_conditioning_scale": 0.6, "control_guidance_end": 0.5, "guess_mode": True},
    "tensor-map": {"image": TEXT.view(-1)[:3840].view(1, 3, 32, 40).sigmoid(), "width": 48, "height": 64},
    "long-prompt": {"prompt": "a house " * 60},
    "embeddings": {"prompt": None, "prompt_embeds": TEXT[0], "negative_prompt_embeds": TEXT[1]},
    "latents": {"latents": TEXT.view(-1)[:160].view(1, 4, 8, 5), "output_type": "latent", "eta": 0.5},
    "defaults-spelled-out": {"callback_on_step_end": None, "return_dict": False, "output_type": "pt"},
}


@pytest.mark.parametrize("name", ORDINARY)
def test_an_ordinary_call_gives_stocks_result_on_our_loop(pipe, loops, name):
    assert_stocks(pipe, **ORDINARY[name])
    assert loops == ["ours"]


@pytest.mark.parametrize(
    ("name", "config", "options"),
    [
        ("PNDM", {"skip_prk_steps": True}, {}),
        ("DDIM", {"clip_sample": True}, {}),
        ("UniPCMultistep", {}, {"num_inference_steps": 3}),
        ("DPMSolverMultistep", {"algorithm_type": "sde-dpmsolver++"}, {"timesteps": [900, 300]}),
        ("EulerDiscrete", {}, {"sigmas": [9.0, 2.0, 0.0]}),
        ("EulerAncestralDiscrete", {}, {}),
        ("HeunDiscrete", {}, {}),
        ("LCM", {}, {}),
    ],
)
def test_the_pipelines_own_scheduler_steps(place, loops, name, config, options):
    pipe = sdfast.accelerate(place.pipe())
    pipe.scheduler = getattr(diffusers, f"{name}Scheduler").from_config(pipe.scheduler.config, **config)
    assert_stocks(pipe, **options)
    assert loops == ["ours"]


def test_no_controlnet_or_several(make_pipe, loops):
    pipe = make_pipe()
    nets = [pipe.controlnet, seeded(copy.deepcopy(pipe.controlnet), pipe)]
    several = sdfast.accelerate(convert(type(pipe), pipe, controlnet=nets))
    assert_stocks(several, image=[PICTURE, OTHER], control_guidance_start=[0.0, 0.5])
    assert_stocks(
        sdfast.accelerate(convert(diffusers.StableDiffusionPipeline, pipe)), width=None, height=None
    )
    assert loops == ["ours"] * 2


@pytest.mark.parametrize("controlled", [True, False])
def test_sdxl(make_sdxl_pipe, place, loops, controlled):
    pipe = make_sdxl_pipe(place.device, torch.float32 if place.device == "cpu" else torch.float16)
    if not controlled:
        parts = {name: part for name, part in pipe.components.items() if name != "controlnet"}
        pipe = diffusers.StableDiffusionXLPipeline(**parts, add_watermarker=False)
    sdfast.accelerate(pipe)
    zeros, empty = (assert_stocks(pipe, negative_prompt=negative) for negative in (None, ""))
    assert (zeros - empty).abs().max() > 0.05
    assert_stocks(pipe, prompt_2="a boat", clip_skip=1)
    assert loops == ["ours"] * 3


def test_pil_images_and_a_safety_checker(pipe, monkeypatch):
    ours = call(pipe, output_type="pil")[0]
    assert np.array_equal(ours.images, (call(pipe)[0].images * 255).round())
    assert ours.images[0].mode == "RGB" and ours.nsfw_content_detected is None
    monkeypatch.setattr(pipe, "run_safety_checker", lambda image, *_: (image * 0, [True]), raising=False)
    withheld = call(pipe, output_type="pil")[0]
    assert withheld.nsfw_content_detected == [True] and withheld.images[0].getbbox() is None


def halve(pipe, step, timestep, tensors):
    return {"latents": tensors["latents"] / 2}


def test_a_callback_sees_what_stock_shows_it_and_stays_on_our_loop(place, loops):
    def watch(pipe, step, timestep, tensors):
        seen.append((step, int(timestep), pipe.num_timesteps, list(tensors), tensors["latents"].shape))
        pipe._guidance_scale = 2
        tensors["latents"].mul_(0.5)  # in place, and not returned
        return {}

    seen, pipe = [], sdfast.accelerate(place.pipe())
    assert_stocks(pipe, callback_on_step_end=watch)
    assert seen[:2] == seen[2:] and loops == ["ours"]


def wrap_forward(pipe):
    forward = pipe.unet.forward
    pipe.unet.forward = lambda *arguments, **options: (-forward(*arguments, **options)[0],)


@pytest.mark.parametrize(
    ("change", "options", "reason"),
    [
        (
            None,
            {"callback_on_step_end": halve, "callback_on_step_end_tensor_inputs": ["latents", "image"]},
            "its callback reads more",
        ),
        (None, {"cross_attention_kwargs": {"scale": 0.5}}, "it passes cross_attention_kwargs"),
        (wrap_forward, {}, "UNet2DConditionModel is hooked"),
        (lambda pipe: pipe.controlnet.mid_block.resnets[0].register_forward_hook(print), {}, "some layers"),
    ],
)
def test_any_other_call_takes_diffusers_loop_and_says_why(make_pipe, loops, caplog, change, options, reason):
    pipe = sdfast.accelerate(make_pipe())
    if change:
        change(pipe)
    with caplog.at_level(logging.INFO, "sdfast"):
        assert_stocks(pipe, **options)
    assert loops == ["theirs"] * 2 and f"diffusers' loop: {reason}" in caplog.text


@pytest.mark.parametrize(
    "options",
    [
        {"image": None},
        {"prompt": None},
        {"negative_prompt": ["a", "b"]},
        {"prompt": ["a"], "negative_prompt": []},
        {"control_guidance_start": 1.0},
        {"generator": [torch.Generator()] * 2},
    ],
    ids=lambda options: "-".join(options),
)
def test_a_wrong_call_gets_diffusers_own_error(pipe, options):
    with pytest.raises((TypeError, ValueError)) as ours:
        call(pipe, **options)
    with stock(), pytest.raises(ours.type) as theirs:
        call(pipe, **options)
    assert str(ours.value) == str(theirs.value)


def test_an_interrupt_ends_the_loop_where_stocks_does(pipe, loops, monkeypatch):
    def interrupt(bar):
        pipe._interrupt = True

    whole = assert_stocks(pipe, num_inference_steps=3)
    monkeypatch.setattr(type(pipe.progress_bar(total=1)), "update", interrupt)
    assert (assert_stocks(pipe, num_inference_steps=3) - whole).abs().max() > 0.05 and loops == ["ours"] * 2


def test_kernels_that_fail_leave_the_same_picture_to_pytorch(make_pipe, monkeypatch, caplog):
    def fail(*arguments, **options):
        raise KernelError("no compiler")

    monkeypatch.setattr(Denoiser, "predict", fail)
    assert_stocks(sdfast.accelerate(make_pipe()))
    assert "no compiler" in caplog.text


def test_the_pipeline_passes_for_its_own_class_and_gets_it_back(make_pipe, loops):
    pipe = make_pipe()
    kind, signature, config = type(pipe), inspect.signature(pipe.__call__), pipe.to_json_string()
    sdfast.accelerate(pipe)
    assert isinstance(pipe, kind) and inspect.signature(pipe.__call__) == signature
    assert pipe.to_json_string() == config
    expected = call(pipe)[0].images
    for other in (copy.deepcopy(pipe), pickle.loads(pickle.dumps(pipe))):
        assert np.array_equal(call(other)[0].images, expected)
    assert loops == ["ours"] * 3 and type(sdfast.restore(pipe)) is kind
