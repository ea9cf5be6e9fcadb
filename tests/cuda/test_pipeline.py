"""The full-size architecture on our kernels, against stock diffusers."""

import gc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from loops import on_diffusers_loop
from PIL import Image

import sdfast
from sdfast import Engine, Request
from sdfast.bench.check import step_errors
from sdfast.inputs.request import SAMPLERS
from sdfast.models import load_model
from sdfast.models.random.weights import random_pipeline

pytestmark = pytest.mark.gpu

SETTINGS = {
    "512x512": {},
    "520x776": {"size": "520x776"},
    "batch-3": {"count": 3},
    "guess-mode": {"guess_mode": True},
    "unguided": {"guidance": 1},
}
ROUTES = {
    "chosen": {},
    "forced": {"force": True},
    "sm80": {"backend": "cuda-sm80", "force": True},
    "sm75": {"backend": "cuda-sm75", "force": True},
}


@pytest.fixture(scope="module")
def model():
    yield load_model("sd15-random")
    gc.collect()


@pytest.fixture(scope="module", params=ROUTES)
def engine(model, request):
    yield (engine := Engine(model, **ROUTES[request.param]))
    engine.card.clear()


@pytest.fixture
def base(scribble):
    return Request(scribble=scribble, prompt="a house", seed=1, steps=20, sampler="ddim")


@pytest.fixture(scope="module")
def references(model):
    """Stock's pictures in float32 and in float16. They take seconds, so the routes share them."""
    wide = Engine(load_model("sd15-random").pipe.to("cuda", torch.float32), backend="torch")
    draw, known = wide.model.pipe.prepare_latents, {}
    # A generator gives other noise in another dtype.
    wide.model.pipe.prepare_latents = lambda *args: draw(*args[:4], torch.float16, *args[5:]).float()

    def pictures(name, engine, request):
        if name not in known:
            known[name] = [side.generate(request, kernels=False).images for side in (wide, engine)]
        return known[name]

    return pictures


def error(images, references):
    """The root mean square, in levels."""
    return np.sqrt(np.square(np.array(images, float) - np.array(references, float)).mean())


@pytest.mark.parametrize("name", SETTINGS)
def test_step_and_picture_are_within_twice_the_error_of_stock(engine, references, base, name):
    request = base.replace(**SETTINGS[name])
    step, result = step_errors(engine, request), engine.generate(request)
    exact, stock = references(name, engine, request)
    ours, theirs = error(result.images, exact), error(stock, exact)
    print(f"step {step.ours:.1e} against {step.stock:.1e}; picture {ours:.2f} against {theirs:.2f}")
    assert result.notices == engine.model.notices
    assert step.passed
    assert ours <= 2 * theirs < 0.2 * np.std(exact)


def test_no_setting_compiles_or_records_again_and_bits_repeat(engine, base):
    expected = engine.generate(base).images
    graphs, kernels = engine.card.graphs, engine.backend.device._modules
    before = graphs.recordings, len(kernels)
    changes = [{"sampler": sampler, "steps": 3 + index} for index, sampler in enumerate(SAMPLERS)]
    changes += [{"prompt": "two (red:1.3) turtles"}, {"guidance": 3}, {"strength": 0.3}, {"eta": 1}]
    changes += [{"guess_mode": True}, {"control_end": 0.5}, {"scribble": Image.new("L", (64, 64))}]
    for change in changes:
        assert error(engine.generate(base.replace(**change)).images, expected) > 1, change
    assert (graphs.recordings, len(kernels)) == before
    assert engine.generate(base).images == expected


def test_the_gpu_holds_one_copy_of_the_weights_until_stock_runs(base):
    def allocated():
        gc.collect()
        return torch.cuda.memory_allocated() - before

    before = 0
    before = allocated()
    engine = Engine.load("sd15-random")
    weights = engine.model.weight_bytes
    engine.generate(base.replace(steps=2))
    assert 0.9 * weights < allocated() < 1.12 * weights
    engine.generate(base.replace(steps=2), kernels=False)
    assert allocated() > 1.8 * weights
    del engine
    assert allocated() < 0.05 * weights  # the libraries' workspaces stay


def test_two_engines_draw_in_two_threads_what_they_draw_alone(make_pipe, base):
    engines = [Engine(make_pipe("cuda", torch.float16)) for _ in range(2)]
    requests = [base.replace(size=size, steps=4) for size in (64, 72, 96, 64, 72, 96)]

    def draw(engine):
        return [engine.generate(request).images for request in requests]

    with ThreadPoolExecutor(2) as threads:
        together = list(threads.map(draw, engines))
    assert together == [draw(engines[0])] * 2


def test_an_accelerated_network_can_leave_the_gpu(make_pipe):
    pipe = sdfast.accelerate(make_pipe("cuda", torch.float16))
    latents = torch.randn(1, 4, 8, 8, generator=torch.Generator().manual_seed(0)).half()
    with torch.no_grad():
        before = [pipe.vae.decoder(latents.cuda()) for _ in range(2)][-1].cpu()
        after = pipe.vae.decoder.cpu()(latents)
    assert (after - before).norm() < 0.02 * before.norm()


def test_an_accelerated_pipe_gives_the_stock_picture_and_restores_its_bits(base, loops):
    pipe = random_pipeline("sd15", "cuda", torch.float16)

    def picture(call=pipe, seed=1):
        generator = torch.Generator().manual_seed(seed)
        return call("a house", base.scribble, num_inference_steps=4, generator=generator).images

    stock, other = picture(), picture(seed=2)
    sdfast.accelerate(pipe)
    for call in (pipe, on_diffusers_loop(pipe)):
        assert 0 < error(picture(call), stock) < 0.05 * error(other, stock)
    assert loops == ["ours"] + ["theirs"] * 4
    sdfast.restore(pipe)
    assert picture() == stock


def test_fast_precision_strays_as_far_as_its_emulation_and_leaves_exact_as_it_was(engine, base):
    before, fast = engine.generate(base).images, base.replace(precision="fast")
    ours = step_errors(engine, fast).ours
    assert any(key.endswith("int8") for key in engine.backend.routes())
    emulated = step_errors(Engine.load("sd15-random", backend="torch"), fast).ours
    assert ours == pytest.approx(emulated, rel=0.25) and ours < 0.12
    assert engine.generate(base).images == before
