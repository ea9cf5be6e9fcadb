"""Strips, the low-memory mode, and caps on a card's memory."""

import gc
import math
import os
import subprocess
import sys
from contextlib import contextmanager

import numpy as np
import pytest
import torch

from sdfast import Engine, Request, memory
from sdfast.backends import create_backend, offloading, strips
from sdfast.backends.pytorch import TorchBackend
from sdfast.errors import OutOfMemory
from sdfast.memory import MARGIN, Needs, Plan, plan_memory
from sdfast.models.random.weights import random_taesd
from sdfast.networks import vae
from sdfast.readers.pipeline import read
from sdfast.sampling.loop import Denoiser


@pytest.mark.parametrize("kind", [vae.Encoder, vae.Decoder, vae.TinyEncoder, vae.TinyDecoder])
def test_strips_give_what_the_whole_image_gives(make_pipe, monkeypatch, kind):
    model = random_taesd("cpu", torch.float32, "cpu") if issubclass(kind, vae.TinyCoder) else make_pipe().vae
    encodes = "Encoder" in kind.__name__
    coder = (reading := read(model.encoder if encodes else model.decoder)).pack(
        reading.weights(model.device), TorchBackend(), "exact"
    )
    x = torch.randn((1, 56, 16, 3) if encodes else (1, 7, 2, 4), generator=torch.Generator().manual_seed(0))
    x += torch.linspace(-2, 2, x.shape[1])[:, None, None]  # so that no strip's statistics are the image's
    monkeypatch.setattr(strips, "STRIP_ELEMENTS", 3000)
    with torch.no_grad():
        whole, by_strips = (
            coder.forward(ops, x) for ops in (TorchBackend(), strips.Strips(TorchBackend(), x.device))
        )
    assert (by_strips - whole).abs().max() < 1e-3 * whole.std()


def test_a_decoder_that_runs_out_of_memory_goes_by_strips_and_says_so(make_pipe, scribble, monkeypatch):
    engine, request = Engine(make_pipe()), Request(scribble=scribble, size=32, steps=1, seed=1)
    expected, forward = engine.generate(request).images, vae.Decoder.forward

    def short_of_memory(decoder, ops, x):
        if not isinstance(ops, strips.Strips):
            raise torch.OutOfMemoryError
        return forward(decoder, ops, x)

    monkeypatch.setattr(vae.Decoder, "forward", short_of_memory)
    monkeypatch.setattr(strips, "STRIP_ELEMENTS", 8000)
    result = engine.generate(request)
    assert abs(np.array(result.images, int) - np.array(expected, int)).max() <= 1
    assert ["in strips" in notice for notice in result.notices] == [True]


