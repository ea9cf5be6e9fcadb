"""Files that are not what they seem: ControlNets, VAEs and checkpoints, and the hashes that name them."""

import copy
import hashlib
import os

import original_layout
import pytest
import torch
from diffusers import AutoencoderKL
from PIL import Image
from safetensors.torch import save_file
from typer.testing import CliRunner

from sdfast import Request, SdfastError
from sdfast.cli.main import app
from sdfast.inputs.parameters.png import read_parameters
from sdfast.models import load_model
from sdfast.models.parts.latent_spaces import disagree
from sdfast.models.pipeline import controlnets
from sdfast.models.sources import hashes
from sdfast.resources import resource

MINI = resource("assets", "mini")
LAYER = "lora_unet_mid_block_resnets_0"
V_YAML = "model:\n  target: ldm.models.diffusion.ddpm.LatentDiffusion\n  params:\n    parameterization: 'v'\n"
SDXL_YAML = "model: {params: {denoiser_config: {params: {scaling_config: {target: sgm.scaling.VScaling}}}}}"


@pytest.fixture(scope="module")
def pipe(make_pipe):
    return make_pipe()


@pytest.fixture
def checkpoint(hub, pipe, tmp_path):
    save_file(original_layout.checkpoint(pipe), tmp_path / "dream.safetensors")
    return tmp_path / "dream.safetensors"


def write_lora(path, metadata=None):
    path.parent.mkdir(exist_ok=True)
    tensors = {f"{LAYER}_time_emb_proj.diff_b": torch.ones(64), f"{LAYER}_norm1.w_norm": torch.ones(64)}
    tensors[f"{LAYER}_conv1.diff"] = torch.full((64, 64, 3, 3), 0.01)
    save_file(tensors, path, metadata)
    return path


