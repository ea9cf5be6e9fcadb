"""Models being downloaded, loaded and dropped while the server has visitors."""

import asyncio
import json
import threading
import weakref
from contextlib import ExitStack, closing, contextmanager, suppress
from itertools import islice
from pathlib import Path

import httpx
import pytest
import torch
from gradio_client import Client, handle_file
from huggingface_hub import constants
from mock_hub import BASE, Stall
from PIL import Image
from sdfast.web.jobs import Job
from sdfast.web.loader import Loader
from sdfast.web.messages import error_event, why_not_loaded
from sdfast.web.model_cache import ModelChoice
from sdfast.web.worker import Worker
from test_server import TEAPOT, render, sketch, until

from sdfast import Request, SdfastError
from sdfast.backends.streams import WHOLE_DEVICE
from sdfast.engine.packs import Packs
from sdfast.models.parts.assembly import Assembly
from sdfast.models.parts.extras import Extras
from sdfast.models.sources.waits import report, waiting
from sdfast.server.access import Access
from sdfast.web import loader as loading
from sdfast.web import model_cache as caching
from sdfast.web.server import serve

SMALL = Request(scribble=Image.new("L", (32, 32)), size=32, steps=1)


@contextmanager
def waiting_for(url, route, doing, **order):
    """A visitor who has been shown this status, and hangs up when the block ends."""
    with httpx.stream("POST", f"{url}studio/{route}", json=order, timeout=60) as response:
        events = map(json.loads, response.iter_lines())
        assert any(event["status"]["doing"].startswith(doing) for event in islice(events, 300))  # 30 s
        yield events


def partial_files():
    return list(Path(constants.HF_HUB_CACHE).rglob("*.incomplete"))


def test_a_download_is_shown_shared_and_cancelled_and_holds_up_nobody_else(
    hub, make_model_cache, tmp_path, monkeypatch
):
    monkeypatch.setattr(loading, "_GRACE_SECONDS", 0.1)
    (tmp_path / "models.toml").write_text("""
        models.other = { extends = "mini", defaults = { size = 64, steps = 1 } }
        models.third = { extends = "other" }
    """)
    model_cache = make_model_cache(model="other", config=tmp_path / "models.toml")
    unet = f"{BASE}/unet/diffusion_pytorch_model.safetensors"
    downloading = "Downloading stable-diffusion-v1-5/unet"
    with Stall(hub, "unet/diffusion") as stall, ExitStack() as visitors:
        with serve(model_cache, Access()) as server:
            server.wait_until_ready()
            with waiting_for(server.url, "render", downloading, model="sd15", sketch=sketch()):
                with waiting_for(server.url, "open", downloading, model="sd15"):
                    assert stall.reached.wait(30)
                assert "pngs" in render(server.url)
                assert "pngs" in render(server.url, model="third")  # which has yet to be loaded
                assert partial_files() and hub.downloads.count(unet) == 1
            until(lambda: not partial_files())

            events = visitors.enter_context(waiting_for(server.url, "open", downloading, model="sd15"))
        assert list(events)[-1]["error"] == "the server stopped before this was done"


def test_an_ip_adapter_is_waited_for_beside_the_worker_by_the_api_and_the_page(url, monkeypatch):
    def download(extras, model, request):
        with waiting():
            begun.set()
            while not arrived.wait(0.01):
                report("Downloading an encoder")
        raise SdfastError("the hub is away")

    begun, arrived = threading.Event(), threading.Event()
    monkeypatch.setattr(Extras, "load", download)
    with closing(Client(url, verbose=False)) as client, ExitStack() as stack:
        stack.callback(arrived.set)
        call = client.submit(handle_file(TEAPOT), reference=handle_file(TEAPOT), api_name="/generate")
        assert begun.wait(30)
        with waiting_for(url, "render", "Downloading an", sketch=sketch(), reference=sketch()) as events:
            assert "pngs" in render(url, model="mini", settings={"size": 64, "steps": 1})
            arrived.set()
            assert list(events)[-1]["error"] == "the hub is away"
        assert "the hub is away" in str(call.exception(30))


@pytest.fixture(scope="module")
def engine(make_model_cache):
    return make_model_cache().load(ModelChoice("other"))


@pytest.fixture
def visit(make_model_cache, engine, monkeypatch):
    """Opens models by name, which are all one engine but for the broken `sd15`. Returns those that loaded."""
    models, loads = make_model_cache(), []
    real = models.load

    def load(choice):
        loads.append(choice.model)
        return real(choice) if choice.model == "sd15" else engine

    def open_models(*names):
        loads.clear()
        for name in names:
            asyncio.run(loader.open(ModelChoice(name), Job()))
        return "".join(loads)

    models.load = load
    monkeypatch.setattr(loading, "_warm_up", lambda engine, show: True)
    monkeypatch.setattr(caching.gc, "collect", lambda: None)
    monkeypatch.setattr(caching, "_free_bytes", lambda device: 10**12)
    with closing(Worker(room=4)) as worker, closing(Loader(models, worker)) as loader:
        open_models.models, open_models.worker = models, worker
        yield open_models


def test_three_models_stay_while_memory_is_plentiful_and_the_two_used_last_otherwise(visit, monkeypatch):
    assert visit(*"abcabcabc") == "abc"
    assert visit(*"daeacb") == "deb"
    monkeypatch.setattr(caching, "_free_bytes", lambda device: 10**6)
    assert visit(*"afaga") == "fg"
    assert visit.models.count == 2


def test_a_broken_model_evicts_nothing_and_keeps_its_path_to_the_log(visit, web_config, capsys):
    visit.models.room = 1
    visit("a")
    with pytest.raises(SdfastError) as refusal:
        visit("sd15")
    assert str(refusal.value) == "sd15 could not be loaded: there is no such file or folder"
    assert str(web_config.parent) in capsys.readouterr().err
    assert visit("a") == ""


