"""The fused forwards, under diffusers' own loop."""

import copy

import pytest
import torch
from diffusers import UNet2DConditionModel
from diffusers.models.attention_processor import AttnProcessor2_0
from diffusers.models.resnet import ResnetBlock2D
from loops import on_diffusers_loop, stock
from peft import LoraConfig
from PIL import Image
from safetensors.torch import load_file, save_file

import sdfast
from sdfast import memory

CONTROL = Image.effect_mandelbrot((40, 56), (-2, -1.5, 1, 1.5), 20).convert("RGB")


def picture(pipe, **options):
    options = {"image": CONTROL} | options if hasattr(pipe, "controlnet") else options
    generator, call = torch.Generator().manual_seed(0), on_diffusers_loop(pipe)
    return call("a house", num_inference_steps=2, generator=generator, output_type="pt", **options).images


def assert_matches_stock(pipe, **options):
    fused = picture(pipe, **options)
    with stock():
        torch.testing.assert_close(fused, picture(pipe, **options), atol=2e-4, rtol=0)
    return fused


def differ(first, second):
    return (first - second).abs().max() > 0.01


def add_lora(pipe, name="style", **options):
    torch.manual_seed(len(name))
    targets = ["to_q", "to_v", "proj", "proj_out", "conv1", "conv_shortcut", "time_emb_proj"]
    config = LoraConfig(r=2, lora_alpha=1, target_modules=targets, init_lora_weights=False, **options)
    pipe.unet.add_adapter(config, adapter_name=name)


@pytest.fixture
def pipe(make_pipe):
    return sdfast.accelerate(make_pipe())


@pytest.mark.parametrize(
    "options", [{}, {"guess_mode": True}, {"controlnet_conditioning_scale": 0.4, "num_images_per_prompt": 2}]
)
def test_the_pipelines_own_call_is_fused_and_matches_stock(pipe, options, monkeypatch, caplog):
    expected = assert_matches_stock(pipe, **options)
    monkeypatch.delattr(ResnetBlock2D, "forward")
    assert torch.equal(picture(pipe, **options), expected)
    assert not caplog.records


def test_restore_gives_back_the_stock_bits(make_pipe):
    pipe = make_pipe()
    before, weights = picture(pipe), copy.deepcopy(pipe.unet.state_dict())
    picture(sdfast.accelerate(sdfast.accelerate(pipe)))
    torch.testing.assert_close(pipe.unet.state_dict(), weights, atol=0, rtol=0)
    sdfast.restore(sdfast.restore(pipe))
    assert torch.equal(picture(pipe), before)
    assert all(parameter.is_contiguous() for parameter in pipe.unet.parameters())


def test_the_users_tensors_stay_as_they_lie_and_can_be_saved(make_pipe, tmp_path):
    def layout():
        return [
            (x.data_ptr(), x.stride(), x._version)
            for part in (pipe.unet, pipe.vae)
            for x in part.parameters()
        ]

    pipe = make_pipe()
    before = layout()
    picture(sdfast.accelerate(pipe))
    assert layout() == before
    save_file(pipe.unet.state_dict(), tmp_path / "unet")
    torch.testing.assert_close(load_file(tmp_path / "unet"), make_pipe().unet.state_dict(), atol=0, rtol=0)


def test_a_lora_loaded_before_takes_effect(make_pipe):
    pipe = make_pipe()
    plain = picture(pipe)
    add_lora(pipe)
    assert differ(assert_matches_stock(sdfast.accelerate(pipe)), plain)


def test_every_later_change_of_a_lora_takes_effect_without_drift(pipe, caplog):
    plain = previous = picture(pipe)
    for change in (
        lambda: add_lora(pipe),
        lambda: pipe.unet.set_adapters("style", 0.4),
        lambda: (add_lora(pipe, "second"), pipe.unet.set_adapters(["style", "second"])),
        pipe.unet.disable_adapters,
        pipe.unet.enable_adapters,
    ):
        change()
        current = assert_matches_stock(pipe)
        assert differ(current, previous)
        previous = current
    assert differ(assert_matches_stock(pipe, cross_attention_kwargs={"scale": 0.3}), previous)
    pipe.unet.unload_lora()
    assert torch.equal(picture(pipe), plain)
    assert not [record for record in caplog.records if record.name == "sdfast"]


def test_a_lora_fused_and_unloaded_between_two_calls_takes_effect(pipe):
    plain = picture(pipe)
    add_lora(pipe)
    pipe.unet.fuse_lora()
    pipe.unet.unload_lora()
    assert differ(assert_matches_stock(pipe), plain)


def test_a_lora_fused_and_unfused_takes_effect_both_times(pipe, caplog):
    add_lora(pipe)
    unfused = picture(pipe)
    pipe.unet.fuse_lora(lora_scale=0.3)
    fused = assert_matches_stock(pipe)
    assert differ(fused, unfused)
    pipe.unet.unfuse_lora()
    pipe.unet.set_adapters("style", 1.0)
    assert differ(assert_matches_stock(pipe), fused)
    assert not [record for record in caplog.records if record.name == "sdfast"]


def test_a_hook_on_a_whole_network_runs_around_the_fused_forward(pipe, monkeypatch):
    plain = picture(pipe)
    pipe.unet.register_forward_hook(lambda *io: (-io[2][0],))
    hooked = assert_matches_stock(pipe)
    monkeypatch.delattr(ResnetBlock2D, "forward")
    assert differ(hooked, plain) and torch.equal(picture(pipe), hooked)


