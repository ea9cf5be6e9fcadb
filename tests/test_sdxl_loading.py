"""Loading SDXL's models and parts, from a mock hub and from files with the real tensor names."""

import json
import re

import numpy as np
import original_layout
import pytest
import torch
from diffusers import AutoencoderTiny, ControlNetUnionModel, EulerDiscreteScheduler, StableDiffusionXLPipeline
from mock_hub import CONTROLNET, TAESD, write_json
from safetensors.torch import save_file

from sdfast import Engine, Request, SdfastError
from sdfast.inputs.request import SAMPLERS
from sdfast.models import load_model, read_catalog
from sdfast.models.random.weights import random_taesd, random_union
from sdfast.sampling.schedule import Sampling, make_schedule

pytestmark = pytest.mark.usefixtures("hub")

STANDARD, LIVE = read_catalog().recipe("sdxl"), read_catalog().recipe("sdxl", "live")
UNION = "xinsir/controlnet-union-sdxl-1.0"
NETWORKS = ("unet", "text_encoder", "text_encoder_2", "vae", "controlnet")
CROSS_ATTENTION = "down_blocks.2.attentions.0.transformer_blocks.1.attn2.to_k"


def lora(**layers):
    """kohya's tensors for layers of these shapes."""
    return {
        f"{layer}.lora_{side}.weight": torch.full(shape, 0.1)
        for layer, (outputs, inputs) in layers.items()
        for side, shape in (("down", (2, inputs)), ("up", (outputs, 2)))
    }


@pytest.fixture(scope="module")
def pipe(make_sdxl_pipe, _hub_server):
    """Its weights are on the hub under the real repositories' names."""
    pipe, root = make_sdxl_pipe(), _hub_server.root
    pipe.controlnet.save_pretrained(root / STANDARD.controlnet)
    pipe.vae.save_pretrained(root / STANDARD.vae)
    pipe.vae.register_to_config(force_upcast=True)
    parts = {name: part for name, part in pipe.components.items() if name != "controlnet"}
    parts["scheduler"] = EulerDiscreteScheduler.from_config(pipe.scheduler.config)
    StableDiffusionXLPipeline(**parts, add_watermarker=False).save_pretrained(root / STANDARD.base)
    random_taesd("cpu", torch.float32, "cpu").save_pretrained(root / LIVE.vae)
    (root / LIVE.loras[0]).parent.mkdir(parents=True)
    save_file(lora(**{f"lora_unet_{CROSS_ATTENTION.replace('.', '_')}": (64, 96)}), root / LIVE.loras[0])
    return pipe


@pytest.fixture
def base(scribble):
    return Request(scribble=scribble, prompt="a house!", seed=1, size=64, steps=2)


def assert_same_weights(loaded, pipe, roles=NETWORKS):
    for role in roles:
        ours, theirs = (getattr(each, role).state_dict() for each in (loaded, pipe))
        assert ours.keys() == theirs.keys() and all(torch.equal(ours[key], theirs[key]) for key in ours), role


def distance(first, second):
    return np.abs(np.array(first.images, int) - np.array(second.images, int)).max()


def test_sdxl_loads_by_name_with_its_own_defaults_and_the_safe_vae(hub, pipe, base):
    engine = Engine.load("sdxl", device="cpu")
    assert_same_weights(engine.model.pipe, pipe)
    assert not engine.model.pipe.vae.config.force_upcast
    assert not any(name.startswith(f"{STANDARD.base}/vae/diffusion") for name in hub.downloads)
    assert engine.model.defaults == {"size": 1024, "sampler": "euler", "steps": 30, "guidance": 5}
    assert distance(engine.generate(base), Engine(pipe).generate(base, kernels=False)) <= 1


def test_a_hub_id_gets_its_familys_controlnet_and_preset_and_sd15s_safety_checker(pipe, base):
    engine = Engine.load(STANDARD.base, preset="live", safety_checker=True, device="cpu")
    assert isinstance(engine.model.pipe.vae, AutoencoderTiny)
    assert engine.model.pipe.unet.get_submodule(CROSS_ATTENTION).active_adapters
    assert engine.model.labels["ControlNet"] == "controlnet-scribble-sdxl-1.0"
    result = engine.generate(base)
    assert (result.request.sampler, result.request.schedule, result.request.guidance) == (
        "euler",
        "trailing",
        1,
    )
    assert result.notices == ["The safety checker withheld 1 of 1 pictures; they are black."]


def test_single_files_load_every_weight_and_may_predict_velocity(hub, pipe, base, tmp_path):
    marks = {"v_pred": torch.empty(0), "ztsnr": torch.empty(0)}
    save_file(original_layout.checkpoint(pipe) | marks, tmp_path / "dream.safetensors")
    save_file(original_layout.controlnet(pipe), tmp_path / "lines.safetensors")
    engine = Engine.load(
        tmp_path / "dream.safetensors", controlnet=tmp_path / "lines.safetensors", device="cpu"
    )
    assert_same_weights(engine.model.pipe, pipe)
    assert not any(name.endswith(".safetensors") for name in hub.downloads)
    assert engine.model.pipe.vae.config.force_upcast and engine.model.defaults["size"] == 1024

    config = engine.model.pipe.scheduler.config
    assert config.prediction_type == "v_prediction" and engine.model.pipe.scheduler.alphas_cumprod[-1] == 0
    for sampler in SAMPLERS:
        schedule = make_schedule(config, Sampling(sampler, 5))
        assert schedule.timesteps[0] == 999 and schedule.weights.isfinite().all(), sampler
    assert distance(engine.generate(base), engine.generate(base, kernels=False)) <= 1