def generate(*flags):
    flags = ["generate", "--size", "32", "--steps", "2", "--device", "cpu", *map(str, flags)]
    result = CliRunner().invoke(app, flags, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.output


def test_a_difference_controlnet_gets_the_unets_weights_and_not_its_loras(hub, pipe, tiny_model, tmp_path):
    base, stored = original_layout.checkpoint(pipe), {"difference": torch.tensor([1.0])}
    for key, weight in original_layout.controlnet(pipe).items():
        stored[key] = weight - base.get(key.replace("control_model", "model.diffusion_model"), 0)
    save_file(stored, file := tmp_path / "lines.safetensors")
    model = load_model(tiny_model, loras=[write_lora(tmp_path / "ink.safetensors")], device="cpu")
    model.extras.load(model, Request(controls=[{"model": str(file), "map": file}]))
    beside = load_model(tiny_model, controlnet=file, device="cpu", beside=model)
    for network in (controlnets(model.pipe)[1], beside.pipe.controlnet):
        torch.testing.assert_close(network.state_dict(), pipe.controlnet.state_dict())


def test_a_control_lora_is_refused_by_its_name(tiny_model, tmp_path):
    keys = ("lora_controlnet", "input_hint_block.0.weight", "input_blocks.1.0.in_layers.2.up")
    save_file({key: torch.ones(1) for key in keys}, file := tmp_path / "canny.safetensors")
    for option in ({"controlnet": file}, {"loras": [file]}):
        with pytest.raises(SdfastError, match="is a Control-LoRA"):
            load_model(tiny_model, device="cpu", **option)


def test_a_vae_with_other_latents_is_refused_and_a_fine_tune_is_not(tmp_path):
    vae, generator = AutoencoderKL.from_pretrained(MINI / "vae"), torch.Generator().manual_seed(0)
    for weight in vae.requires_grad_(False).parameters():
        weight *= 1 + 0.1 * torch.randn(weight.shape, generator=generator)
    other = copy.deepcopy(vae)  # just as good a VAE, in which one channel means the opposite
    for weight in (*other.encoder.conv_out.parameters(), other.decoder.conv_in.weight.transpose(0, 1)):
        weight[1] *= -1
    for name, network in {"tuned": vae, "other": other}.items():
        network.save_pretrained(tmp_path / name)
    assert load_model("mini", vae=tmp_path / "tuned", device="cpu").labels["VAE"] == "tuned"
    with pytest.raises(SdfastError, match="other is another family's VAE, and would give wrong colours"):
        load_model("mini", vae=tmp_path / "other", device="cpu")

    broken = copy.deepcopy(vae)
    broken.encoder.conv_in.weight.fill_(torch.nan)
    assert disagree(broken, vae) and not disagree(other, broken)


@pytest.mark.parametrize(
    ("beside", "given", "expected"),
    [
        ("model: {params: {}}", None, ("epsilon", False, None)),
        (V_YAML, None, ("v_prediction", False, "v")),
        (SDXL_YAML, None, ("v_prediction", False, "v")),
        (V_YAML, "eps", ("epsilon", False, None)),
        ("", "V_zero_SNR", ("v_prediction", True, "v-zero-snr")),
    ],
)
def test_a_yaml_or_an_option_says_what_a_checkpoint_predicts(checkpoint, beside, given, expected):
    checkpoint.with_suffix(".yaml").write_text(beside)
    model = load_model(checkpoint, prediction=given, device="cpu")
    config = model.pipe.scheduler.config
    assert (config.prediction_type, config.rescale_betas_zero_snr, model.labels.get("Prediction")) == expected


def test_the_prediction_of_a_flag_is_a_config_keys_and_comes_back_from_the_picture(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.toml").write_text('[models.fast]\nextends = "mini"\nprediction = "eps"')
    common = ("--prompt", "red", "--seed", 1)
    generate(*common, "--model", "mini", "-o", "plain.png")
    generate(*common, "--model", "mini", "--prediction", "epsilon", "-o", "flag.png")
    generate(*common, "--model", "fast", "--config", "mine.toml", "-o", "key.png")
    generate("--from", "flag.png", "-o", "again.png")
    plain, *others = (Image.open(f"{name}.png").tobytes() for name in ("plain", "flag", "key", "again"))
    assert len(set(others)) == 1 and plain not in others
    with pytest.raises(SdfastError, match="one of epsilon, v, v-zero-snr, not 'x'"):
        load_model("mini", prediction="x")


def test_a_png_has_the_hashes_that_civitai_matches(checkpoint, pipe, tmp_path):
    ink = write_lora(tmp_path / "loras/ink, wet.safetensors")
    write_lora(tmp_path / "loras/paper_v2.safetensors", {"ss_output_name": "Paper"})
    save_file(original_layout.vae(pipe), vae := tmp_path / "ft.safetensors")
    flags = ("--model", checkpoint, "--vae", vae, "--models", tmp_path, "--lora", ink)
    generate(*flags, "--prompt", "a <lora:Paper:0.5> <lora:absent>", "-o", tmp_path / "a.png")
    pairs = read_parameters(tmp_path / "a.png")[1]
    assert pairs["Model hash"] == hashlib.sha256(checkpoint.read_bytes()).hexdigest()[:10]
    assert pairs["VAE hash"] == hashlib.sha256(vae.read_bytes()).hexdigest()[:10]
    tensors = hashlib.sha256(ink.read_bytes()[-4 * (2 * 64 + 64 * 64 * 9) :]).hexdigest()[:12]
    assert pairs["Lora hashes"] == f"ink wet: {tensors}, Paper: {tensors}"

    save_file(original_layout.checkpoint(pipe), checkpoint, {"trained": "further"})
    assert "had Model hash" in generate(*flags, "--from", tmp_path / "a.png", "-o", tmp_path / "b.png")


def test_a_file_is_hashed_once_until_it_changes(tmp_path, monkeypatch):
    file, reads, compute = tmp_path / "a.safetensors", [], hashes._compute
    monkeypatch.setattr(hashes, "_compute", lambda *arguments: reads.append(1) or compute(*arguments))
    monkeypatch.setenv("SDFAST_CACHE", str(tmp_path / "cache"))
    for time, content in enumerate((b"one", b"two")):
        file.write_bytes(content)
        os.utime(file, (time, time))
        assert hashes.file_hash(file) == hashes.file_hash(file) == hashlib.sha256(content).hexdigest()
    assert len(reads) == 2
    next((tmp_path / "cache/hashes").iterdir()).write_text("[")
    assert hashes.file_hash(file) == hashlib.sha256(b"two").hexdigest()
    monkeypatch.setenv("SDFAST_CACHE", str(file))  # which cannot be written into
    assert hashes.file_hash(file) == hashlib.sha256(b"two").hexdigest()
