"""The server, without a browser: several clients, the API, limits and access."""

import base64
import io
import json
import os
import socket
import threading
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack, closing
from itertools import islice
from pathlib import Path

import httpx
import numpy as np
import pytest
from gradio_client import Client, handle_file
from gradio_client.exceptions import AppError
from PIL import Image, ImageDraw
from PIL.PngImagePlugin import PngInfo
from sdfast.web.worker import Task, Worker
from typer.testing import CliRunner

from sdfast import SdfastError
from sdfast.cli.main import app
from sdfast.inputs.parameters.png import read_parameters
from sdfast.inputs.request import PICTURES, Request
from sdfast.resources import resource
from sdfast.server.access import Access
from sdfast.server.menu import Lora
from sdfast.server.pictures import Generation, encode, png_url
from sdfast.web import limits
from sdfast.web.server import serve

TEAPOT = resource("assets", "examples", "teapot.png")


def sketch(offset=0, size=(128, 128)):
    image = Image.new("L", size, "white")
    ImageDraw.Draw(image).ellipse((10 + 5 * offset, 20, 70 + 5 * offset, 100), outline="black", width=3)
    return png_url(image)


def post(url, route, **options):
    """A reply's lines, merged."""
    response = httpx.post(f"{url}studio/{route}", timeout=60, **options).raise_for_status()
    return {key: value for line in response.iter_lines() for key, value in json.loads(line).items()}


def render(url, **order):
    return post(url, "render", json={"sketch": sketch(), "model": "other"} | order)


def until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_eight_clients_at_once_each_get_their_own_picture(url):
    def picture(i):
        settings = {"seed": i, "prompt": "ab"[i % 2], "sampler": ("lcm", "ddim", "euler-a")[i % 3]}
        return render(url, sketch=sketch(i), settings=settings, kernels=i < 5)["pngs"][0]

    alone = [picture(i) for i in range(8)]
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(picture, range(8))) == alone
    assert len(set(alone)) == 8


def test_visitors_loras_do_not_mix_and_reload_nothing(url, spy, client, model_folder):
    picks = [[], [{"name": "paper"}], [{"name": "paper", "strength": -0.5}], [{"name": "styles/ink, <b>wet"}]]

    def picture(loras):
        return render(url, loras=loras, settings={"seed": 1, "steps": 1})["pngs"][0]

    alone, engine = [picture(loras) for loras in picks], spy.engine
    error = render(url, loras=[{"name": "xl"}])["error"]
    assert "xl.safetensors" in error and str(model_folder) not in error
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(picture, picks[::-1])) == alone[::-1]
    assert len({Image.open(io.BytesIO(base64.b64decode(png[22:]))).tobytes() for png in alone}) == 4

    picture(picks[1])
    paths, _ = client.predict(handle_file(TEAPOT), model="other", api_name="/generate")
    assert "LoRAs" not in read_parameters(Path(paths[0]))[1] and spy.engine is engine


def test_the_flags_loras_stay_beside_the_picked_and_new_files_are_listed(make_model_cache, model_folder):
    model_cache = make_model_cache(model="dream", models=model_folder, lora=["paper:0.5"])
    menu, engine = model_cache.menu, model_cache.load(model_cache.first)
    assert [name for name in menu.models if "dream" in name] == [model_cache.first.model] == ["mine/dream"]
    picked = [{"name": "styles/ink, <b>wet", "strength": 0.25}]
    engine.set_loras(menu.lora_files([Lora(**picked[0])]))
    labels = engine.model.labels
    assert labels["LoRAs"] == "paper:0.5, ink, <b>wet:0.25"
    labels["LoRAs"] += ", new:1"
    assert menu.recognise(labels) == ("mine/dream", picked, ["This server has no LoRA new."])
    (new := model_folder / "loras/new.safetensors").touch()
    menu.refresh()
    new.unlink()
    assert "new" in menu.loras


@pytest.mark.gpu
def test_on_a_gpu_clients_share_the_kernels_and_compare_them_with_stock(make_model_cache):
    with serve(make_model_cache(device="cuda"), Access()) as server:
        server.wait_until_ready()

        def picture(i):
            return render(server.url, sketch=sketch(i), settings={"seed": i}, kernels=i % 3 > 0)["pngs"][0]

        alone = [picture(i) for i in range(6)]
        with ThreadPoolExecutor(6) as pool:
            assert list(pool.map(picture, range(6))) == alone
        compared = post(server.url, "compare", json={"sketch": sketch(), "model": "other"})
    _, ours = json.loads(compared["report"])["comparisons"][0]["measurements"]
    assert ours["backend"].startswith("cuda") and not ours["fallbacks"]
    assert ours["largest_difference"] <= 8


