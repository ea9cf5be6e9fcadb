"""Writes stored/ with the release d52c4f8. Each later release has a script and a folder of its own.

git worktree add ../released d52c4f8
PYTHONPATH=../released python tests/release/record.py
"""

import json
from contextlib import chdir
from pathlib import Path

import torch
from PIL import Image, ImageDraw
from safetensors.torch import load_file, save_file
from typer.testing import CliRunner

from sdfast.cli.main import app
from sdfast.models import read_catalog
from sdfast.resources import resource

STORED = Path(__file__).with_name("stored")

PICTURES = {
    "plain.png": "--model mini --prompt 'a glossy red shape on a blue background' --seed 1 --size 96",
    "every-setting.png": "--model inked --config config.toml --preset loose --seed 4294967295 --size 72x56 "
    "--prompt 'a (striped:1.3) [green] shape, café\nNegative prompt: none' --added-prompt 'on a pink wall' "
    "--negative-prompt 'blue, dotted' --steps 4 --guidance 2.5 --strength 0.8 --guess-mode --eta 0.5 "
    "--sampler ddim --control-start 0.2 --control-end 0.8 --ink dark",
}
BATCHES = ["jobs.csv --model mini --steps 3", "sketches --model inked --config config.toml"]


def run(line):
    result = CliRunner().invoke(app, line, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result


def config_entries(model="dream", preset="loose"):
    """The entries of config.toml that use every key, with their paths written from the current folder."""
    catalog = read_catalog("config.toml")
    entries = {model: catalog.models[model], preset: catalog.presets[preset]}
    text = json.dumps({name: entry.model_dump(mode="json") for name, entry in entries.items()})
    return json.loads(text.replace(str(Path.cwd()), "$HERE"))


def draw_house():
    sketch = Image.new("L", (128, 96), "white")
    draw = ImageDraw.Draw(sketch)
    draw.polygon([(20, 80), (20, 40), (55, 12), (90, 40), (90, 80)], outline="black", width=3)
    draw.ellipse((96, 10, 122, 36), outline="black", width=3)
    sketch.save("sketches/house.png")


def make_lora(path):
    weights = load_file(resource("assets", "mini", "unet", "diffusion_pytorch_model.safetensors"))
    generator, lora = torch.Generator().manual_seed(0), {}
    for name in sorted(name for name in weights if name.endswith("attn2.to_v.weight")):
        (outputs, inputs), layer = weights[name].shape, name.removesuffix(".weight")
        lora[f"unet.{layer}.lora_A.weight"] = (0.2 * torch.randn(1, inputs, generator=generator)).half()
        lora[f"unet.{layer}.lora_B.weight"] = (0.2 * torch.randn(outputs, 1, generator=generator)).half()
    save_file(lora, path)


def write_json(name, value):
    Path(name).write_text(json.dumps(value, indent=1) + "\n")


if __name__ == "__main__":
    with chdir(STORED):
        draw_house()
        make_lora("ink.safetensors")
        for name, flags in PICTURES.items():
            run(f"generate sketches/house.png -o {name} --device cpu {flags}")
        for line in BATCHES:
            run(f"batch {line} -o pictures --device cpu")
        write_json("config.json", config_entries())