def test_a_model_that_lacks_only_memory_takes_the_place_of_the_oldest(visit, make_model_cache, monkeypatch):
    def too_large(*arguments):
        raise torch.OutOfMemoryError

    visit(*"ab")
    fits, real = visit.models.load, make_model_cache().load
    monkeypatch.setattr(Assembly, "__init__", too_large)
    visit.models.load = lambda choice: real(ModelChoice("mini")) if visit.models.count > 1 else fits(choice)
    assert visit(*"cb") == "c"
    assert not visit.models.get(ModelChoice("a"))


@pytest.mark.parametrize(("owner", "step"), [(Extras, "__init__"), (Packs, "network")])
def test_memory_that_runs_out_at_any_step_of_a_load_is_taken_from_idle_models(
    make_model_cache, monkeypatch, owner, step
):
    def cramped(*arguments):
        if idle() is not None or full:
            raise torch.OutOfMemoryError
        return roomy(*arguments)

    def open_model(name):
        return asyncio.run(loader.open(ModelChoice(name), Job()))

    models, roomy, full = make_model_cache(), getattr(owner, step), False
    monkeypatch.setattr(loading, "_warm_up", lambda engine, show: engine.generate(SMALL))
    with closing(Worker(room=4)) as worker, closing(Loader(models, worker)) as loader:
        idle = weakref.ref(open_model("mini").engine.model.pipe.unet)
        monkeypatch.setattr(owner, step, cramped)
        assert open_model("other").live and models.count == 1
        full = True
        with pytest.raises(SdfastError, match=r"mini could not be loaded: .*out of memory"):
            open_model("mini")


def test_pictures_are_made_while_a_load_waits_but_not_while_it_changes_pytorch(visit, engine):
    def load(choice):
        torch.set_default_dtype(torch.float16)
        picture = visit.worker.submit(lambda task: torch.get_default_dtype())
        seen.append(visit.worker.status(picture)["doing"])
        torch.set_default_dtype(torch.float32)
        with waiting():
            seen.append(picture.outcome.result(30))
        return engine

    visit.models.load, seen = load, []
    visit("a")
    assert seen == ["Next in line (now loading a)", torch.float32]


@pytest.mark.parametrize(
    "path", ["/home/ann/My Models/x.safetensors", "~/My Models/x", r"C:\My Models\x", r"\\nas\My Models\x"]
)
def test_no_form_of_path_reaches_a_visitor(path):
    for message, shown in {
        f"cannot load {path}: it is damaged": "it is damaged",
        f"[Errno 13] Permission denied: '{path}'": "[Errno 13] Permission denied",
        f"{path} is a LoRA, not a VAE": "the server's log has the details",
    }.items():
        assert error_event(SdfastError(message)) == {"error": shown}
        relative = message.replace(path, "My Models/x")
        assert why_not_loaded("dream", relative) == f"dream could not be loaded: {shown}"


def test_gpu_memory_is_freed_only_while_no_graph_can_be_recorded(monkeypatch):
    held = []

    def freeing():
        held.append(WHOLE_DEVICE._is_owned())

    monkeypatch.setattr(torch.cuda, "empty_cache", freeing)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (0, 0))
    choice = ModelChoice("mini")
    cache = caching.ModelCache(load=None, menu=None, first=choice)
    cache.add(caching.Loaded(choice, torch.nn.Identity(), live=False))
    weakref.finalize(cache.get(choice).engine, freeing)
    cache.drop_oldest()
    caching._free_bytes(torch.device("cuda"))
    assert held == [True] * 3


def test_presets_that_are_asked_for_together_share_one_model(make_model_cache, monkeypatch):
    async def open_both():
        choices = [ModelChoice("other", preset) for preset in (None, "rough")]
        return await asyncio.gather(*(loader.open(choice, Job()) for choice in choices))

    monkeypatch.setattr(loading, "_warm_up", lambda engine, show: True)
    models = make_model_cache()
    with closing(Worker(room=4)) as worker, closing(Loader(models, worker)) as loader:
        plain, rough = (loaded.engine for loaded in asyncio.run(open_both()))
    assert plain.pipe.unet is rough.pipe.unet and models.count == 1
    assert (plain.model.defaults["steps"], rough.model.defaults["steps"]) == (2, 1)


def test_a_picture_that_lacks_memory_gets_that_of_the_other_models(visit):
    def draw(reason, fits_among):
        def work(task):
            tries.append(visit.models.count)
            if visit.models.count > fits_among:
                raise SdfastError(reason)

        tries, loaded = [], visit.models.get(ModelChoice("b"))
        with suppress(SdfastError):
            asyncio.run(Loader(visit.models, visit.worker).run(loaded, Job(), work))
        return tries

    visit(*"abc")
    assert draw("denoising overflowed", fits_among=0) == [3]
    assert draw("out of memory at 512x512", fits_among=1) == [3, 1]
    assert draw("out of memory at 512x512", fits_among=0) == [1]
    assert visit(*"ba") == "a"


@pytest.mark.parametrize("model", ["mine", "unlisted"])
def test_an_sdxl_presets_lora_in_a_pictures_labels_is_not_missed(make_model_cache, tmp_path, model):
    (tmp_path / "models.toml").write_text('models.mine.base = "random:tiny-sdxl"')
    menu = make_model_cache(model="mine", config=tmp_path / "models.toml").menu
    labels = {"Model": model, "Preset": "live", "LoRAs": "sdxl_lightning_4step_lora:1, ink:0.5"}
    assert menu.recognise(labels) == (model, [], ["This server has no LoRA ink."])