def test_waiting_work_is_bounded_and_hanging_up_frees_it(url, spy):
    spy.gate.clear()
    with httpx.Client(timeout=60) as client:
        request = client.build_request("POST", f"{url}studio/render", json={"sketch": sketch()})
        running = client.send(request, stream=True)
        until(lambda: spy.started)
        waiting = [client.send(request, stream=True) for _ in range(limits.WAITING_JOBS)]
        lines = [response.iter_lines() for response in waiting]
        assert all("status" in json.loads(next(each)) for each in lines)
        assert "busy" in render(url, model=None)["error"]  # another model would first wait to load
        for response in waiting:
            response.close()
        probe = client.build_request("POST", request.url, json={"sketch": sketch(), "settings": {"seed": 0}})
        until(lambda: "Next in line (now generating)" in next_status(client, probe))
        running.close()
    until(lambda: spy.cancelled)
    spy.gate.set()
    assert "pngs" in render(url, model=None, settings={"size": 64, "steps": 1})
    assert len([result for result in spy.finished if result.request.seed != 0]) == 1


@pytest.mark.parametrize(("route", "ahead"), [("render", 1), ("compare", 0)])
def test_the_next_picture_is_prepared_beside_a_picture_but_not_beside_a_comparison(url, spy, route, ahead):
    order = {"sketch": sketch(), "model": "other", "runs": 1}
    render(url)
    spy.reset()
    spy.gate.clear()
    with httpx.Client(base_url=f"{url}studio/", timeout=60) as client, ExitStack() as visitors:
        running = visitors.enter_context(client.stream("POST", route, json=order))
        until(lambda: spy.started)
        waiting = []
        for place in ("Next in line", "Waiting for 2"):
            waiting.append(visitors.enter_context(client.stream("POST", "render", json=order)).iter_lines())
            assert any(place in line for line in islice(waiting[-1], 300))  # 30 s
        until(lambda: len(spy.prepared) > ahead)
        assert (len(spy.started), len(spy.prepared)) == (1, 1 + ahead)
        running.close()
        until(lambda: spy.cancelled)
        spy.gate.set()
        assert all("pngs" in list(lines)[-1] for lines in waiting)
    assert [thread for thread, _ in spy.prepared[1:]] == ["sdfast-preparer"] * 2


def test_a_prompt_is_read_with_its_own_loras_in_place(url, spy):
    render(url, loras=[{"name": "paper"}])
    assert len(spy.prepared[-1][1]) == 1
    render(url)
    assert spy.prepared[-1][1] == ()


def test_a_prompt_is_read_again_if_the_job_before_changes_the_loras(url, spy, model_folder):
    render(url)
    generation = Generation(spy.engine, Request(scribble=TEAPOT), kernels=True)
    spy.reset()
    generation.prepare()
    spy.engine.set_loras([str(model_folder / "loras/paper.safetensors")])
    assert "LoRAs" not in generation.run(Task(generation.run)).labels
    assert [loras for _, loras in spy.prepared] == [(), ()]


def test_a_job_that_runs_alone_waits_for_a_preparation_whose_visitor_has_left():
    def prepare():
        begun.set()
        may_end.wait(30)
        events.append("prepared")

    begun, may_end, events = threading.Event(), threading.Event(), []
    with closing(Worker(room=2)) as worker:
        left = worker.submit(lambda task: events.append("run"), prepare=prepare)
        assert begun.wait(30)
        worker.cancel(left)
        alone = worker.submit(lambda task: events.append("alone"), urgent=True).outcome
        wait([alone], 0.05)  # its chance to start too early
        may_end.set()
        alone.result(30)
    assert events == ["prepared", "alone"]


def next_status(client, request):
    response = client.send(request, stream=True)
    line = next(response.iter_lines())
    response.close()
    return line


