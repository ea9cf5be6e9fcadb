"""Who owns the weights and the graphs. A stand-in records on a CPU, and the same tests run on a GPU."""

import gc
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file

from sdfast import Engine, Request, SdfastError
from sdfast.backends.graphs import GraphCache


@pytest.fixture
def engine(place):
    return Engine(place.pipe())


@pytest.fixture
def base(scribble, place):
    size = 32 if place.device == "cpu" else 128  # norms of a single pixel would magnify fp16's rounding
    return Request(scribble=scribble, prompt="a house", seed=1, size=size, steps=2, guidance=3)


def graphs_of(engine):
    return engine.card.graphs


def packed(engine):
    return {type(module).__name__: pack.network for module, pack in engine.card.packs.known.items()}


def error(images, references):
    """The root mean square, in levels."""
    return np.sqrt(np.square(np.array(images, float) - np.array(references, float)).mean())


def test_replays_give_stocks_picture_and_no_setting_records_again(engine, base):
    expected, model = engine.generate(base).images, packed(engine)
    engine.generate(base)
    recordings = graphs_of(engine).recordings
    changes = [{"prompt": "two (red:1.3) turtles"}, {"guidance": 9}, {"strength": 0.3}, {"seed": 2}]
    changes += [
        {"sampler": "euler-a", "steps": 3},
        {"guess_mode": True},
        {"scribble": Image.new("L", (32, 32))},
    ]
    for change in changes:
        ours, stock = (engine.generate(base.replace(**change), kernels).images for kernels in (True, False))
        assert error(ours, stock) < 0.3 * error(expected, stock), change
    assert graphs_of(engine).recordings == recordings > 0
    assert engine.generate(base).images == expected and packed(engine) == model


def test_new_loras_pack_only_their_networks_and_free_the_old_at_once(engine, base, tmp_path):
    layer = "unet.down_blocks.0.attentions.0.transformer_blocks.0.attn1.to_v"
    down, up = torch.linspace(-1, 1, 128).view(2, 2, 32)
    file = tmp_path / "lora.safetensors"
    save_file({f"{layer}.lora_A.weight": down.clone(), f"{layer}.lora_B.weight": up.T.contiguous()}, file)
    plain, old = engine.generate(base).images, packed(engine)
    unet, graphs = weakref.ref(old.pop("UNet2DConditionModel")), len(graphs_of(engine))
    gc.disable()  # a reference cycle would keep the old weights on the device beside the new
    try:
        engine.set_loras([str(file)])
        changed = engine.generate(base).images
        assert unet() is None and len(graphs_of(engine)) == graphs
    finally:
        gc.enable()
    assert old.items() <= packed(engine).items()
    assert error(changed, engine.generate(base, kernels=False).images) < 0.3 * error(changed, plain)
    save_file({f"{layer}.lora_A.weight": 0 * down, f"{layer}.lora_B.weight": up.T.contiguous()}, file)
    assert engine.generate(base).images == plain  # the file was rewritten under its name


def test_toggling_the_kernels_moves_and_packs_nothing(engine, base):
    def state():
        return packed(engine), graphs_of(engine).recordings, engine.model.pipe.unet.conv_in.weight.data_ptr()

    pictures, warm = [engine.generate(base, kernels).images for kernels in (True, False)], state()
    assert [engine.generate(base, kernels).images for kernels in (True, False)] == pictures
    assert state() == warm


@pytest.mark.gpu
@pytest.mark.parametrize("backend", [None, "torch"])
def test_the_gpu_holds_each_weight_once_and_the_files_hold_the_rest(tiny_model, tmp_path, scribble, backend):
    folder = tmp_path / "half"
    Engine.load(tiny_model).model.pipe.save_pretrained(folder)
    engine, request = Engine.load(folder, backend=backend), Request(scribble=scribble, size=64, steps=1)
    engine.generate(request)
    pipe, packs = engine.model.pipe, engine.card.packs.known
    assert all(
        weight.is_cpu for part in (pipe.unet, pipe.controlnet, pipe.vae) for weight in part.parameters()
    )
    assert 1 <= packs[pipe.unet].nbytes / sum(weight.nbytes for weight in pipe.unet.parameters()) < 1.3
    file = folder / "unet" / "diffusion_pytorch_model.safetensors"
    assert str(file) in Path("/proc/self/maps").read_text()
    file.write_bytes(file.read_bytes())
    with pytest.raises(SdfastError, match="overwritten while it was in use"):
        engine.generate(request, kernels=False)


def test_the_graph_cache_is_bounded(engine, base, monkeypatch):
    monkeypatch.setattr(GraphCache, "CAPACITY", 12)
    expected = engine.generate(base).images
    for size in (8, 16, 24):
        engine.generate(base.replace(size=size))
        assert 0 < len(graphs_of(engine)) <= 12
    assert engine.generate(base).images == expected


def test_two_engines_share_no_stream_or_graph(place, engine, base):
    other = Engine(place.pipe())
    assert engine.generate(base).images == other.generate(base).images
    ours, theirs = graphs_of(engine), graphs_of(other)
    ours.clear()
    assert len(theirs) > 3 and ours.recorder is not theirs.recorder
    if place.device == "cuda":
        assert (
            len({stream for each in (ours, theirs) for stream in (each.streams.main, each.streams.side)}) == 4
        )
