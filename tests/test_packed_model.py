"""Who owns the weights and the graphs. A stand-in records on a CPU, and the same tests run on a GPU."""

import gc
import weakref

import numpy as np
import pytest
import torch
from loops import on_diffusers_loop
from peft import LoraConfig
from PIL import Image

import sdfast
from sdfast import Engine, Request
from sdfast.adapter.watch import Watch
from sdfast.backends.graphs import GraphCache
from sdfast.backends.operands import Conv, Linear


@pytest.fixture
def engine(place):
    return Engine(place.pipe())


@pytest.fixture
def base(scribble, place):
    size = 32 if place.device == "cpu" else 128  # norms of a single pixel would magnify fp16's rounding
    return Request(scribble=scribble, prompt="a house", seed=1, size=size, steps=2, guidance=3)


def graphs_of(engine):
    return engine._accelerator.graphs_for(engine._device)


def packed(engine):
    return engine._accelerator.packed_model(engine.pipe)


def error(images, references):
    """The root mean square, in levels."""
    return np.sqrt(np.square(np.array(images, float) - np.array(references, float)).mean())


def add_lora(network):
    torch.manual_seed(0)
    targets = ["to_q", "to_out.0", "proj", "conv1", "q_proj", "fc1"]
    network.add_adapter(LoraConfig(r=2, lora_alpha=1, target_modules=targets, init_lora_weights=False))


def layers_in(value):
    if isinstance(value, Linear | Conv):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from layers_in(item)
    elif type(value).__module__.startswith("sdfast.blocks"):
        yield from layers_in(list(vars(value).values()))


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
    assert engine.generate(base).images == expected and packed(engine) is model


def test_the_device_holds_each_weight_once_and_stock_keeps_its_bits(place, engine, base):
    add_lora(engine.pipe.unet)
    stock = engine.generate(base, kernels=False).images
    engine.generate(base)
    unet = packed(engine).denoiser.unet
    ours = [
        weight for layer in layers_in(unet) for weight in (layer.weight, layer.bypass) if weight is not None
    ]
    own = [weight for name, weight in engine.pipe.unet.named_parameters() if "lora_" not in name]
    assert not any(map(place.is_parked, ours))
    on_device = {weight.data_ptr(): weight.nbytes for weight in ours + own if not place.is_parked(weight)}
    assert sum(on_device.values()) < 1.01 * sum(weight.nbytes for weight in own)
    assert engine.generate(base, kernels=False).images == stock
    sdfast.restore(engine.pipe)
    assert not any(map(place.is_parked, own)) and all(weight.is_contiguous() for weight in own)


def fuse_lora(pipe):
    add_lora(pipe.unet)
    pipe.unet.fuse_lora()
    pipe.unet.unload_lora()


def load_state_dict(pipe):
    pipe.controlnet.load_state_dict({name: -value for name, value in pipe.controlnet.state_dict().items()})


def edit_matrices(network):
    for weight in network.parameters():
        if weight.ndim == 2:
            weight.data.mul_(0.5)  # the address and the version stay


def first_block(pipe):
    return pipe.unet.down_blocks[0].attentions[0].transformer_blocks[0]


EDITS = {
    "lora": lambda pipe: add_lora(pipe.unet),
    "fused-lora": fuse_lora,
    "state-dict": load_state_dict,
    "end-of-a-norm": lambda pipe: first_block(pipe).norm3.weight.data[20:].mul_(8),
    "end-of-a-bias": lambda pipe: first_block(pipe).ff.net[2].bias.data[20:].add_(3),
    "text-lora": lambda pipe: add_lora(pipe.text_encoder),
    "text-hook": lambda pipe: pipe.text_encoder.get_input_embeddings().register_forward_hook(
        lambda *io: -io[2]
    ),
    "unet-hook": lambda pipe: pipe.unet.register_forward_hook(lambda *io: (-io[2][0],)),
    "vae": lambda pipe: edit_matrices(pipe.vae),
}