@pytest.mark.parametrize(
    ("order", "message"),
    [
        ({"model": "someone/model"}, "no such model"),
        ({"model": str(resource("assets"))}, "no such model"),
        ({"preset": "../rough"}, "no such preset"),
        ({"sketch": str(TEAPOT)}, "did not arrive as a PNG"),
        ({"image": str(TEAPOT)}, "the image did not arrive as a PNG"),
        ({"mask": sketch()}, "a mask needs the image"),
        ({"sketch": sketch()[:-200]}, "cannot read the image"),
        ({"sketch": sketch(size=(2049, 128))}, "larger than 2048"),
        ({"settings": {"prompt": "a" * 5001}}, "at most 5000 characters"),
        ({"settings": {"count": 12, "size": 2048}}, "limit of 16 million pixels"),
        ({"settings": {"steps": 0}}, "steps should be from 1 to 100"),
        ({"settings": {"lora": "file"}}, "unknown setting"),
        ({"loras": [{"name": "../loras/paper"}]}, "no LoRA"),
        ({"loras": [{"name": "paper", "strength": 2.5}]}, "from -2 to 2"),
        ({"loras": [{"name": "paper"}] * 9}, "at most 8"),
    ],
)
def test_a_bad_order_is_refused_in_words(url, spy, order, message):
    assert message in render(url, **order)["error"]
    assert not spy.finished


@pytest.mark.parametrize(
    ("settings", "fields"),
    [
        ({"steps": 0, "sampler": "seed"}, ["steps", "sampler"]),
        ({"control_start": 0.9, "control_end": 0.1}, ["control_start", "control_end"]),
        ({"count": 12, "size": 2048}, ["count", "size"]),
    ],
)
def test_an_error_about_settings_names_their_fields(url, settings, fields):
    assert render(url, settings=settings)["fields"] == fields


@pytest.mark.parametrize("mode", ["RGBA", "P"])
def test_a_redone_picture_keeps_its_opacity_and_its_preview_is_on_white(url, mode):
    image, mask = Image.new("RGBA", (64, 64)), Image.new("L", (64, 64))
    image.paste("red", (0, 0, 40, 40))
    mask.paste(255, (8, 8, 32, 32))
    reply = render(url, image=png_url(image.convert(mode)), mask=png_url(mask))
    preview, png = (
        Image.open(io.BytesIO(base64.b64decode(each.partition(",")[2])))
        for each in (reply["preview"], reply["pngs"][0])
    )
    assert min(preview.getpixel((60, 60))) > 250 and png.getpixel((60, 60))[3] == 0


def test_settings_cannot_name_a_file(url, spy):
    render(url, settings=dict.fromkeys(PICTURES, str(TEAPOT)))
    assert {name: image.size for name, image in spy.started[0][0].pictures.items()} == {
        "scribble": (128, 128)
    }


def test_an_unforeseen_fault_is_logged_and_the_next_job_runs(capsys):
    worker = Worker(room=2)
    failing, following = worker.submit(lambda task: 1 / 0), worker.submit(lambda task: "done")
    assert following.outcome.result() == "done"
    worker.close()
    with pytest.raises(SdfastError, match=r"a fault \(ZeroDivisionError\)"):
        failing.outcome.result()
    assert "Traceback" in capsys.readouterr().err


def test_running_and_waiting_jobs_are_told_that_the_server_stopped():
    def work(task):
        while True:
            task.report("Generating")
            time.sleep(0.01)

    worker = Worker(room=2)
    tasks = [worker.submit(work), worker.submit(work)]
    until(lambda: tasks[0].status["doing"] == "Generating")
    worker.close()
    assert all("the server stopped" in str(task.outcome.exception()) for task in tasks)


def test_upload_limits(url):
    assert httpx.post(f"{url}studio/upload", content=bytes(limits.UPLOAD_MB * 2**20 + 1)).status_code == 413
    vast = encode(Image.new("1", (9000, 9000)), "PNG")
    assert post(url, "upload", content=vast)["error"].startswith("this file has more than 64 million pixels")
    banner = post(url, "upload", content=encode(Image.new("L", (3000, 100)), "PNG"))
    assert banner["blank"]
    assert "pngs" in render(url, sketch=banner["sketch"])


@pytest.mark.parametrize(("size", "restored"), [(64, "64"), ("72x40", "72x40"), (68, "104x72")])
def test_restored_settings_give_the_same_size_again(url, size, restored):
    made = render(url, sketch=sketch(size=(150, 100)), settings={"size": size})
    found = post(url, "upload", content=base64.b64decode(made["pngs"][0].partition(",")[2]))
    assert found["settings"]["size"] == restored
    assert [found["settings"].pop(name) for name in ("loras", "reference")] == [[], None]
    assert (
        render(url, sketch=found["sketch"], settings=found["settings"])["details"]["size"]
        == made["details"]["size"]
    )


