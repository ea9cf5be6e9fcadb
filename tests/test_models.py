"""Configs, local folders, wrong files, and devices."""

import json
import shutil

import numpy as np
import pytest
import torch
from diffusers import AutoencoderTiny
from safetensors.torch import save_file

from sdfast import Engine, Request, SdfastError
from sdfast.backends import create_backend
from sdfast.models import load_model, read_catalog
from sdfast.models.devices.choice import choose_device, choose_dtype, device_notices

pytestmark = pytest.mark.usefixtures("hub")

# As version 1 was first written. Later releases must read it unchanged.
USER_CONFIG = """\
version = 1

[models.House]
base = "weights/tiny"
hint = "Knows houses."
notice = "Not for sale."
defaults = { size = "64x32", steps = 2, sampler = "Euler a" }
presets.live = { defaults = { steps = 1 } }

[models.dream]
extends = "sd15"
vae = "someone/vae"
loras = ["weights/ink.safetensors:0.5"]

[presets.looser]
extends = "live"
loras = ["someone/style"]
defaults = { strength = 0.5, steps = 6 }
"""


@pytest.fixture
def config(tiny_model, tmp_path):
    shutil.copytree(tiny_model, tmp_path / "weights/tiny")
    (tmp_path / "weights/ink.safetensors").touch()
    (tmp_path / "mine.toml").write_text(USER_CONFIG, "utf-8-sig")
    return tmp_path / "mine.toml"


@pytest.fixture
def folder(tiny_model, tmp_path):
    return shutil.copytree(tiny_model, tmp_path / "copy")


def change_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_a_users_file_extends_the_models_and_presets(config):
    catalog = read_catalog(config)
    assert list(catalog.models) == ["sd15", "sdxl", "mini", "sd15-random", "sdxl-random", "House", "dream"]
    assert list(catalog.presets) == ["quality", "live", "lightning", "hyper", "one-step", "looser"]
    recipe = catalog.recipe("DREAM", "Looser")
    assert (recipe.base, recipe.vae) == (catalog.models["sd15"].base, "madebyollin/taesd")
    ink = f"{config.parent / 'weights' / 'ink.safetensors'}:0.5"
    assert recipe.loras == (ink, "latent-consistency/lcm-lora-sdv1-5", "someone/style")
    assert recipe.defaults == {"sampler": "lcm", "steps": 6, "guidance": 1, "strength": 0.5}
    recipe = catalog.recipe("sdxl", "looser")
    assert (recipe.vae, recipe.loras[1:]) == ("madebyollin/taesdxl", ("someone/style",))
    assert "Lightning" in recipe.loras[0]
    assert (recipe.defaults["sampler"], recipe.defaults["steps"]) == ("euler", 6)


def test_a_request_wins_over_the_preset_and_that_over_the_model(config, scribble):
    engine = Engine.load("house", config=config, preset="live", device="cpu")
    result = engine.generate(Request(scribble=scribble, sampler="unipc"))
    assert (result.request.size, result.request.steps, result.request.sampler) == ((64, 32), 1, "unipc")
    assert (engine.model.hint, result.notices) == ("Knows houses.", ["Not for sale."])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[models.a]\nbass = 'x'", "models.a.bass: unknown key"),
        ("[models.a]\nvae = 'x'", "the model a needs a base"),
        ("[presets.a]\nbase = 'x'", "presets.a.base: unknown key"),
        ("[presets.a]\nextends = 'b'", "not defined before it"),
        ("[presets.a]\ndefaults = { step = 3 }", "did you mean steps"),
        ("[presets.a]\ndefaults = { steps = 0 }", "presets.a.defaults: steps should be from 1 to 100"),
        ("version = 2", "version"),
        ("[models", "line 1|end of document"),
    ],
)
def test_a_faulty_config_is_named_with_the_cause(tmp_path, text, message):
    (tmp_path / "mine.toml").write_text(text)
    with pytest.raises(SdfastError, match=f"mine.toml: .*({message})"):
        read_catalog(tmp_path / "mine.toml").recipe(*(["mini", "a"] if "presets" in text else ["a"]))


