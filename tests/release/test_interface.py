"""Programs written against the release 4f3c95e keep working. Additions pass."""

import json
import os
from pathlib import Path

import httpx
import interface
import pytest
from gradio_client import handle_file
from PIL import Image
from record import run
from record_4f3c95e import STORED

import sdfast
from sdfast.bench.check import step_errors
from sdfast.inputs.parameters import png_info
from sdfast.models import ModelFolder, read_catalog

SKETCH = STORED / "sketches" / "house.png"


def released(name):
    return interface.Interface(**json.loads((STORED / f"{name}.json").read_text()))


def test_a_loss_or_a_new_demand_is_a_break_and_an_addition_is_none():
    def of(function):
        described = interface.Interface()
        described.add_callable("f", function)
        return described

    old = of(lambda a, b=1, *, c=2: None)
    assert of(lambda a=0, b=1, c=2, d=3: None).breaks(old) == []
    assert of(lambda a, d=3, b=1, *, c=2: None).breaks(old) == ["f has lost b in place 1"]
    assert of(lambda a, b=1, *, c=3: None).breaks(old) == ["f has lost the default c=2"]
    assert of(lambda a, b=1, *, c=2, d: None).breaks(old) == ["f now needs d"]
    assert interface.Interface().breaks(old) == ["f is gone"]


def test_names_and_signatures():
    assert interface.library().breaks(released("library")) == []


def test_commands_and_flags():
    assert interface.commands().breaks(released("commands")) == []


def test_a_program_that_uses_all_that_the_docs_show(tmp_path, make_pipe):
    options = {
        "preset": "live",
        "config": STORED / "config.toml",
        "models": STORED / "models",
        "controlnet": None,
        "vae": None,
        "loras": [],
    }
    options |= {"device": "cpu", "dtype": "fp32", "low_memory": False, "safety_checker": False}
    engine = sdfast.Engine.load("mini", backend="torch", force=False, precision="exact", **options)
    sdfast.Engine.load("mini", backend="torch", beside=engine, **options | {"preset": "quality"})
    catalog, folder = read_catalog(options["config"]), ModelFolder(options["models"])
    assert "inked" in catalog.models and "soft" in catalog.presets
    assert folder.names("LoRA") == ["ink", "mixed"] and folder.find("LoRA", "absent") is None
    engine.set_loras([f"{folder.find('LoRA', 'ink')}:0.7"])
    assert {("Model", "mini"), ("Preset", "live"), ("LoRAs", "ink:0.7")} <= engine.model.labels.items()
    engine.set_loras([])

    request, steps = sdfast.Request(scribble=str(SKETCH), prompt="red", seed=1, size=32, steps=2), []
    result = engine.generate(request, progress=lambda done, total: steps.append((done, total)))
    assert isinstance(result, sdfast.Result)
    assert steps[-1] == (2, 2) and result.request.seed == 1 and result.notices == []
    assert {"inputs", "prompt", "denoise", "decode"} <= result.timings.keys()
    info = png_info(result.request, result.control, engine.model.labels, 0)
    result.images[0].save(tmp_path / "0.png", pnginfo=info)
    with Image.open(tmp_path / "0.png") as saved:
        assert {"parameters", "sdfast-scribble"} <= saved.text.keys()
    errors = step_errors(engine, request)
    assert errors.passed and max(errors.ours, errors.stock) < 1e-4

    def cancel(done, total):
        raise sdfast.Cancelled

    with pytest.raises(sdfast.Cancelled):
        engine.generate(request, progress=cancel)
    pipe = make_pipe()
    assert sdfast.restore(sdfast.accelerate(pipe)) is pipe
    assert sdfast.Engine(pipe).generate(request, kernels=False).images[0].size == result.images[0].size


def test_the_generate_route_behind_the_login_of_sdfast_auth():
    def visit(client):
        assert interface.routes(client).breaks(released("routes")) == []
        assert httpx.get(f"{client.src.rstrip('/')}/config", trust_env=False).status_code == 401
        settings = {
            "prompt": "red",
            "seed": 1,
            "size": "48x32",
            "steps": 1,
            "model": "mini",
            "kernels": False,
        }
        paths, details = client.predict(handle_file(SKETCH), **settings, api_name="/generate")
        with Image.open(paths[0]) as picture:
            assert picture.size == (48, 32) and "Seed: 1" in picture.text["parameters"]
        expected = {"seed": 1, "size": [48, 32], "steps": 1, "model": "mini", "backend": None, "notices": []}
        assert {key: details[key] for key in expected} == expected
        assert details["milliseconds"] > 0 and "denoise" in details["timings"]

    interface.with_server(visit)


def test_sdfast_cache_names_the_cache():
    assert os.environ["SDFAST_CACHE"] in run("doctor --model mini --device cpu --size 32").stdout


def test_rank_and_world_size_share_out_a_batch(tmp_path, monkeypatch):
    for name, value in {"RANK": "1", "WORLD_SIZE": "2", "LOCAL_RANK": "0"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.chdir(tmp_path)
    flags = "--model mini --device cpu --size 32 --steps 1 --count 2 --seed 5"
    run(["batch", str(SKETCH.parent), "-o", "out", *flags.split()])
    assert [path.name.split("-")[1] for path in Path("out").glob("*.png")] == ["6"]
