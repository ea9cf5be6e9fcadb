from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from PIL import Image

from sdfast import Cancelled, Engine, Request, SdfastError, accelerate
from sdfast.inputs.request import SAMPLERS
from sdfast.sampling.loop import Denoiser
from sdfast.sampling.schedule import Sampling, make_schedule, noise_schedule


@pytest.fixture(scope="module")
def engine(make_pipe):
    return Engine(make_pipe())


@pytest.fixture
def base(scribble):
    return Request(scribble=scribble, prompt="a house", seed=3, size=64, steps=4)


def distance(first, second):
    """The largest difference between two lists of pictures, in levels."""
    return np.abs(np.array(first, dtype=int) - np.array(second, dtype=int)).max()


@pytest.mark.parametrize(
    "settings",
    [
        *({"sampler": sampler} for sampler in SAMPLERS),
        {"eta": 0.7, "count": 2},
        {"guess_mode": True, "strength": 1.5},
        {"guess_mode": True, "guidance": 1},
        {"guidance": 0, "strength": 1},
        {"control_start": 0.25, "control_end": 0.75},
        {"size": "72x104", "count": 3},
        {"size": 8, "steps": 1},
        {"prompt": "a (red:1.4) house, " * 30},
    ],
    ids=lambda settings: str(settings)[:50],
)
def test_kernels_give_the_stock_picture(engine, base, settings):
    request = base.replace(**settings)
    fused, stock = engine.generate(request), engine.generate(request, kernels=False)
    assert not fused.notices
    assert distance(fused.images, stock.images) <= 1


def test_kernels_off_is_the_untouched_pipeline(engine, make_pipe, base):
    engine.generate(base)
    result = engine.generate(base, kernels=False)
    expected = make_pipe()(
        base.full_prompt,
        result.control,
        negative_prompt=base.negative_prompt,
        num_inference_steps=base.steps,
        guidance_scale=base.guidance,
        generator=torch.Generator().manual_seed(base.seed),
    )
    assert distance(result.images, expected.images) == 0


@pytest.mark.parametrize(
    "change",
    [
        {"prompt": "two turtles"},
        {"negative_prompt": ""},
        {"scribble": Image.new("L", (64, 64))},
        {"seed": 4},
        {"guidance": 3},
        {"strength": 0.3},
        {"guess_mode": True},
        {"eta": 1},
        {"control_end": 0.5},
    ],
    ids=lambda change: next(iter(change)),
)
def test_every_setting_moves_the_picture(engine, base, change):
    assert distance(engine.generate(base).images, engine.generate(base.replace(**change)).images) > 3


def test_an_image_of_a_batch_is_reproduced_by_its_seed(engine, base):
    request = base.replace(sampler="euler-a")
    third = engine.generate(request.replace(count=3)).images[2:]
    assert distance(third, engine.generate(request.replace(seed=base.seed + 2)).images) <= 1


def test_different_requests_share_a_batch(engine, base):
    requests = [base, base.replace(prompt="a cat", count=2, guidance=4, guess_mode=True, strength=0.5)]
    together = engine.run([engine.prepare(request) for request in requests])
    for request, result in zip(requests, together, strict=True):
        assert distance(result.images, engine.generate(request, kernels=False).images) <= 1


@pytest.mark.parametrize("sampler", SAMPLERS)
def test_awkward_step_counts_have_a_schedule(engine, sampler):
    for steps in (1, 2, 9, 27, 37, 51, 100):
        schedule = make_schedule(noise_schedule(engine.model.pipe.scheduler), Sampling(sampler, steps, 1.0))
        assert schedule.weights.shape == (steps + 1, schedule.draws + steps)
        assert schedule.weights.isfinite().all()
        future = schedule.weights[:, schedule.draws :].triu()
        assert future.abs().max() < 1e-4


def test_concurrent_requests_each_get_their_own_picture(engine, base):
    requests = [(base.replace(seed=seed, sampler="lcm", steps=2), seed % 2 == 0) for seed in range(4)]
    alone = [engine.generate(*request).images for request in requests]
    with ThreadPoolExecutor(4) as pool:
        together = [result.images for result in pool.map(lambda request: engine.generate(*request), requests)]
    assert distance(alone, together) == 0


@pytest.mark.parametrize("kernels", [True, False])
def test_progress_can_cancel_and_the_engine_goes_on(engine, base, kernels):
    expected, seen = engine.generate(base, kernels).images, []

    def progress(done, total):
        seen.append((done, total))
        if done == 2:
            raise Cancelled

    with pytest.raises(Cancelled):
        engine.generate(base.replace(sampler="unipc"), kernels, progress)
    assert seen == [(1, 4), (2, 4)]
    assert distance(engine.generate(base, kernels).images, expected) == 0


