"""Models being downloaded, loaded and dropped while the server has visitors."""

import asyncio
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from threading import Event

import httpx
import pytest
import torch
from huggingface_hub import constants
from mock_hub import BASE, Stall
from PIL import Image
from serving import generations, live, png, sketch, until, waiting_for

from sdfast import Request, SdfastError
from sdfast.backends.streams import WHOLE_DEVICE
from sdfast.engine.packs import Packs
from sdfast.errors import OutOfMemory, about
from sdfast.models.parts.extras import Extras
from sdfast.models.sources.locations import DownloadError
from sdfast.models.sources.waits import report, waiting
from sdfast.server import loader as loading
from sdfast.server import model_cache as caching
from sdfast.server.access import Access
from sdfast.server.failures import failure_of
from sdfast.server.hosting import serve
from sdfast.server.jobs import Job
from sdfast.server.loader import Loader
from sdfast.server.model_cache import ModelChoice
from sdfast.server.worker import Worker

SMALL = Request(scribble=Image.new("L", (32, 32)), size=32, steps=1)


def partial_files():
    return list(Path(constants.HF_HUB_CACHE).rglob("*.incomplete"))


def test_a_download_is_shared_outlives_a_reload_and_holds_up_nobody_else(
    hub, make_model_cache, tmp_path, monkeypatch
):
    monkeypatch.setattr(loading, "_GIVEN_UP_SECONDS", 0)
    (tmp_path / "models.toml").write_text("""
        models.other = { extends = "mini", defaults = { size = 64, steps = 1 } }
        models.third = { extends = "other" }
    """)
    unet = f"{BASE}/unet/diffusion_pytorch_model.safetensors"
    downloading = "Downloading stable-diffusion-v1-5/unet"
    models = make_model_cache("other", config=tmp_path / "models.toml")
    with Stall(hub, "unet/diffusion") as stall, serve(models, Access()) as server:
        url = server.url
        with waiting_for(url, downloading, model="sd15"), waiting_for(url, downloading, model="sd15"):
            assert stall.reached.wait(30)
        assert png(url) and png(url, model="third")  # which has yet to be loaded
        with waiting_for(url, downloading, model="sd15"):
            assert partial_files() and hub.downloads.count(unet) == 1
        server.service.loader.give_up(ModelChoice("sd15"))
        until(lambda: not partial_files())

        with waiting_for(url, downloading, model="sd15") as visitor:
            server.service.close()
            assert visitor.outcome()["status"] == 503


def test_health_tells_alive_from_ready_and_requests_get_503_until_then(make_model_cache):
    def seen():
        responses = [httpx.get(url + route) for route in ("health/live", "health")] + [generations(url)]
        assert ("retry-after" in responses[2].headers) == (responses[2].status_code == 503)
        return responses[1].json()["state"], [response.status_code for response in responses]

    def slow(choice):
        with waiting():
            arrived.wait(30)
        return load(choice)

    models, arrived = make_model_cache("other"), Event()
    load, models.load = models.load, slow
    with serve(models, Access()) as server:
        url = server.url
        assert seen() == ("loading", [200, 503, 503])
        with live(url) as visitor:  # a socket waits instead
            visitor.send()
            arrived.set()
            assert visitor.outcome()["model"] == "other"
        server.wait_until_ready()
        assert seen() == ("ready", [200, 200, 200])
        server.service.close()
        assert seen() == ("stopping", [200, 503, 503])


def test_a_faulty_entry_of_the_config_costs_only_itself(make_model_cache, tmp_path, caplog):
    (tmp_path / "models.toml").write_text("""
        models.sd15 = { bass = "mine" }
        models.other = { extends = "mini", defaults = { size = 32, steps = 1 } }
    """)
    with serve(make_model_cache("other", config=tmp_path / "models.toml"), Access()) as server:
        server.wait_until_ready()
        assert png(server.url) and "models.sd15.bass: unknown key" in caplog.text
        message = generations(server.url, model="sd15").json()["error"]["message"]
    assert message == "sd15 could not be loaded: models.toml: models.sd15.bass: unknown key"


def test_a_picture_by_the_stand_in_model_says_so(make_model_cache):
    with serve(make_model_cache(), Access()) as server:
        assert server.wait_until_ready() == "mini"
        reply = generations(server.url, model=None, size=32, steps=1).json()
    assert reply["model"] == "mini" and reply["notices"][0].startswith("sd15 could not be loaded")