def test_a_transposed_projection_and_a_mark_in_the_header_are_read(pipe, tmp_path):
    weights, key = original_layout.checkpoint(pipe), "conditioner.embedders.1.model.text_projection"
    weights[f"{key}.weight"] = weights.pop(key).T.contiguous()
    save_file(weights, tmp_path / "dream.safetensors", {"modelspec.prediction_type": "v"})
    loaded = load_model(tmp_path / "dream.safetensors", device="cpu").pipe
    assert_same_weights(loaded, pipe)
    config = loaded.scheduler.config
    assert (config.prediction_type, config.rescale_betas_zero_snr) == ("v_prediction", False)


def test_a_union_controlnet_is_told_by_its_tensors(hub, pipe):
    plain, promax = (random_union("tiny-sdxl", "cpu", torch.float32, "cpu", modes) for modes in (6, 8))
    plain.save_pretrained(folder := hub.root / UNION)
    write_json(folder / "config.json", json.loads(pipe.controlnet.to_json_string()))
    save_file(promax.state_dict(), folder / (file := "diffusion_pytorch_model_promax.safetensors"))
    for source, union in ((UNION, plain), (f"{UNION}/{file}", promax)):
        loaded = load_model("sdxl", controlnet=source, device="cpu").pipe
        assert isinstance(loaded.controlnet, ControlNetUnionModel) and "Union" in type(loaded).__name__
        torch.testing.assert_close(loaded.controlnet.state_dict(), union.state_dict(), rtol=0, atol=0)


def test_loras_and_embeddings_reach_both_text_encoders(pipe, base, tmp_path):
    words = pipe.tokenizer("red fox", add_special_tokens=False).input_ids
    tables = [each.get_input_embeddings().weight for each in (pipe.text_encoder, pipe.text_encoder_2)]
    (tmp_path / "embeddings").mkdir()
    save_file(
        {"clip_l": tables[0][words], "clip_g": tables[1][words]}, tmp_path / "embeddings/vixen.safetensors"
    )
    engine = Engine.load("sdxl", models=tmp_path, device="cpu")
    plain = engine.generate(base.replace(prompt="red fox"))
    assert distance(engine.generate(base.replace(prompt="vixen")), plain) == 0

    layer = "encoder.layers.0.mlp.fc1"
    joined = layer.replace(".", "_")
    for first, second, third in (
        (
            f"lora_te1_text_model_{joined}",
            f"lora_te2_text_model_{joined}",
            "lora_unet_input_blocks_5_1_transformer_blocks_1_attn2_to_k",
        ),
        (f"text_encoder.text_model.{layer}", f"text_encoder_2.text_model.{layer}", f"unet.{CROSS_ATTENTION}"),
        (*(f"text_encoders.clip_{name}.transformer.text_model.{layer}" for name in "lg"), CROSS_ATTENTION),
    ):
        file = tmp_path / f"{first}.safetensors"
        save_file(lora(**{first: (128, 32), second: (256, 64), third: (64, 96)}), file)
        engine.set_loras([file])
        adapted = [
            (role, name.removeprefix("text_model."))
            for role in NETWORKS
            for name, module in getattr(engine.model.pipe, role).named_modules()
            if hasattr(module, "lora_A")
        ]
        assert adapted == [("unet", CROSS_ATTENTION), ("text_encoder", layer), ("text_encoder_2", layer)]
    fused = engine.generate(plain.request)
    assert distance(fused, engine.generate(plain.request, kernels=False)) <= 1 < distance(fused, plain)

    for layers, message in (
        ({f"unet.{CROSS_ATTENTION}": (64, 768)}, "is an SD 1.5 LoRA, but the model is of the SDXL family"),
        ({"lora_unet_input_blocks_1_1_proj_in": (32, 32)}, "is an SD 1.5 LoRA"),
        ({f"unet.{CROSS_ATTENTION}": (64, 2048)}, "another build"),
    ):
        save_file(lora(**layers), tmp_path / "other.safetensors")
        with pytest.raises(SdfastError, match=message):
            engine.set_loras([tmp_path / "other.safetensors"])


def test_a_part_of_the_other_family_names_both_before_any_download(hub, pipe, tiny_model, tmp_path):
    save_file(original_layout.controlnet(pipe), tmp_path / "lines.safetensors")
    for model, options in (
        ("sdxl", {"controlnet": CONTROLNET}),
        ("sdxl", {"vae": TAESD}),
        ("sdxl", {"vae": tiny_model / "vae"}),
        ("sd15", {"controlnet": STANDARD.controlnet}),
        ("sd15", {"controlnet": tmp_path / "lines.safetensors"}),
        ("sd15", {"vae": STANDARD.vae}),
        ("sd15", {"vae": LIVE.vae}),
        ("sd15", {"preset": "lightning"}),
    ):
        own, other = ("SDXL", "SD 1.5") if model == "sdxl" else ("SD 1.5", "SDXL")
        with pytest.raises(SdfastError, match=f"{re.escape(other)} .*, but .* is of the {own} family$"):
            load_model(model, device="cpu", **options)
    assert not any(name.endswith(".safetensors") for name in hub.downloads)