GIB = 1 << 30
JOB = Needs(images=8, step=GIB // 4, coding=GIB, denoiser=3 * GIB, vae=GIB // 4, encoders=GIB, idle=4 * GIB)


@pytest.mark.parametrize(
    ("gibibytes", "plan"),
    [
        (13, Plan(8)),
        (9, Plan(8, idle_stays=False)),
        (7.25, Plan(8, "direct", idle_stays=False)),
        (6.5, Plan(4, "direct", idle_stays=False)),
        (5.25, Plan(1, "alone", idle_stays=False)),
        (4.75, Plan(2, "direct", encoders_stay=False, idle_stays=False)),
        (3.75, Plan(1, "strips", encoders_stay=False, idle_stays=False)),
        (2, Plan(1, "alone", 0.75 * GIB, encoders_stay=False, idle_stays=False)),
        (0, Plan(0, "strips", 0, encoders_stay=False, idle_stays=False)),
    ],
)
def test_a_smaller_budget_gives_up_what_costs_least_time_first(gibibytes, plan):
    assert plan_memory(JOB, MARGIN + int(gibibytes * GIB)) == plan


def test_the_plan_needs_no_error_and_its_notice_ends_with_the_shortage(make_pipe, scribble, monkeypatch):
    engine, request = Engine(make_pipe()), Request(scribble=scribble, size=64, steps=1, seed=1, count=3)
    expected, batches, start = engine.generate(request).images, [], Denoiser.start
    monkeypatch.setattr(
        Denoiser, "start", lambda *given: batches.append(len(given[1].specs)) or start(*given)
    )
    with monkeypatch.context() as short:
        short.setattr(memory, "measure", lambda *_: memory.Budget(MARGIN + 1_000_000, 0))
        result = engine.generate(request)
        assert abs(np.array(result.images, int) - np.array(expected, int)).max() <= 1
        assert batches == [1, 1, 1] and ["in strips" in notice for notice in result.notices] == [True]
        short.setattr(memory, "measure", lambda *_: memory.Budget(1000, 0))
        with pytest.raises(OutOfMemory, match="at 64x64"):
            engine.generate(request)
    assert not engine.generate(request).notices and batches[3:] == [3]


@pytest.mark.gpu
def test_offloading_goes_on_unpinned_where_pinning_is_refused(make_pipe, monkeypatch):
    unet, ops = (
        make_pipe("cuda", torch.float16).unet,
        create_backend(None, torch.device("cuda", 0), torch.float16),
    )
    reading, inputs = (
        read(unet),
        [torch.randn(shape).to(unet.device, unet.dtype) for shape in [(1, 8, 8, 4), (1, 128), (1, 77, 32)]],
    )
    whole, pinned = (
        reading.pack(reading.weights(unet.device), ops, "exact", room=room, pin=True)
        for room in (math.inf, 0)
    )
    monkeypatch.setattr(offloading, "_pin", lambda *_: False)
    unpinned = reading.pack(reading.weights(unet.device), ops, "exact", room=0, pin=True)
    assert pinned.capturable and not unpinned.capturable and unpinned.conv_in.weight.is_cpu
    expected = whole.forward(whole.ops, *inputs)
    assert all(torch.equal(each.forward(each.ops, *inputs), expected) for each in (pinned, unpinned))


@contextmanager
def capped(gibibytes):
    gc.collect()
    torch.cuda.empty_cache()
    allowed = torch.cuda.memory_reserved() + gibibytes * 2**30
    torch.cuda.set_per_process_memory_fraction(allowed / torch.cuda.mem_get_info()[1])
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


def difference(result, expected):
    return abs(np.array(result.images[0], int) - np.array(expected, int)).mean()


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("cap", "size", "low_memory", "in_strips"),
    [
        (5, 768, False, False),
        (5, 1024, False, False),
        (8, 2048, False, True),
        (3, 512, True, False),
        (1.5, 512, True, False),
    ],
)
def test_a_small_card_gives_stocks_picture_on_our_kernels(scribble, cap, size, low_memory, in_strips):
    request = Request(scribble=scribble, prompt="a house", steps=3, seed=1, size=size)
    expected = Engine.load("sd15-random").generate(request, kernels=False).images[0]
    with capped(cap):
        engine = Engine.load("sd15-random", low_memory=low_memory)
        result = engine.generate(request)
        assert difference(result, expected) < 1
        assert engine.backend.routes() and len(result.notices) == len(engine.model.notices) + in_strips
        if cap == 3:  # stock's offloading needs nearly as much
            assert difference(engine.generate(request, kernels=False), expected) < 1
            assert difference(engine.generate(request), expected) < 1


@pytest.mark.gpu
def test_the_low_memory_mode_takes_a_reference_and_another_controlnet(tiny_model, tmp_path, scribble):
    config = tmp_path / "models.toml"
    config.write_text(
        '[models.tiny]\nbase = "random:tiny"\nip_adapter = "random:tiny"\nimage_encoder = "random:tiny"'
    )
    controls = [{"model": str(tiny_model / "controlnet"), "map": scribble}]
    request = Request(scribble=scribble, reference=scribble, controls=controls, size=64, steps=2, seed=1)
    engine = Engine.load("tiny", config=config, low_memory=True)
    first, stock, again = (engine.generate(request, kernels) for kernels in (True, False, True))
    assert first.images == again.images and difference(first, stock.images[0]) < 1
    assert difference(engine.generate(request.replace(reference=None)), first.images[0]) > 0


@pytest.mark.gpu
def test_pytorchs_other_allocator_gives_stocks_picture():
    """A process chooses its allocator once. This one, ComfyUI's usual, cannot list its segments."""
    program = """
import torch, sdfast
from sdfast.bench.compare import distance
assert torch.cuda.get_allocator_backend() == "cudaMallocAsync"
engine = sdfast.Engine.load("mini")
for seed, size in enumerate((256, 256, 320, 256)):
    request = sdfast.Request(scribble="assets/examples/cat.png", prompt="a red shape", seed=seed, size=size)
    ours, stock = (engine.generate(request, kernels).images for kernels in (True, False))
    assert engine.card.graphs and distance(ours, stock)[1] > 45
"""
    environment = os.environ | {"PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync"}
    subprocess.run([sys.executable, "-c", program], env=environment, check=True)