def test_a_faulty_entry_costs_only_itself_and_its_heirs(tmp_path):
    (tmp_path / "mine.toml").write_text("""
        models.SD15 = { bass = "x" }
        models.heir = { extends = "sd15" }
        models.plain = 3
        models.sound = { extends = "mini", defaults = { steps = 3 } }
        presets.live = { defaults = { steps = 0 } }
    """)
    catalog = read_catalog(tmp_path / "mine.toml")
    assert list(catalog.faults) == ["presets.live", "models.sd15", "models.heir", "models.plain"]
    assert catalog.recipe("sound").defaults["steps"] == 3
    with pytest.raises(SdfastError, match="bass: unknown key"):  # and not the built-in one, in silence
        catalog.recipe("sd15")
    with pytest.raises(SdfastError, match="steps should be from 1"):
        catalog.preset("live")


def test_quality_is_the_original_apps_settings():
    defaults = read_catalog().recipe("sd15", "quality").defaults
    assert defaults == {"sampler": "ddim", "steps": 20, "guidance": 9, "size": 512}
    assert defaults == {name: Request.model_fields[name].default for name in defaults}


@pytest.mark.parametrize("preset", [None, "quality", "live", "hyper", "one-step"])
def test_mini_keeps_its_own_parts_and_size_under_every_preset(preset):
    recipe = read_catalog().recipe("mini", preset)
    assert (recipe.vae, recipe.controlnet, recipe.loras, recipe.defaults["size"]) == (None, None, (), 256)


@pytest.mark.parametrize("model", ["sd15", "sdxl"])
def test_random_models_have_the_real_presets_settings_and_need_no_download(model):
    catalog = read_catalog()
    for preset in catalog.presets.keys() - ({"lightning"} if model == "sd15" else set()):
        real, random = catalog.recipe(model, preset), catalog.recipe(f"{model}-random", preset)
        assert (random.defaults, random.loras) == (real.defaults, ())
        assert random.vae == ("random:taesd" if "taesd" in str(real.vae) else None)


def test_random_weights_take_the_live_preset_with_no_download(hub, tmp_path, scribble):
    (tmp_path / "small.toml").write_text('[models.small]\nextends = "sd15-random"\nbase = "random:tiny"')
    hub.refusal = (403, "")
    engine = Engine.load("small", config=tmp_path / "small.toml", preset="live", device="cpu")
    result = engine.generate(Request(scribble=scribble, size=32, seed=1, count=2))
    assert isinstance(engine.model.pipe.vae, AutoencoderTiny)
    assert (
        result.request.model_dump(include=set(engine.model.defaults))
        == read_catalog().preset("live").defaults
    )
    assert "random weights" in result.notices[0]
    first, second = np.array(result.images, int)
    assert abs(first - second).mean() > 5


def test_a_folder_with_only_the_fp16_variant_loads_in_any_precision(folder):
    for file in list(folder.glob("*/*.safetensors")):
        file.rename(file.with_suffix(".fp16.safetensors"))
    pipe = load_model(folder, device="cpu", dtype="BF16").pipe
    assert {pipe.unet.dtype, pipe.vae.dtype, pipe.controlnet.dtype, pipe.text_encoder.dtype} == {
        torch.bfloat16
    }


def test_the_models_own_noise_schedule_is_kept(folder):
    trained = {"prediction_type": "v_prediction", "timestep_spacing": "trailing", "beta_end": 0.02}
    change_json(folder / "scheduler/scheduler_config.json", **trained, clip_sample=True, skip_prk_steps=True)
    config = load_model(folder, device="cpu").pipe.scheduler.config
    assert {key: config[key] for key in trained} == trained and not config.clip_sample


def test_pickles_are_never_opened(folder, tmp_path):
    for option in ("name", "controlnet", "vae"):
        with pytest.raises(SdfastError, match="pickled weights can run code"):
            load_model(**{"name": folder, option: tmp_path / "model.CKPT"})
    with pytest.raises(SdfastError, match="pickled weights can run code"):
        load_model(folder, loras=[tmp_path / "style.pt"])
    weights = folder / "unet/diffusion_pytorch_model.safetensors"
    weights.rename(weights.with_suffix(".bin"))
    with pytest.raises(SdfastError, match="pickled weights can run code"):
        load_model(folder)