@pytest.mark.parametrize("edit", EDITS)
def test_an_outside_edit_shows_in_the_next_picture(engine, base, edit):
    before = engine.generate(base).images
    EDITS[edit](engine.pipe)
    after, stock = (engine.generate(base, kernels).images for kernels in (True, False))
    assert error(after, stock) < 0.3 * error(before, stock)


@pytest.mark.parametrize(("steps", "unchecked"), [(2, 2), (7, 4)])
def test_edits_are_looked_for_once_and_with_work_queued(engine, base, monkeypatch, steps, unchecked):
    engine.generate(base)
    events, look = [], Watch.look
    monkeypatch.setattr(Watch, "look", lambda watch: events.append("look") or look(watch))
    engine.generate(base.replace(steps=steps), progress=lambda *_: events.append("step"))
    assert events == ["step"] * unchecked + ["look"] * 5 + ["step"] * (steps - unchecked)


def test_a_new_token_never_meets_the_old_embedding_table(engine, base):
    engine.generate(base)
    engine.pipe.load_textual_inversion({"<toy>": torch.linspace(-3, 3, 32)})
    request = base.replace(prompt="a <toy>")
    ours, stock = (engine.generate(request, kernels).images for kernels in (True, False))
    assert error(ours, stock) < 0.3 * error(engine.generate(base).images, stock)


def test_an_edited_text_encoder_is_not_recorded_as_the_old_one(engine, base):
    engine.generate(base)
    engine.pipe.text_encoder.get_input_embeddings().register_forward_hook(
        lambda *io: io[2] / float(io[2].max())  # which no graph can do
    )
    request = base.replace(guidance=1)
    ours, stock = (engine.generate(request, kernels).images for kernels in (True, False))
    assert error(ours, stock) < 0.3 * error(engine.generate(base).images, stock)


def test_a_change_makes_a_new_model_that_shares_the_rest_and_ends_the_old_graphs(engine, base):
    engine.generate(base)
    old = packed(engine)
    decoder, controlnet, unet = (
        old.decoder,
        old.denoiser.conditioners[0].network,
        weakref.ref(old.denoiser.unet),
    )
    del old
    add_lora(engine.pipe.unet)
    gc.disable()  # its memory must be free before the new one is packed, with no collection to wait for
    try:
        count, new = len(graphs_of(engine)), packed(engine)
        assert unet() is None and len(graphs_of(engine)) < count + 4
    finally:
        gc.enable()
    assert new.decoder is decoder and new.denoiser.conditioners[0].network is controlnet
    engine.generate(base)
    add_lora(engine.pipe.text_encoder)
    assert packed(engine) != new and packed(engine).denoiser is new.denoiser


def test_converting_the_pipeline_frees_what_was_packed(place, engine, base):
    expected = engine.generate(base).images
    engine.pipe.to(place.device)  # which converts nothing
    unet = weakref.ref(packed(engine).denoiser.unet)
    assert len(graphs_of(engine)) > 3
    dtype = engine.pipe.dtype
    engine.pipe.to("cpu", torch.float64)
    assert unet() is None and not any(map(len, engine._accelerator._graphs.values()))
    engine.pipe.to(place.device, dtype)
    assert engine.generate(base).images == expected


@pytest.mark.parametrize("part", ["unet", "controlnet", "vae"])
def test_the_fused_forwards_replay_and_notice_edits_at_once(place, scribble, part):
    def picture():
        options = {
            "num_inference_steps": 2,
            "guidance_scale": 3,
            "generator": torch.Generator().manual_seed(0),
        }
        return on_diffusers_loop(pipe)("a house", scribble.resize((32, 32)), **options).images

    pipe = sdfast.accelerate(place.pipe())
    graphs = pipe.unet.forward.tracker.accelerator.graphs_for(pipe.device)
    before = picture()
    assert picture() == before and graphs.recordings == 3
    edit_matrices(getattr(pipe, part))
    after = picture()
    sdfast.restore(pipe)
    stock = picture()
    assert error(after, stock) < 0.3 * error(before, stock)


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
