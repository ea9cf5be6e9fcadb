"""Writes stored-4f3c95e/ with that release. The config and the tables there are its inputs.

git worktree add ../released 4f3c95e
PYTHONPATH=../released python tests/release/record_4f3c95e.py
"""

import dataclasses
from contextlib import chdir
from pathlib import Path

import interface
import torch
from PIL import Image, ImageDraw
from record import config_entries, draw_house, make_lora, run, write_json
from safetensors.torch import load_file, save_file

from sdfast.resources import resource

STORED = Path(__file__).with_name("stored-4f3c95e")

_SMALL = "--model mini --size 32 --steps 2"
_LORAS = "--models models --lora ink:0.7 --lora mixed:-0.4"
PICTURES = {
    "scribble.png": "sketches/house.png --prompt 'a red shape BREAK on blue' --sampler 'DPM++ SDE Karras'",
    "painting.png": "sketches/house.png --image paint.png --denoise 0.5 --prompt 'a glossy shape'",
    "masked.png": "--image paint.png --mask mask.png --denoise 0.9 --prompt 'a green shape'",
    "loras.png": f"sketches/house.png {_LORAS} --prompt 'a mossy shape <lora:ink:0.3>'",
    "fast.png": "sketches/house.png --precision fast --prompt 'a striped shape'",
}
NOT_IN_THE_PNG = {"loras.png": _LORAS}
BATCHES = {  # by their folders
    "plain": f"jobs.csv {_SMALL}",
    "loras": f"sketches {_SMALL} {_LORAS}",
    "configured": "sketches --model inked --config config.toml --reference paint.png",
    "tagged": f"tags.csv {_SMALL} --models models",
    "untagged": f"tags.csv {_SMALL}",
}


def _paint():
    painting, mask = Image.new("RGB", (64, 48), (40, 100, 230)), Image.new("L", (64, 48))
    ImageDraw.Draw(painting).polygon([(10, 40), (10, 20), (27, 6), (45, 20), (45, 40)], (220, 40, 40))
    ImageDraw.Draw(mask).rectangle((16, 16, 40, 40), 255)
    painting.save("paint.png")
    mask.save("mask.png")


def _make_mixed_lora_and_embedding():
    """A layer in each of LyCORIS's forms, among them a convolution and one of the text encoder."""
    unet, text = (
        load_file(next(resource("assets", "mini", part).glob("*.safetensors")))
        for part in ("unet", "text_encoder")
    )
    generator, lora = torch.Generator().manual_seed(1), {}

    def noise(*shape):
        return (0.2 * torch.randn(shape, generator=generator)).half()

    def layer(prefix, weights, ending):
        key = min(key for key in weights if key.endswith(f"{ending}.weight"))
        return prefix + key.removesuffix(".weight").replace(".", "_"), weights[key].shape

    name, (rows, *rest) = layer("lora_unet_", unet, "resnets.0.conv1")
    lora |= {f"{name}.lora_down.weight": noise(1, *rest), f"{name}.lora_up.weight": noise(rows, 1, 1, 1)}
    lora[f"{name}.alpha"] = torch.tensor(0.5)
    name, (rows, columns) = layer("lora_unet_", unet, "attn2.to_v")
    for half in ("w1", "w2"):
        lora |= {f"{name}.hada_{half}_a": noise(rows, 2), f"{name}.hada_{half}_b": noise(2, columns)}
    name, (rows, columns) = layer("lora_unet_", unet, "attn2.to_k")
    lora |= {f"{name}.lokr_w1": noise(8, 8), f"{name}.lokr_w2": noise(rows // 8, columns // 8)}
    name, (rows, columns) = layer("lora_te_", text, "q_proj")
    lora |= {f"{name}.lora_down.weight": noise(1, columns), f"{name}.lora_up.weight": noise(rows, 1)}
    lora[f"{name}.dora_scale"] = 1 + noise(rows, 1)
    save_file(lora, "models/loras/mixed.safetensors")
    save_file({"emb_params": noise(2, columns)}, "models/embeddings/mossy.safetensors")


if __name__ == "__main__":
    with chdir(STORED):
        draw_house()
        _paint()
        make_lora("models/loras/ink.safetensors")
        _make_mixed_lora_and_embedding()
        for name, flags in PICTURES.items():
            run(f"generate {flags} -o {name} --model mini --size 48 --steps 4 --seed 7 --device cpu")
        for folder, line in BATCHES.items():
            run(f"batch {line} -o batches/{folder} --device cpu")
        write_json("config.json", config_entries("pony", "soft"))
        write_json("library.json", dataclasses.asdict(interface.library()))
        write_json("commands.json", dataclasses.asdict(interface.commands()))
        write_json("routes.json", dataclasses.asdict(interface.with_server(interface.routes)))
