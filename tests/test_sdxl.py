"""SDXL against diffusers' own pipelines, at a small width."""

import copy
import json

import numpy as np
import pytest
import torch
from diffusers import StableDiffusionXLControlNetImg2ImgPipeline
from loops import on_diffusers_loop
from peft import LoraConfig

from sdfast import Engine, Request, accelerate, restore, status
from sdfast.adapter.tracker import tracker_of
from sdfast.bench.check import step_errors
from sdfast.models.pipeline import make_pipeline
from sdfast.models.random.weights import random_pipeline, random_union
from sdfast.sampling.stock import StockStages


@pytest.fixture(scope="module")
def engine(make_sdxl_pipe):
    return Engine(make_sdxl_pipe())


@pytest.fixture(scope="module")
def untouched(make_sdxl_pipe):
    return make_sdxl_pipe()


@pytest.fixture
def base(scribble):
    return Request(
        scribble=scribble, prompt="a house!!", seed=3, size="64x72", steps=2, sampler="ddim", guidance=5
    )


def distance(first, second):
    return np.abs(np.array(first, dtype=int) - np.array(second, dtype=int)).max()


def call(pipe, request, **options):
    """The picture that someone who uses diffusers would ask for."""
    return pipe(
        prompt=request.full_prompt,
        negative_prompt=request.negative_prompt or None,
        num_inference_steps=request.steps,
        guidance_scale=request.guidance,
        guess_mode=request.guess_mode,
        generator=torch.Generator().manual_seed(request.seed),
        **options,
    ).images


@pytest.mark.parametrize(
    "settings", [{}, {"negative_prompt": ""}, {"guidance": 1, "clip_skip": 3}, {"guess_mode": True}], ids=str
)
def test_both_sides_give_the_picture_of_diffusers(engine, untouched, base, settings):
    request = base.replace(**settings)
    fused, stock = engine.generate(request), engine.generate(request, kernels=False)
    expected = call(untouched, request, image=fused.control, clip_skip=request.clip_skip and 1)
    assert not fused.notices
    assert distance(stock.images, expected) == 0
    assert distance(fused.images, expected) <= 1


def test_long_and_weighted_requests_share_a_batch(engine, base):
    long = base.replace(prompt="a (red:1.4) house, " * 20)
    requests = [long.replace(count=2), long.replace(negative_prompt="", guidance=3)]
    for request, result in zip(requests, engine.run(list(map(engine.prepare, requests))), strict=True):
        assert distance(result.images, engine.generate(request, kernels=False).images) <= 1


def test_weights_reach_both_encoders_and_the_first_chunk_is_pooled(engine, base):
    def encode(prompt):
        prompts = engine.model.read_prompts(base.replace(prompt=prompt, added_prompt=""))
        return StockStages(engine.model.pipe, engine.model.device).encode_prompts(prompts, None)

    plain, long = encode("a red house"), encode("a (red:1.5) house BREAK a tree")
    assert long.tokens.shape == (2, 154, 96)
    assert torch.equal(long.pooled, plain.pooled)
    gains = (long.tokens[1, :77] / plain.tokens[1]).split([32, 64], dim=-1)
    assert [round(float(gain.max() / gain.min()), 2) for gain in gains] == [1.5, 1.5]


def test_the_random_model_has_the_real_sizes():
    pipe = random_pipeline("sdxl", "meta", torch.float16)
    names = ("unet", "controlnet", "text_encoder", "text_encoder_2", "vae")
    sizes = [getattr(pipe, name).num_parameters() for name in names]
    assert sizes == [2_567_463_684, 1_251_014_160, 123_060_480, 694_659_840, 83_653_863]


def with_union(pipe, modes):
    union = random_union("tiny-sdxl", pipe.device, pipe.dtype, pipe.device, modes)
    return make_pipeline(pipe.components | {"controlnet": union})


def test_a_union_controlnet_reads_a_scribble_in_a_graph(make_sdxl_pipe, place, base):
    dtype = torch.float16 if place.device == "cuda" else torch.float32
    pipe = with_union(make_sdxl_pipe(place.device, dtype), 6)
    engine = Engine(copy.deepcopy(pipe))
    request, tolerance = base.replace(count=2, strength=0.8), 1 if dtype == torch.float32 else 8
    options = {"control_image": engine.prepare(request).control, "controlnet_conditioning_scale": 0.8}
    scribbled, depth = (call(pipe, request, control_mode=mode, **options) for mode in (2, 1))
    fused = engine.generate(request)
    assert not fused.notices
    assert distance(fused.images[:1], scribbled) <= tolerance < distance(depth, scribbled)
    guessing = request.replace(guess_mode=True)
    assert distance(*(engine.generate(guessing, kernels).images for kernels in (True, False))) <= tolerance


