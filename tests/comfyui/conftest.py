"""These tests need a checkout of ComfyUI, named by COMFYUI, with its requirements installed."""

import os
import sys
from importlib import import_module
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def checkout():
    if not os.environ.get("COMFYUI"):
        pytest.skip("needs a checkout of ComfyUI, named by COMFYUI")
    sys.path.append(os.environ["COMFYUI"])
    import_module("comfy.cli_args").args.cpu = True
    return Path(os.environ["COMFYUI"])


@pytest.fixture(scope="session")
def files(checkout, tmp_path_factory):
    """A folder for ComfyUI, with small models in the original layout and the node package installed."""
    import torch
    from PIL import Image
    from safetensors.torch import save_file

    from comfyui.install import copy_package
    from tools import comfy_models as draw

    root, generator = tmp_path_factory.mktemp("comfyui"), torch.Generator().manual_seed(0)
    sd15, sdxl = draw.SIZES["small-sd15"], draw.SIZES["small-sdxl"]
    vae = {f"first_stage_model.{name}": each for name, each in draw.vae(generator).items()}
    unet = draw.unet(sd15, generator)

    def checkpoint(weights):
        return {f"model.diffusion_model.{name}": each for name, each in weights.items()} | vae

    models = {
        "checkpoints/sd15": checkpoint(unet),
        "checkpoints/inpainting": checkpoint(draw.unet(sd15, generator, in_channels=9)),
        "checkpoints/sdxl": checkpoint(draw.unet(sdxl, generator)),
        "controlnet/scribble": draw.controlnet(sd15, generator),
        "controlnet/depth": draw.controlnet(sd15, generator),
        "controlnet/union": draw.controlnet(sdxl, generator, modes=6),
        "loras/ink": draw.lora(unet, generator),
        "loras/oil": draw.lora(unet, generator),
    }
    for name, weights in models.items():
        (root / "models" / name).parent.mkdir(parents=True, exist_ok=True)
        save_file(weights, root / "models" / f"{name}.safetensors")
    (root / "input").mkdir()
    for name in ("first", "second"):
        noise = torch.randint(256, (16, 16, 4), dtype=torch.uint8, generator=generator)
        Image.fromarray(noise.numpy()).resize((64, 64)).save(root / "input" / f"{name}.png")
    copy_package(root / "custom_nodes" / "sdfast")
    return root
