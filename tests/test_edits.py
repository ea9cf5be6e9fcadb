"""Whatever its owner does to an accelerated pipeline, the next call gives stock's picture."""

import weakref

import pytest
import torch
from loops import on_diffusers_loop
from peft import LoraConfig
from test_call import OTHER, PICTURE, assert_stocks, call

import sdfast
from sdfast.adapter.watch import Watch
from sdfast.backends import create_backend


def add_lora(network):
    torch.manual_seed(0)
    targets = ["to_q", "to_out.0", "proj", "conv1", "q_proj", "fc1"]
    network.add_adapter(LoraConfig(r=2, lora_alpha=1, target_modules=targets, init_lora_weights=False))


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
    "end-of-a-matrix": lambda pipe: first_block(pipe).ff.net[0].proj.weight.data[8:].mul_(-2),
    "replaced-weight": lambda pipe: setattr(
        pipe.unet.conv_in, "weight", torch.nn.Parameter(-pipe.unet.conv_in.weight)
    ),
    "eps": lambda pipe: setattr(first_block(pipe).norm3, "eps", 100.0),
    "text-lora": lambda pipe: add_lora(pipe.text_encoder),
    "text-hook": lambda pipe: pipe.text_encoder.get_input_embeddings().register_forward_hook(
        lambda *io: -io[2]
    ),
    "unet-hook": lambda pipe: pipe.unet.register_forward_hook(lambda *io: (-io[2][0],)),
    "vae": lambda pipe: edit_matrices(pipe.vae),
}


@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_shows_in_the_next_call(place, edit):
    pipe = sdfast.accelerate(place.pipe())
    before = torch.from_numpy(call(pipe)[0].images)
    EDITS[edit](pipe)
    assert (assert_stocks(pipe) - before).abs().max() > 0.01


@pytest.mark.parametrize("part", ["unet", "controlnet", "vae"])
def test_the_fused_forwards_replay_and_notice_edits_at_once(place, part):
    pipe = sdfast.accelerate(place.pipe())
    graphs = pipe.unet.forward.tracker.accelerator.graphs(pipe.device)
    before, again = (call(on_diffusers_loop(pipe), image=PICTURE)[0].images for _ in range(2))
    assert (before == again).all() and graphs.recordings == 3
    edit_matrices(getattr(pipe, part))
    after = call(on_diffusers_loop(pipe), image=PICTURE)[0].images
    expected = call(sdfast.restore(pipe))[0].images
    assert abs(after - expected).mean() < 0.3 * abs(before - expected).mean()


CALLBACKS = {
    "weights": (EDITS["end-of-a-matrix"], {}, {}),
    "guess-mode": (EDITS["state-dict"], {}, {"guess_mode": True, "control_guidance_end": 0.7}),
    "hook": (EDITS["unet-hook"], {}, {"prompt": ["a", "b"], "image": [PICTURE, OTHER]}),
    "text": (lambda pipe: None, {"prompt_embeds": torch.linspace(-2, 2, 2 * 77 * 32).view(2, 77, 32)}, {}),
}


@pytest.mark.parametrize("name", CALLBACKS)
def test_a_callback_that_changes_the_pipeline_gives_stocks_picture(make_pipe, loops, name):
    edit, returned, options = CALLBACKS[name]

    def callback(pipe, step, timestep, tensors):
        if step == 0:
            edit(pipe)
        return tensors | returned

    options = options | {"num_inference_steps": 3}
    plain = call(make_pipe(), **options)[0].images
    ours, expected = (
        call(pipe, callback_on_step_end=callback, **options)[0].images
        for pipe in (sdfast.accelerate(make_pipe()), make_pipe())
    )
    assert abs(ours - expected).max() < 1e-3 < 0.01 < abs(plain - expected).max()
    assert loops == ["ours", "theirs", "theirs"]


def test_sdxl_goes_on_after_such_a_callback(make_sdxl_pipe):
    def callback(pipe, step, timestep, tensors):
        pipe.unet.conv_out.weight.data.neg_()
        return tensors

    pipes = sdfast.accelerate(make_sdxl_pipe()), make_sdxl_pipe()
    ours, expected = (call(pipe, callback_on_step_end=callback, guess_mode=True)[0].images for pipe in pipes)
    assert abs(ours - expected).max() < 1e-3


@pytest.mark.parametrize("options", [{}, {"cross_attention_kwargs": {}}], ids=["our-loop", "diffusers-loop"])
def test_a_call_looks_once_at_each_network_and_packs_nothing_again(make_pipe, monkeypatch, options):
    pipe = sdfast.accelerate(make_pipe())
    add_lora(pipe.unet)
    pipe.unet.set_adapters("default", 0.5)
    call(pipe, **options)
    looks, look, unet = [], Watch.values_differ, pipe.unet._apply.snapshot.network
    monkeypatch.setattr(Watch, "values_differ", lambda watch: looks.append(watch) or look(watch))
    pipe.unet.set_adapters("default", 0.5)  # as apps do for each request
    call(pipe, **options)
    assert len(looks) == len(set(looks)) >= 3 and pipe.unet._apply.snapshot.network is unet


def test_converting_the_pipeline_frees_what_was_packed(place):
    pipe = sdfast.accelerate(place.pipe())
    expected, dtype = call(pipe)[0].images, pipe.dtype
    pipe.to(place.device)  # which converts nothing
    unet, graphs = (
        weakref.ref(pipe.unet._apply.snapshot.network),
        pipe.unet._apply.accelerator.graphs(pipe.device),
    )
    assert len(graphs) > 3
    pipe.to("cpu", torch.float64)
    assert unet() is None and not len(graphs)
    assert (call(pipe.to(place.device, dtype))[0].images == expected).all()


def test_the_checksum_sees_any_bit_and_any_swap(place):
    generator = torch.Generator().manual_seed(0)
    memory = torch.randn(1_000_003, generator=generator).half().to(place.device)
    tensors = [memory[1:8], memory[9:300_000], memory[300_000:1_000_000].view(700, 1000).T]
    checksum = create_backend(None, memory.device, memory.dtype).checksum(tensors)
    before, bits = checksum(), memory.view(torch.int16)
    for index, other in [(1, 7), (9, 13), (299_999, 10), (300_000, 431_072), (999_999, 999_995)]:
        bits[index] ^= 1
        assert not torch.equal(checksum(), before)
        bits[index] ^= 1
        bits[[index, other]] = bits[[other, index]]
        assert not torch.equal(checksum(), before)
        bits[[index, other]] = bits[[other, index]]
    bits[[0, 8, 1_000_001]] ^= 1  # outside the tensors
    assert torch.equal(checksum(), before)
