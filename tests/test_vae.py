"""VAE files as converters have left them, and trained weights through the fused blocks."""

import os
import re
import shutil

import numpy as np
import original_layout
import pytest
import torch
from diffusers.models.unets.unet_2d_blocks import UNetMidBlock2D, UpDecoderBlock2D
from matplotlib.cbook import get_sample_data
from PIL import Image
from safetensors.torch import save_file

import sdfast
from sdfast import SdfastError
from sdfast.models import load_model
from sdfast.models.parts.networks import NetworkSource
from sdfast.models.sources.locations import locate

TRAINED = "stabilityai/sd-vae-ft-mse"


@pytest.fixture(scope="module")
def pipe(make_pipe):
    return make_pipe()


def assert_same_vae(loaded, pipe):
    torch.testing.assert_close(loaded.state_dict(), pipe.vae.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("original", "names"),
    [
        (True, {"q": "to_q", "k": "to_k", "v": "to_v", "proj_out": "to_out.0"}),
        (False, {"to_q": "query", "to_k": "key", "to_v": "value", "to_out.0": "proj_attn"}),
    ],
)
def test_each_spelling_of_the_attention_loads(pipe, tiny_model, tmp_path, original, names):
    weights = original_layout.vae(pipe) if original else pipe.vae.state_dict()
    pattern = re.compile(rf"(?<=\.)({'|'.join(names)})(?=\.)")
    renamed = {pattern.sub(lambda name: names[name[0]], key): value for key, value in weights.items()}
    assert len(renamed.keys() - weights.keys()) == 16
    save_file(renamed, tmp_path / "vae.safetensors")
    source = NetworkSource("vae", locate(str(tiny_model)), tmp_path / "vae.safetensors")
    assert_same_vae(source.load(torch.device("cpu"), torch.float32), pipe)


@pytest.mark.parametrize("name", ["folder", "file.safetensors"])
def test_a_model_without_a_vae_suggests_the_flag_which_then_works(hub, pipe, tiny_model, tmp_path, name):
    shutil.copytree(tiny_model, tmp_path / "folder", ignore=shutil.ignore_patterns("vae"))
    weights = {
        key: value for key, value in original_layout.checkpoint(pipe).items() if "first_stage" not in key
    }
    save_file(weights, tmp_path / "file.safetensors")
    save_file(original_layout.vae(pipe), tmp_path / "vae.safetensors")
    with pytest.raises(SdfastError, match="give one with --vae"):
        load_model(tmp_path / name, device="cpu")
    assert_same_vae(
        load_model(tmp_path / name, vae=tmp_path / "vae.safetensors", device="cpu").pipe.vae, pipe
    )


@pytest.mark.parametrize(
    ("device", "tolerance"), [("cpu", 1e-4), pytest.param("cuda", 2e-2, marks=pytest.mark.gpu)]
)
def test_trained_weights_decode_a_photo_as_stock_does(tiny_model, monkeypatch, device, tolerance):
    try:
        pipe = load_model(tiny_model, vae=TRAINED, device=device).pipe
    except SdfastError as error:
        assert "cannot download" in str(error)
        (pytest.fail if os.environ.get("CI") else pytest.skip)(str(error))
    # Matplotlib's sample: a US Navy portrait of Grace Hopper, in the public domain.
    face = Image.open(get_sample_data("grace_hopper.jpg", asfileobj=False)).crop((230, 200, 294, 264))
    photo = torch.from_numpy(np.array(face) / 127.5 - 1).permute(2, 0, 1)[None].to(device, pipe.vae.dtype)
    with torch.no_grad():
        latents = pipe.vae.encode(photo).latent_dist.mode()
        stock = pipe.vae.decode(latents).sample
        sdfast.accelerate(pipe)
        for block in (UNetMidBlock2D, UpDecoderBlock2D):
            monkeypatch.setattr(block, "forward", lambda *_, **__: pytest.fail("a stock block ran"))
        ours = pipe.vae.decode(latents).sample
    print(f"from stock: {(ours - stock).abs().max():.1e}; from the photo: {(ours - photo).abs().mean():.3f}")
    torch.testing.assert_close(ours, stock, rtol=0, atol=tolerance)
    assert (ours - photo).abs().mean() < 0.1
