"""Presets of one model on one set of networks."""

import pytest
import torch
from packing import packed
from safetensors.torch import save_file

from sdfast import Engine, Request

LAYER = "mid_block.attentions.0.transformer_blocks.0.attn2.to_v"


@pytest.mark.parametrize("base", ["folder", "random"])
def test_presets_share_networks_and_give_the_pictures_of_models_loaded_apart(
    place, base, tiny_model, scribble, tmp_path
):
    shape = place.pipe().unet.get_submodule(LAYER).weight.shape
    factors = {"A": torch.linspace(-1, 1, shape[1])[None], "B": torch.linspace(-1, 1, shape[0])[:, None]}
    save_file({f"unet.{LAYER}.lora_{k}.weight": v for k, v in factors.items()}, tmp_path / "ink.safetensors")
    (config := tmp_path / "models.toml").write_text(f"""
        models.tiny.base = '{tiny_model if base == "folder" else "random:tiny"}'
        presets.live = {{ loras = ["ink.safetensors"], vae = "random:taesd", defaults.sampler = "lcm" }}
    """)
    request = Request(scribble=scribble, size=64, steps=2, guidance=1, seed=1)

    def load(preset, beside=None):
        return Engine.load("tiny", preset=preset, config=config, device=place.device, beside=beside)

    def picture(engine):
        return engine.generate(request).images[0].tobytes(), engine.model.labels

    expected = picture(live := load("live"))
    plain = load(None, beside=live)
    assert all(
        plain.model.pipe.components[role] is live.model.pipe.components[role]
        for role in ("unet", "text_encoder")
    )
    assert picture(plain) == picture(load(None)) != expected
    before = packed(live)
    assert picture(live) == expected
    assert [module for module, each in packed(live).items() if each is not before[module]] == [
        live.model.pipe.unet
    ]


def test_a_cpu_has_every_weight_aligned_as_a_copy_would_be(tiny_model):
    pipe = Engine.load(tiny_model, device="cpu").model.pipe
    networks = pipe.unet, pipe.controlnet, pipe.vae, pipe.text_encoder
    assert {weight.data_ptr() % 64 for network in networks for weight in network.parameters()} == {0}