def test_a_picture_from_automatic1111_gives_its_settings_and_leaves_the_drawing(url):
    info = PngInfo()
    text = "a fox\nNegative prompt: blur\nSteps: 12, Sampler: Euler a, CFG scale: 7, Seed: 5, Size: 640x512"
    info.add_text("parameters", text)
    found = post(url, "upload", content=encode(Image.new("RGB", (64, 64)), "PNG", pnginfo=info))
    expected = {"prompt": "a fox", "steps": 12, "sampler": "euler-a", "seed": 5}
    assert expected.items() <= found["settings"].items()
    assert "sketch" not in found and "size" not in found["settings"]
    assert found["notices"] == ["Not taken from the picture: size: 640x512."]


@pytest.fixture(scope="module")
def client(served, tmp_path_factory):
    client = Client(served[0], verbose=False, download_files=tmp_path_factory.mktemp("downloads"))
    yield client
    client.close()


def test_the_api_gives_the_pictures_that_the_page_gives(url, client):
    paths, details = client.predict(
        handle_file(TEAPOT), prompt="a pot", seed=3, count=2, model="other", api_name="/generate"
    )
    assert [read_parameters(Path(path))[0]["seed"] for path in paths] == ["3", "4"]
    assert (details["model"], details["size"], details["backend"]) == ("other", [64, 64], "torch")
    settings = {"prompt": "a pot", "seed": 3, "count": 2}
    page = render(url, sketch=png_url(Image.open(TEAPOT)), settings=settings)["pngs"][1]
    assert np.array_equal(Image.open(paths[1]), Image.open(io.BytesIO(base64.b64decode(page.split(",")[1]))))


def test_the_api_redoes_a_part_of_an_upload_and_no_visitor_names_a_controlnet(url, client, tmp_path):
    Image.new("RGB", (70, 50), "red").save(image := tmp_path / "image.png")
    Image.linear_gradient("L").resize((70, 50)).save(mask := tmp_path / "mask.png")
    files = {"image": handle_file(image), "mask": handle_file(mask)}
    paths, _ = client.predict(**files, denoise=1, model="other", api_name="/generate")
    red = (np.array(Image.open(paths[0])) == (255, 0, 0)).all(axis=-1)
    assert red.shape == (50, 70) and red[:24].all() and not red[30:].all()
    with pytest.raises(AppError, match="mask should be handle_file"):
        client.predict(image=files["image"], mask=str(mask), api_name="/generate")
    settings = {"controls": f"model=0,map={image}"}
    assert "ControlNet" in render(url, sketch=png_url(Image.open(TEAPOT)), settings=settings)["error"]


def test_the_api_takes_only_uploads_and_configured_models(url, client, spy):
    with pytest.raises(AppError, match="no such model"):
        client.predict(handle_file(TEAPOT), model="someone/model", api_name="/generate")
    with pytest.raises(AppError, match="kernels should be true or false, not 'maybe'"):
        client.predict(handle_file(TEAPOT), kernels="maybe", api_name="/generate")
    with pytest.raises(AppError, match="should be handle_file"):
        client.predict(str(TEAPOT), api_name="/generate")
    with pytest.raises(AppError, match="the scribble is not a PNG"):
        client.predict(handle_file(__file__), api_name="/generate")
    for path in (str(TEAPOT), f"{url}studio/examples/teapot.png"):
        for file in ({"path": path}, {"path": path, "meta": {"_type": "gradio.FileData"}}):
            assert httpx.post(f"{url}gradio_api/call/generate", json={"data": [file]}).status_code == 400
    assert not spy.finished


@pytest.mark.parametrize(
    ("kernels", "backend"), [("false", None), ("Off", None), (0, None), ("true", "torch")]
)
def test_the_api_reads_a_switch_given_as_text(client, kernels, backend):
    _, details = client.predict(handle_file(TEAPOT), model="other", kernels=kernels, api_name="/generate")
    assert details["backend"] == backend


@pytest.mark.parametrize("queued", [True, False])
def test_an_api_job_ends_when_its_client_leaves(url, spy, queued):
    path = httpx.post(f"{url}gradio_api/upload", files={"files": ("a.png", TEAPOT.read_bytes())}).json()[0]
    call = {"data": [{"path": path, "meta": {"_type": "gradio.FileData"}}]}  # the rest may be left out
    spy.gate.clear()
    if queued:
        event = httpx.post(f"{url}gradio_api/call/generate", json=call).json()["event_id"]
        with httpx.stream("GET", f"{url}gradio_api/call/generate/{event}"):
            until(lambda: spy.started)
    else:
        with pytest.raises(httpx.ReadTimeout):
            httpx.post(f"{url}gradio_api/run/generate", json=call, timeout=1)
    until(lambda: spy.cancelled)
    assert not spy.finished


