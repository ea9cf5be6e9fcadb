"""Loading what comes from the hub, and the single files that borrow its configs."""

import shutil
import socket

import diffusers
import numpy as np
import original_layout
import pytest
import torch
import transformers
from huggingface_hub import constants
from mock_hub import BASE, CONFIGS, CONTROLNET, LCM_LORA, TAESD
from safetensors.torch import save_file

from sdfast import Engine, Request, SdfastError
from sdfast.models import load_model
from sdfast.models.random.architectures import ARCHITECTURES


@pytest.fixture(scope="module")
def pipe(make_pipe):
    return make_pipe()


@pytest.fixture
def base(scribble):
    return Request(scribble=scribble, prompt="a house", seed=1, size=32)


def assert_same_weights(loaded, expected, roles=tuple(CONFIGS)):
    for role in roles:
        dtype = getattr(loaded, role).dtype
        ours, theirs = (getattr(pipe, role).state_dict() for pipe in (loaded, expected))
        assert ours.keys() == theirs.keys()
        assert all(torch.equal(ours[key], theirs[key].to(dtype)) for key in ours), role


def weights_sent(hub):
    return {name for name in hub.downloads if not name.endswith((".json", ".txt"))}


def test_sd15_loads_by_its_hub_names_and_gives_the_picture_of_diffusers_own_loader(hub, pipe, base):
    engine = Engine.load(device="cpu")
    assert_same_weights(engine.model.pipe, pipe)
    assert engine.model.labels == {"Model": "sd15", "ControlNet": "control_v11p_sd15_scribble"}
    assert weights_sent(hub) == {
        f"{BASE}/unet/diffusion_pytorch_model.safetensors",
        f"{BASE}/vae/diffusion_pytorch_model.safetensors",
        f"{BASE}/text_encoder/model.safetensors",
        f"{CONTROLNET}/diffusion_pytorch_model.safetensors",
    }

    result = engine.generate(base.replace(steps=3))
    controlnet = diffusers.ControlNetModel.from_pretrained(hub.root / CONTROLNET)
    stock = diffusers.StableDiffusionControlNetPipeline.from_pretrained(
        hub.root / BASE, controlnet=controlnet, safety_checker=None
    )
    stock.scheduler = diffusers.DDIMScheduler.from_config(stock.scheduler.config)
    expected = stock(
        base.full_prompt,
        result.control,
        negative_prompt=base.negative_prompt,
        num_inference_steps=3,
        guidance_scale=base.guidance,
        generator=torch.Generator().manual_seed(1),
    )
    assert np.abs(np.array(result.images, int) - np.array(expected.images, int)).max() <= 1


@pytest.mark.parametrize("role", CONFIGS)
def test_sd15_random_has_the_architecture_of_the_real_configs(role, full_size_networks):
    ours = full_size_networks[role]
    with torch.device("meta"):
        if role == "text_encoder":
            real = transformers.CLIPTextModel(transformers.CLIPTextConfig.from_dict(CONFIGS[role]))
        else:
            real = type(ours).from_config(CONFIGS[role])
    assert [(n, p.shape) for n, p in ours.named_parameters()] == [
        (n, p.shape) for n, p in real.named_parameters()
    ]


@pytest.fixture(scope="module")
def full_size_networks():
    with torch.device("meta"):
        return ARCHITECTURES["sd15"].networks()


def test_fp16_takes_the_variant_where_there_is_one(hub, pipe):
    shutil.copytree(hub.root / BASE, hub.root / "someone/mixed")
    (hub.root / "someone/mixed/vae/diffusion_pytorch_model.fp16.safetensors").unlink()
    assert_same_weights(load_model("someone/mixed", device="cpu", dtype="fp16").pipe, pipe)
    assert weights_sent(hub) == {
        "someone/mixed/unet/diffusion_pytorch_model.fp16.safetensors",
        "someone/mixed/vae/diffusion_pytorch_model.safetensors",
        "someone/mixed/text_encoder/model.fp16.safetensors",
        f"{CONTROLNET}/diffusion_pytorch_model.fp16.safetensors",
    }


def test_an_earlier_download_serves_while_the_hub_is_down(hub, pipe):
    load_model(device="cpu", dtype="fp16")
    hub.refusal = (503, "")
    assert (
        load_model(device="cpu").pipe.unet.dtype == torch.float32
    )  # from the fp16 files, the only ones here
    with pytest.raises(SdfastError, match=r"cannot download .* status 503"):
        load_model(device="cpu", safety_checker=True)


@pytest.mark.parametrize(
    ("refusal", "cause"),
    [
        ((403, ""), "status 403"),
        ((401, "GatedRepo"), "gated"),
        ((404, "RepoNotFound"), "no such public model"),
    ],
)
def test_a_default_model_that_cannot_be_had_gives_the_cause_and_names_mini(hub, refusal, cause):
    hub.refusal = refusal
    with pytest.raises(SdfastError, match=f"^cannot download {BASE}: .*{cause}.* --model mini"):
        load_model()


@pytest.mark.parametrize("status", [200, 302, 511])
def test_a_captive_portal_is_named_as_the_cause(hub, monkeypatch, status):
    monkeypatch.setattr(hub, "portal", status)
    with pytest.raises(SdfastError, match="answered in the hub's place, such as a network's sign-in page"):
        load_model()