def test_out_of_memory_splits_the_batch_and_spares_later_jobs(engine, base, monkeypatch):
    expected = engine.generate(base.replace(count=3)).images
    denoise, room = Denoiser.start, [1]

    def cramped(self, batch, *arguments):
        if len(batch.specs) > room[0]:
            raise torch.OutOfMemoryError
        return denoise(self, batch, *arguments)

    monkeypatch.setattr(Denoiser, "start", cramped)
    assert distance(engine.generate(base.replace(count=3)).images, expected) <= 1
    room[0] = 0
    with pytest.raises(SdfastError, match="out of memory at 64x64"):
        engine.generate(base)
    room[0] = 1
    assert distance(engine.generate(base).images, expected[:1]) <= 1


@pytest.mark.parametrize("kernels", [True, False])
def test_an_overflowing_vae_decodes_again_in_float32(make_pipe, base, kernels):
    pictures = []
    for dtype in (torch.float32, torch.float16):
        pipe = make_pipe(dtype=dtype)
        pipe.vae.post_quant_conv.weight.data *= 100
        pipe.vae.decoder.conv_in.weight.data *= 1e5
        result = Engine(pipe).generate(base.replace(size=16, steps=1), kernels)
        pictures.append(result.images)
    assert "float32" in result.notices[0]
    assert distance(*pictures) <= 3


def test_the_safety_checker_says_what_it_withheld(make_pipe, base):
    from transformers import CLIPImageProcessor

    class SecondIsUnsafe(torch.nn.Linear):
        device, dtype = torch.device("cpu"), torch.float32

        def forward(self, images, clip_input):
            return images, [False, True]

    pipe = make_pipe()
    vars(pipe).update(safety_checker=SecondIsUnsafe(1, 1), feature_extractor=CLIPImageProcessor())
    result = Engine(pipe).generate(base.replace(count=2, steps=1))
    assert [image.getbbox() is None for image in result.images] == [False, True]
    assert "withheld 1 of 2" in result.notices[0] and result.withheld == (1,)
    engine = Engine(pipe)
    safe, unsafe = engine.run([engine.prepare(base.replace(steps=1)) for _ in range(2)])
    assert (safe.withheld, safe.notices, unsafe.withheld) == ((), [], (0,))


def test_result_reports_stages_seed_and_a_blank_sketch(engine):
    result = engine.generate(Request(scribble=Image.new("L", (90, 60), 255), size=32, steps=1))
    assert list(result.timings) == ["inputs", "prompt", "denoise", "decode"]
    assert result.request.seed >= 0
    assert result.images[0].size == result.control.size == (48, 32)
    assert "blank" in result.notices[0]


def test_a_pipeline_that_the_loop_cannot_serve_falls_back_and_says_so(make_pipe, base):
    plain, pipe = Engine(make_pipe()).generate(base).images, make_pipe()
    pipe.enable_freeu(0.9, 0.2, 1.5, 1.6)
    engine = Engine(pipe)
    result = engine.generate(base)
    assert any("FreeU" in notice for notice in result.notices)
    assert distance(result.images, plain) > 3
    assert distance(result.images, engine.generate(base, kernels=False).images) <= 1


def test_a_prediction_type_set_after_loading_holds(engine, make_pipe, base):
    pipe, request = make_pipe(), base.replace(steps=2)
    pipe.scheduler.register_to_config(prediction_type="v_prediction")
    options = {
        "negative_prompt": base.negative_prompt,
        "guidance_scale": base.guidance,
        "num_inference_steps": 2,
    }
    usual = engine.generate(request)
    expected = pipe(
        base.full_prompt, usual.control, generator=torch.Generator().manual_seed(base.seed), **options
    ).images
    assert distance(Engine(pipe).generate(request).images, expected) <= 1 < distance(usual.images, expected)


def test_a_pipeline_that_was_accelerated_or_offloaded_is_taken_over_as_stock(engine, make_pipe, base):
    request, offloaded = base.replace(steps=1), make_pipe()
    offloaded.enable_model_cpu_offload(device="cpu")
    for pipe in (accelerate(make_pipe()), offloaded):
        other = Engine(pipe)
        for kernels in (True, False):
            result = other.generate(request, kernels)
            assert result.images == engine.generate(request, kernels).images and not result.notices