def test_gradients_flow_through_stock_code(pipe, caplog):
    picture(pipe)
    latents = torch.randn(1, 4, 8, 8, requires_grad=True)
    pipe.unet(latents, 10, torch.randn(1, 77, 32)).sample.sum().backward()
    assert latents.grad.abs().sum() > 0 and "gradients are enabled" in caplog.text


class Halved(AttnProcessor2_0):
    def __call__(self, attn, hidden_states, encoder_hidden_states=None, attention_mask=None):
        return super().__call__(attn, hidden_states, encoder_hidden_states, attention_mask) / 2


class Negated(ResnetBlock2D):
    def forward(self, *inputs):
        return -super().forward(*inputs)


def replace_resnet(pipe):
    resnets = pipe.unet.up_blocks[0].resnets
    resnets[0] = copy.copy(resnets[0])
    resnets[0].__class__ = Negated


def wrap_around(pipe):
    for module in (*pipe.unet.up_blocks.modules(), *pipe.unet.down_blocks.modules()):
        if isinstance(module, torch.nn.Conv2d):
            module.padding_mode = "circular"


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda pipe: pipe.unet.set_attn_processor(Halved()), "attention processor Halved"),
        (lambda pipe: pipe.vae.set_attn_processor(Halved()), "attention processor Halved"),
        (replace_resnet, "unknown Negated"),
        (wrap_around, "wrapping convolution"),
        (
            lambda pipe: pipe.vae.decoder.mid_block.resnets[0].register_forward_hook(lambda *io: -io[2]),
            "hooked",
        ),
        (lambda pipe: add_lora(pipe, use_dora=True), "LoRA variant"),
    ],
)
def test_what_is_not_covered_runs_on_stock_code_and_is_reported(pipe, caplog, change, reason):
    plain = picture(pipe)
    change(pipe)
    assert differ(assert_matches_stock(pipe), plain)
    assert reason in caplog.text


@torch.no_grad()
def test_a_mask_is_honoured_and_reported(pipe, caplog):
    inputs = torch.randn(1, 4, 8, 8), 10, torch.randn(1, 77, 32)
    mask = (torch.arange(77) < 5)[None]
    masked = pipe.unet(*inputs, encoder_attention_mask=mask).sample
    torch.testing.assert_close(masked, pipe.unet(*inputs[:2], inputs[2][:, :5]).sample, atol=1e-4, rtol=0)
    assert "encoder_attention_mask" in caplog.text


@torch.no_grad()
def test_a_unet_in_the_style_of_sdxl(pipe, caplog):
    pipe.unet = UNet2DConditionModel(
        block_out_channels=(32, 64),
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
        transformer_layers_per_block=2,
        use_linear_projection=True,
        cross_attention_dim=32,
        addition_embed_type="text_time",
        addition_time_embed_dim=8,
        projection_class_embeddings_input_dim=80,
    )
    inputs = torch.randn(2, 4, 9, 6), torch.tensor([10, 500]), torch.randn(2, 7, 32)
    added = {"text_embeds": torch.randn(2, 32), "time_ids": torch.randn(2, 6)}
    expected = pipe.unet(*inputs, added_cond_kwargs=added).sample
    fused = sdfast.accelerate(pipe).unet(*inputs, added_cond_kwargs=added).sample
    torch.testing.assert_close(fused, expected, atol=1e-4, rtol=0)
    assert not caplog.records


def test_refusals_name_their_cause(make_pipe):
    with pytest.raises(sdfast.SdfastError, match="no uncompiled UNet"):
        sdfast.accelerate(object())
    with pytest.raises(sdfast.SdfastError, match="pass the whole pipeline"):
        sdfast.accelerate(make_pipe().unet)
    with pytest.raises(sdfast.SdfastError, match="unknown backend 'tpu'"):
        sdfast.accelerate(make_pipe(), backend="tpu")
    with pytest.raises(sdfast.SdfastError, match="not on an NVIDIA GPU"):
        sdfast.accelerate(make_pipe(), backend="cuda")


def test_status_names_what_stays_stock_for_as_long_as_it_does(make_pipe):
    pipe = make_pipe()
    assert str(sdfast.status(pipe)) == "Not accelerated."
    everything = sdfast.status(sdfast.accelerate(pipe))
    assert everything.packed == ["unet", "controlnet", "vae.encoder", "vae.decoder"] and not everything.stock
    hook = pipe.controlnet.mid_block.resnets[0].register_forward_hook(lambda *_: None)
    pipe.enable_freeu(0.9, 0.2, 1.5, 1.6)
    assert sdfast.status(pipe).stock == {
        "unet": "FreeU",
        "controlnet:mid_block.resnets.0": "hooked ResnetBlock2D",
    }
    assert "On stock code: unet (FreeU).\nOn stock code: 1 of the blocks of controlnet" in str(
        sdfast.status(pipe)
    )
    hook.remove()
    pipe.disable_freeu()
    assert sdfast.status(pipe) == everything


def test_it_packs_as_much_as_fits_and_the_rest_when_memory_returns(pipe, monkeypatch, caplog):
    with monkeypatch.context() as short:
        short.setattr(memory, "_ROOM_STEP", 1)
        short.setattr(memory, "measure", lambda *_: memory.Budget(memory.MARGIN + 2_500_000, 0))
        assert_matches_stock(pipe)
        left_out = [name for name in sdfast.status(pipe).stock if name.startswith("unet:")]
        assert 0 < len(left_out) < len(pipe.unet._apply.snapshot.reading.copied_bytes)
        assert "do not fit in memory" in caplog.text
    with monkeypatch.context() as roomy:
        roomy.setattr(memory, "_ROOM_STEP", 1)
        assert_matches_stock(pipe)
    assert not sdfast.status(pipe).stock