@pytest.mark.parametrize(
    ("file", "changes", "message"),
    [
        (
            "unet/config.json",
            {"cross_attention_dim": 1280},
            "is an SDXL refiner model; .* SD 1.5 or SDXL family",
        ),
        ("unet/config.json", {"cross_attention_dim": 1024}, "is an SD 2 model"),
        ("unet/config.json", {"in_channels": 8}, "reads 8 channels"),
        ("model_index.json", {"_class_name": "IFPipeline", "text_encoder": ["", "T5"]}, "for IFPipeline"),
        ("controlnet/config.json", {"cross_attention_dim": 1024}, "is an SD 2 ControlNet"),
        ("controlnet/config.json", {"block_out_channels": [32, 64]}, "another size"),
        ("controlnet/config.json", {"in_channels": 8}, "another size"),
        ("vae/config.json", {"latent_channels": 16}, "16 latent channels"),
        ("vae/config.json", {"scaling_factor": 0.13025}, "an SDXL VAE"),
        ("scheduler/scheduler_config.json", {"_class_name": "EDMEulerScheduler"}, "EDM's noise schedule"),
        ("unet/config.json", {"layers_per_block": 2}, "the unet of"),
    ],
)
def test_a_folder_of_the_wrong_family_says_so(folder, file, changes, message):
    change_json(folder / file, **changes)
    with pytest.raises(SdfastError, match=message):
        load_model(folder, device="cpu")


def unet_file(channels, text_width):
    blocks = "model.diffusion_model.input_blocks"
    return {f"{blocks}.0.0.weight": (8, channels, 3, 3), f"{blocks}.4.1.attn2.to_k.weight": (8, text_width)}


@pytest.mark.parametrize(
    ("option", "shapes", "message"),
    [
        ("name", unet_file(4, 1024), "is an SD 2 checkpoint"),
        ("name", unet_file(5, 768), "reads 5 channels"),
        ("name", {"double_blocks.0.img_attn.qkv.weight": (8, 8)}, "not a checkpoint of the SD 1.5 or SDXL"),
        ("name", {"lora_unet_conv_in.alpha": ()}, "is a LoRA, not a checkpoint"),
        ("controlnet", unet_file(4, 768), "is a checkpoint, not a ControlNet"),
        ("vae", {"decoder.conv_in.weight": (8, 16, 3, 3)}, "16 latent channels"),
        ("vae", {"3.conv.0.weight": (8, 8, 3, 3)}, "TAESD: give its folder"),
    ],
)
def test_a_file_of_the_wrong_kind_says_what_it_is(tiny_model, tmp_path, option, shapes, message):
    save_file({key: torch.zeros(shape) for key, shape in shapes.items()}, tmp_path / "file.safetensors")
    with pytest.raises(SdfastError, match=message):
        load_model(**{"name": tiny_model, option: tmp_path / "file.safetensors"})


@pytest.mark.parametrize(
    "file", ["unet/diffusion_pytorch_model.safetensors", "vae/config.json", "tokenizer/tokenizer.json"]
)
def test_a_cut_or_missing_file_is_one_line(folder, file):
    for damage in (lambda path: path.write_bytes(path.read_bytes()[:100]), lambda path: path.unlink()):
        damage(folder / file)
        with pytest.raises(SdfastError, match=rf"^[^\n]*{folder.name}[^\n]*$") as error:
            load_model(folder, device="cpu")
        assert file.partition("/")[0] in str(error.value).lower().replace(str(folder).lower(), "")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"name": "sd-15"}, "no model 'sd-15': .* sd15$"),
        ({"name": "models/dream.safetensors"}, "no such file"),
        ({"preset": "fast"}, "there are quality, live"),
        ({"config": "absent.toml"}, "cannot read absent.toml"),
        ({"device": "cuda:99"}, "no device 'cuda:99'"),
        ({"dtype": "int8"}, "fp16, bf16 or fp32"),
    ],
)
def test_a_mistyped_option_is_refused_with_no_download(hub, options, message):
    with pytest.raises(SdfastError, match=message):
        load_model(**options)
    assert not hub.downloads


@pytest.mark.parametrize(("kind", "name"), [("mps", "MPS"), ("cuda", "ROCm")])
def test_mps_and_rocm_get_the_torch_backend_and_are_marked_untested(monkeypatch, kind, name):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: kind == "mps")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: kind == "cuda")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.version, "cuda", None)
    monkeypatch.setattr(torch.version, "hip", "7.0")
    device = choose_device(None)
    assert device.type == kind
    assert create_backend(None, device, choose_dtype(None, device)).name == "torch"
    (notice,) = device_notices(device)
    assert name in notice and "untested" in notice