def test_the_cache_is_bounded_and_the_page_adds_nothing_to_it(url, monkeypatch):
    def cached():
        return [path for path in Path(os.environ["GRADIO_TEMP_DIR"]).rglob("*") if path.is_file()]

    before = cached()
    render(url)
    post(url, "upload", content=TEAPOT.read_bytes())
    assert cached() == before

    monkeypatch.setattr(limits, "CACHE_MB", 1)
    for i in range(8):
        reply = httpx.post(f"{url}gradio_api/upload", files={"files": ("a.png", bytes([i]) * 400_000)})
    assert sum(path.stat().st_size for path in cached()) <= 2**20 + 400_000
    assert Path(reply.json()[0]) in cached()


def test_without_a_login_it_answers_only_its_own_page(url):
    assert httpx.get(url, headers={"Host": "other.invalid"}).status_code == 403
    for route in ("studio/open", "gradio_api/call/generate"):
        assert httpx.post(url + route, json={}, headers={"Sec-Fetch-Site": "cross-site"}).status_code == 403
    assert httpx.get(f"{url}studio/setup").json()["login"] is False
    config = httpx.get(f"{url}config").json()
    assert config["analytics_enabled"] is False and config["run_history"] is False


def test_the_login_covers_every_route_and_the_cache_goes_with_the_server(make_model_cache):
    with serve(make_model_cache(model="other"), Access(login=("artist", "secret"))) as server:
        cache = Path(os.environ["GRADIO_TEMP_DIR"])
        routes = [f"studio/{name}" for name in ("open", "render", "compare", "upload", "reference")]
        for route in [*routes, "gradio_api/call/generate", "gradio_api/upload"]:
            assert httpx.post(server.url + route, json={"sketch": sketch(), "data": []}).status_code == 401
        assert httpx.get(f"{server.url}studio/setup").status_code == 401
        client = Client(server.url, auth=("artist", "secret"), verbose=False, download_files=False)
        assert len(client.predict(handle_file(TEAPOT), api_name="/generate")[0]) == 1
        client.close()

        with httpx.Client(base_url=server.url) as leaving, httpx.Client(base_url=server.url) as staying:
            for browser in (leaving, staying):
                browser.post("login", data={"username": "artist", "password": "secret"})
            cookies = dict(leaving.cookies)
            assert leaving.get("logout", follow_redirects=True).url == server.url
            assert httpx.get(f"{server.url}studio/setup", cookies=cookies).status_code == 401
            assert staying.get("studio/setup").json()["login"] is True
    assert not cache.exists()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--auth", "artist"], "should be USER:PASSWORD"),
        (["--auth", "a:b", "--no-auth"], "not both"),
        (["--preset", "slow"], "no preset 'slow'"),
        (["--model", "sd15"], "no such file or folder"),  # a model that was asked for is never replaced
    ],
)
def test_the_command_refuses_in_one_line(web_config, flags, message):
    result = CliRunner().invoke(app, ["ui", "--config", str(web_config), *flags])
    assert result.exit_code == 1
    assert message in result.stderr


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "studio.invalid"])
def test_another_host_needs_a_login_or_an_opt_out(host):
    with pytest.raises(SdfastError, match="add --auth USER:PASSWORD"):
        Access.from_flags(host, None, auth=None, no_auth=False)
    assert Access.from_flags(host, None, auth="artist:a:b", no_auth=False).login == ("artist", "a:b")
    assert Access.from_flags(host, None, auth=None, no_auth=True).open_to_all


def test_it_starts_behind_a_proxy_with_no_exemption_and_leaves_it_to_downloads(make_model_cache, monkeypatch):
    model_cache = make_model_cache(model="other")
    load, proxies = model_cache.load, []
    model_cache.load = lambda choice: proxies.append(urllib.request.getproxies()) or load(choice)
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
            monkeypatch.delenv(name)
        monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{deaf.getsockname()[1]}")
        with serve(model_cache, Access()) as server:
            server.wait_until_ready()
            assert httpx.get(server.url, trust_env=False).status_code == 200
    assert proxies == [{"http": os.environ["http_proxy"]}]


def test_a_port_in_use(make_model_cache):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        access = Access(port=taken.getsockname()[1])
        with pytest.raises(SdfastError, match="cannot listen on"), serve(make_model_cache(), access):
            pass