def test_an_ip_adapter_is_waited_for_beside_the_worker(url, monkeypatch):
    def download(extras, model, request):
        with waiting():
            while not arrived.wait(0.01):
                report("Downloading an encoder")
        raise DownloadError("an/encoder", "the hub is away")

    arrived = Event()
    monkeypatch.setattr(Extras, "load", download)
    with ThreadPoolExecutor() as pool, ExitStack() as stack:
        stack.callback(arrived.set)
        call = pool.submit(generations, url, reference=sketch())
        with waiting_for(url, "Downloading an", reference=sketch()) as visitor:
            assert png(url)
            arrived.set()
            assert visitor.outcome()["error"]["message"].endswith("the hub is away")
        assert call.result().json()["error"]["code"] == "load_failed"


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


def test_a_broken_model_evicts_nothing_and_keeps_its_path_to_the_log(visit, web_config, caplog):
    visit.models.room = 1
    visit("a")
    with pytest.raises(SdfastError) as refusal:
        visit("sd15")
    assert (
        str(refusal.value) == "sd15 could not be loaded: cannot load absent: there is no such file or folder"
    )
    assert str(web_config.parent) in caplog.text
    assert visit("a") == ""


def test_a_model_that_lacks_only_memory_takes_the_place_of_the_oldest(visit):
    def load(choice):
        if visit.models.count > 1:
            raise OutOfMemory("out of memory")
        return fits(choice)

    visit(*"ab")
    fits, visit.models.load = visit.models.load, load
    assert visit(*"cb") == "c"
    assert not visit.models.get(ModelChoice("a"))


def test_memory_that_runs_out_as_a_model_is_packed_is_taken_from_idle_models(make_model_cache, monkeypatch):
    def cramped(*arguments):
        if idle() is not None or full:
            raise torch.OutOfMemoryError
        return roomy(*arguments)

    def open_model(name):
        return asyncio.run(loader.open(ModelChoice(name), Job()))

    models, roomy, full = make_model_cache(), Packs.network, False
    monkeypatch.setattr(loading, "_warm_up", lambda engine, show: engine.generate(SMALL))
    with closing(Worker(room=4)) as worker, closing(Loader(models, worker)) as loader:
        idle = weakref.ref(open_model("mini").engine.model.pipe.unet)
        monkeypatch.setattr(Packs, "network", cramped)
        assert open_model("other").live and models.count == 1
        full = True
        with pytest.raises(SdfastError, match=r"mini could not be loaded: .*out of memory"):
            open_model("mini")


def test_pictures_are_made_while_a_load_waits_but_not_while_it_changes_pytorch(visit, engine):
    def load(choice):
        torch.set_default_dtype(torch.float16)
        picture = visit.worker.submit(Job(), lambda job: torch.get_default_dtype())
        seen.append(picture.status["doing"])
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
    }.items():
        assert str(failure_of(SdfastError(message))) == shown


@pytest.mark.parametrize(
    "path", ["/home/ann/My Models/x.safetensors", "~/a/x.safetensors", "a/x.safetensors"]
)
def test_an_error_that_begins_with_its_path_keeps_its_cause(path):
    with pytest.raises(SdfastError) as raised, about(path):
        raise SdfastError(f"{path} is a LoRA, not a VAE")
    assert str(failure_of(raised.value)) == "x.safetensors is a LoRA, not a VAE"


def test_a_refused_checkpoint_gives_its_cause_and_no_path(url, model_folder):
    (checkpoint := model_folder / "diffusers/ink.safetensors").symlink_to(
        model_folder / "loras/xl.safetensors"
    )
    try:
        message = generations(url, model="ink").json()["error"]["message"]
    finally:
        checkpoint.unlink()
    assert message.startswith("ink could not be loaded: ink.safetensors is a LoRA")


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
    assert plain.card is rough.card and models.count == 1
    assert (plain.model.defaults["steps"], rough.model.defaults["steps"]) == (2, 1)


def test_a_picture_that_lacks_memory_gets_that_of_the_other_models(visit):
    def draw(error, fits_among):
        def work():
            tries.append(visit.models.count)
            if visit.models.count > fits_among:
                raise error

        tries = []
        with suppress(SdfastError):
            visit.models.within_memory(ModelChoice("b"), work)
        return tries

    visit(*"abc")
    assert draw(SdfastError("denoising overflowed"), fits_among=0) == [3]
    assert draw(OutOfMemory(), fits_among=1) == [3, 1]
    assert draw(OutOfMemory(), fits_among=0) == [1]
    assert visit(*"ba") == "a"


@pytest.mark.parametrize("model", ["mine", "unlisted"])
def test_an_sdxl_presets_lora_in_a_pictures_labels_is_not_missed(make_model_cache, tmp_path, model):
    (tmp_path / "models.toml").write_text('models.mine.base = "random:tiny-sdxl"')
    menu = make_model_cache(model="mine", config=tmp_path / "models.toml").menu
    labels = {"Model": model, "Preset": "live", "LoRAs": "sdxl_lightning_4step_lora:1, ink:0.5"}
    assert menu.recognise(labels) == (model, [], ["This server has no LoRA ink."])