@pytest.mark.parametrize("use", ["plain", "union", "two modes"])
def test_accelerate_covers_the_pipelines_and_a_lora_scale(make_sdxl_pipe, base, scribble, use):
    pipe, options = make_sdxl_pipe(), {"image": scribble.resize((64, 64))}
    if use != "plain":
        pipe, maps = with_union(pipe, 8), [options.pop("image"), scribble.rotate(90).resize((64, 64))]
        count = 1 + (use == "two modes")
        options = {"control_image": maps[:count], "control_mode": [2, 7][:count]}
        options["controlnet_conditioning_scale"] = [0.8, 0.4][:count]
    with torch.random.fork_rng():
        torch.manual_seed(0)
        pipe.unet.add_adapter(LoraConfig(r=2, target_modules=["to_v"], init_lora_weights=False))
    options["cross_attention_kwargs"] = {"scale": 0.5}
    expected = call(pipe, base, **options)
    assert distance(call(accelerate(pipe), base, **options), expected) <= 1
    assert not tracker_of(pipe.unet).accelerator.logged


def test_doctor_judges_a_union_controlnet_against_float32(make_sdxl_pipe, base):
    errors = step_errors(Engine(with_union(make_sdxl_pipe(dtype=torch.float16), 6)), base.replace(guidance=1))
    assert 3e-4 < errors.stock < 3e-2 and errors.passed


def test_a_vaes_latent_moments_count_both_ways(make_sdxl_pipe, base, scribble):
    pipe, image = make_sdxl_pipe(), scribble.resize((64, 72))
    pipe.vae.register_to_config(latents_mean=[0.5, -9, 3, 0], latents_std=[1, 2, 0.5, 3])
    request = base.replace(image=image, denoise=0.5, guidance=1)
    control = Engine(pipe).prepare(request).control
    stock = StableDiffusionXLControlNetImg2ImgPipeline(**pipe.components, add_watermarker=False)
    expected = call(
        stock, request, image=image, control_image=control, strength=0.5, controlnet_conditioning_scale=1.0
    )
    assert distance(Engine(pipe).generate(request).images, expected) <= 1


def with_an_overflowing_vae(pipe):
    """Its residual streams are a hundred thousand times as large, which its norms undo."""
    pipe.vae.register_to_config(force_upcast=True)
    for name, weight in pipe.vae.named_parameters():
        writes = any(layer in name for layer in ("conv_in", "conv1", "conv2", "to_out"))
        if writes or (name.endswith("bias") and ("shortcut" in name or "samplers" in name)):
            weight.mul_(1e5)
    assert all(weight.isfinite().all() for weight in pipe.vae.parameters())
    return pipe


def test_an_overflowing_vae_is_rescaled_and_keeps_its_graphs(make_sdxl_pipe, place, base):
    pipe = with_an_overflowing_vae(make_sdxl_pipe(place.device, torch.float16))
    request, engine = base.replace(size=64, steps=1, guidance=1), Engine(copy.deepcopy(pipe))
    control = engine.prepare(request).control
    pixels = torch.rand(1, 3, 32, 32, generator=torch.Generator().manual_seed(0)).to(place.device) * 2 - 1
    with torch.no_grad():
        assert pipe.vae.encoder(pixels.half()).isnan().all()
        exact = pipe.vae.float().encoder(pixels)
        assert pipe.vae.half().decoder(exact[:, :4].half()).isnan().all()
    with pytest.warns(FutureWarning, match="upcast_vae"):
        expected = call(pipe, request, image=control)

    fused = engine.generate(request)
    decoder = tracker_of(accelerate(pipe).vae.decoder).network()
    assert distance(engine.generate(request, kernels=False).images, expected) == 0
    assert distance(fused.images, expected) <= 3
    for loop in (pipe, on_diffusers_loop(pipe)):
        assert distance(call(loop, request, image=control), expected) <= 3
    with torch.no_grad():
        assert (pipe.vae.encoder(pixels.half()) - exact).abs().max() < 0.02
    assert tracker_of(pipe.vae.decoder).network() is decoder
    assert not fused.notices and not status(pipe).stock

    assert (pipe.vae.encoder(pixels.half()) - exact).abs().max() < 0.02  # with gradients, on stock code
    assert json.loads(pipe.vae.to_json_string())["force_upcast"] is True
    assert restore(pipe).vae.config.force_upcast is True


def test_rescaling_keeps_a_norms_eps_in_proportion(make_sdxl_pipe):
    pipe = make_sdxl_pipe(dtype=torch.float16)
    pipe.vae.register_to_config(force_upcast=True)
    latents = torch.randn(1, 4, 2, 2, generator=torch.Generator().manual_seed(0)).half() / 4
    with torch.no_grad():
        stock = pipe.vae.decoder(latents)
        assert (accelerate(pipe).vae.decoder(latents) - stock).abs().max() < 0.01