def test_offline_a_mistyped_folder_and_a_missing_safety_checker_are_named(hub, monkeypatch):
    with pytest.raises(SdfastError, match=r"^cannot load modles/dream: there is no such file or folder"):
        load_model("modles/dream")
    load_model(device="cpu")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(SdfastError, match=r"^there is no folder modles/dream here, .*HF_HUB_OFFLINE"):
        load_model("modles/dream")
    for name in ("mini", "sd15"):
        with pytest.raises(SdfastError, match=r"^the safety checker is not on .*HF_HUB_OFFLINE is set$"):
            load_model(name, safety_checker=True, device="cpu")


def test_no_connection_and_offline_mode_are_causes_too(hub, monkeypatch):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        monkeypatch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{deaf.getsockname()[1]}")
        with pytest.raises(SdfastError, match=r"refused.* --model mini"):
            load_model()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(SdfastError, match=r"HF_HUB_OFFLINE.* --model mini"):
        load_model()


@pytest.mark.parametrize("mistake", [{"vae": "no/such"}, {"controlnet": TAESD}, {"loras": ["no/such"]}])
def test_a_wrong_part_is_refused_before_the_model_is_downloaded(hub, mistake):
    with pytest.raises(SdfastError, match=r"no/such|not a ControlNet"):
        load_model(device="cpu", **mistake)
    assert not weights_sent(hub)


def test_the_live_preset_brings_its_lora_decoder_and_settings(hub, base):
    layer = "lora_unet_mid_block_resnets_0_conv1"
    lora = {"lora_down.weight": torch.ones(2, 64, 3, 3), "lora_up.weight": torch.ones(64, 2, 1, 1)}
    (hub.root / LCM_LORA).mkdir(parents=True)
    save_file(
        {f"{layer}.{key}": value.half() / 50 for key, value in lora.items()},
        hub.root / LCM_LORA / "pytorch_lora_weights.safetensors",
    )
    engine = Engine.load(preset="live", device="cpu")
    engine.set_loras([])  # which replaces the user's LoRAs, not the preset's
    assert isinstance(engine.model.pipe.vae, diffusers.AutoencoderTiny)
    assert engine.model.pipe.unet.mid_block.resnets[0].conv1.active_adapters
    fused, stock = engine.generate(base), engine.generate(base, kernels=False)
    assert (fused.request.sampler, fused.request.steps, fused.request.guidance) == ("lcm", 4, 1)
    assert np.abs(np.array(fused.images, int) - np.array(stock.images, int)).max() <= 1
    assert engine.model.labels["LoRAs"] == "lcm-lora-sdv1-5:1"


def test_a_model_without_a_safety_checker_borrows_sd15s(hub, tiny_model, base):
    engine = Engine.load(tiny_model, safety_checker=True, device="cpu")
    result = engine.generate(base.replace(steps=1))
    assert result.images[0].getbbox() is None
    assert "withheld 1 of 1" in result.notices[0]
    assert weights_sent(hub) == {f"{BASE}/safety_checker/model.safetensors"}


@pytest.mark.parametrize("clip_level", ["text_model.", ""])
def test_single_files_load_every_weight(hub, pipe, tmp_path, clip_level):
    checkpoint = {
        k.replace("text_model.", clip_level): v for k, v in original_layout.checkpoint(pipe).items()
    }
    ema = {f"model_ema.diffusion_model{i}": torch.zeros(1) for i in range(200)}  # unpruned files keep these
    save_file(checkpoint | ema, tmp_path / "dream.safetensors")
    save_file(original_layout.controlnet(pipe), tmp_path / "scribble.safetensors")
    model = load_model(
        tmp_path / "dream.safetensors", controlnet=tmp_path / "scribble.safetensors", device="cpu"
    )
    assert_same_weights(model.pipe, pipe)
    assert model.labels.items() > {"Model": "dream", "ControlNet": "scribble"}.items()
    assert not weights_sent(hub)


def test_a_vae_file_replaces_the_models_own(hub, tiny_model, make_pipe, tmp_path):
    other = make_pipe()
    other.vae.decoder.conv_out.bias += 1
    for weights in (original_layout.vae(other), other.vae.state_dict()):
        save_file(weights, tmp_path / "ft.safetensors")
        assert_same_weights(load_model(tiny_model, vae=tmp_path / "ft.safetensors", device="cpu").pipe, other)
    assert not hub.downloads


@pytest.mark.parametrize("dropped", ["first_stage_model", "cond_stage_model", "model.diffusion_model.out.2"])
def test_an_incomplete_checkpoint_is_refused(hub, pipe, tmp_path, dropped):
    weights = {key: value for key, value in original_layout.checkpoint(pipe).items() if dropped not in key}
    save_file(weights, tmp_path / "part.safetensors")
    with pytest.raises(SdfastError, match=r"the (vae|text_encoder|unet) of .*part.safetensors"):
        load_model(tmp_path / "part.safetensors", device="cpu", dtype="fp16")


def test_a_single_file_says_why_it_needs_the_hub(hub, pipe, tmp_path):
    save_file(original_layout.checkpoint(pipe), tmp_path / "dream.safetensors")
    hub.refusal = (403, "")
    with pytest.raises(SdfastError, match="takes what it lacks from sd15, but sdfast cannot download"):
        load_model(tmp_path / "dream.safetensors")
