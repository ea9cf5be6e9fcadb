"""A second run makes anew whatever would come out otherwise, and nothing else."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from typer.testing import CliRunner

from sdfast.batch import runner
from sdfast.batch.rows import read_rows
from sdfast.cli.main import app
from sdfast.models import load_model
from sdfast.models.parts.ip_adapter import load_ip_adapter
from sdfast.resources import resource

STORED = Path(__file__).parent / "release" / "stored-4f3c95e"
MINI = resource("assets", "mini")
INK = "models/loras/ink.safetensors"
TWO_LORAS = "sketches --models models --lora ink:0.7 --lora mixed:-0.4"


@pytest.fixture(autouse=True)
def _in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "stored"))


def batch(line, out="out", status=0):
    flags = f"batch --model mini --size 32 --steps 2 --device cpu -o {out} {line}"
    result = CliRunner().invoke(app, flags, catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


def made(line, out="out"):
    return int(re.search(r"(\d+) made", batch(line, out))[1])


def records(out="out"):
    return [json.loads(line) for line in Path(out, "manifest.jsonl").read_bytes().splitlines()]


def rewrite(file, factor=0.5, metadata=None):
    """With the same signs."""
    save_file({key: value * factor for key, value in load_file(file).items()}, file, metadata)


def test_loras_count_by_their_contents_and_their_own_strengths():
    assert made(TWO_LORAS) == 1
    assert made("sketches --models models --lora mixed:-0.4 --lora ink:0.7 --dtype bf16") == 0
    assert made("sketches --models models --lora mixed:0.7 --lora ink:-0.4") == 1
    rewrite(INK)
    assert made(TWO_LORAS) == 1
    rewrite(INK, 1, {"lora_adapter_metadata": '{"unet.lora_alpha": 3}'})
    assert made(TWO_LORAS) == 1


def test_an_alpha_beside_a_lora_counts():
    Path("peft").mkdir()
    shutil.copy(INK, "peft/adapter_model.safetensors")
    for alpha in (1, 2):
        Path("peft/adapter_config.json").write_text(json.dumps({"lora_alpha": alpha}))
        assert made("sketches --lora peft") == 1


def test_only_the_rows_that_name_a_lora_or_an_embedding_follow_it():
    assert (made("tags.csv"), made("tags.csv --models models")) == (3, 2)
    for file in (INK, "models/embeddings/mossy.safetensors"):
        rewrite(file)
        assert made("tags.csv --models models") == 1
    assert made("tags.csv") == 0


def test_the_prediction_and_a_folders_weights_count():
    for name in ("mine", "moved"):
        shutil.copytree(MINI, name)
    assert (made("sketches --model mine"), made("sketches --model moved --prediction v")) == (1, 0)
    assert made("sketches --model mine --prediction epsilon") == 1
    rewrite("mine/vae/diffusion_pytorch_model.safetensors", 0.9)
    assert made("sketches --model mine") == 1


def test_a_further_controlnet_and_the_ip_adapter_count():
    shutil.copytree(MINI / "controlnet", "depth")
    adapter = load_ip_adapter(
        load_model("mini", device="cpu").pipe.unet, "", "random:tiny", torch.device("cpu")
    )
    adapter.encoder.save_pretrained("encoder")
    tensors = {
        f"image_proj.{k.replace('image_embeds', 'proj')}": v
        for k, v in adapter.projection.state_dict().items()
    }
    for index, processor in enumerate(adapter.processors.values()):
        tensors |= {
            f"ip_adapter.{2 * index + 1}.{k.replace('.0', '')}": v for k, v in processor.state_dict().items()
        }
    save_file(tensors, "ip.safetensors")
    Path("mine.toml").write_text(
        '[models.mini]\nextends="mini"\nip_adapter="ip.safetensors"\nimage_encoder="encoder"'
    )
    rows = [
        "prompt,scribble,controls,reference",
        'a,mask.png,"model=depth,map=mask.png",',
        "b,mask.png,,paint.png",
    ]
    Path("more.csv").write_text("\n".join(rows))
    assert made("more.csv --config mine.toml") == 2
    for file in ("depth/diffusion_pytorch_model.safetensors", "ip.safetensors"):
        rewrite(file)
        assert made("more.csv --config mine.toml") == 1


def test_an_earlier_releases_picture_is_kept_until_something_changes():
    assert "an earlier release's pictures are kept" in batch(TWO_LORAS, "batches/loras")
    assert batch(TWO_LORAS, "batches/loras").startswith("0 to make")
    rewrite(INK)
    assert made(TWO_LORAS, "batches/loras") == 1
    assert len(records("batches/loras")) == 2


@pytest.mark.parametrize(
    ("folder", "line", "count"),
    [
        ("loras", "sketches --models models --lora mixed:0.7 --lora ink:-0.4", 1),
        ("loras", f"{TWO_LORAS} --prediction epsilon", 1),
        ("untagged", "tags.csv --models models", 2),
        ("tagged", "tags.csv", 1),
    ],
)
def test_an_earlier_releases_picture_is_remade_where_its_record_differs(folder, line, count):
    assert made(line, f"batches/{folder}") == count


def test_an_earlier_releases_picture_needs_no_record():
    Path("batches/tagged/manifest.jsonl").unlink()
    assert made("tags.csv --models models", "batches/tagged") == 0


def test_a_lora_column_takes_the_flags_place():
    cells = ["", '"ink:0,7, mixed:-0.4"', "none", "absent", "../models/embeddings/mossy.safetensors"]
    Path("sketches/jobs.csv").write_text(
        "\n".join(["scribble,seed,LoRAs", *(f"house.png,1,{c}" for c in cells)])
    )
    output = batch("sketches/jobs.csv --models models --lora ink:2", status=1)
    assert "skipped" not in output and re.search("line 5: .* has no LoRA 'absent'", output)
    assert re.search("line 6: .* is not a LoRA", output)
    for number, flags in enumerate(["--lora ink:2", "--lora ink:0.7 --lora mixed:-0.4", ""]):
        Path("one.csv").write_text("scribble,seed\nsketches/house.png,1")
        batch(f"one.csv --models models {flags}", "alone")
        ours, alone = records()[number], records("alone")[0]
        assert ours["model"] == alone["model"]
        assert np.array_equal(Image.open(f"out/{ours['file']}"), Image.open(f"alone/{alone['file']}"))


@pytest.mark.parametrize(
    "cell", ["a/ink:0.5,paper", r"a\ink:0.5; paper", "<lora:a/ink:0.5> <lora:paper>", ["a/ink:0.5", " paper"]]
)
def test_the_ways_to_list_loras_in_a_cell(cell):
    Path("jobs.jsonl").write_text(json.dumps({"scribble": "mask.png", "lora": cell}))
    assert [row.loras for row in read_rows(Path("jobs.jsonl"), {})] == [("a/ink:0.5", "paper")]


def test_a_lora_rewritten_during_the_run_is_not_saved_under_its_old_id(monkeypatch):
    run = runner.Runner.run
    monkeypatch.setattr(runner.Runner, "run", lambda *arguments: rewrite(INK) or run(*arguments))
    assert "ink.safetensors changed during the run" in batch(TWO_LORAS, status=1)
    assert not list(Path("out").glob("*.png"))


@pytest.mark.parametrize(
    "line", ["batch sketches -o loop", "batch loop -o out", "generate --prompt a -o loop/a.png"]
)
def test_a_path_that_links_to_itself_is_one_line(line):
    Path("loop").symlink_to("loop")
    result = CliRunner().invoke(app, line, catch_exceptions=False)
    assert result.exit_code == 1 and re.search("cannot (write|read) loop.*symbolic links", result.output)
