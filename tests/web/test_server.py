"""What `sdfast ui` adds to the server, without a browser: the page's routes, `/generate` and the login."""

import json
import os
import socket
import time
import urllib.request
from contextlib import closing
from pathlib import Path

import httpx
import numpy as np
import pytest
from gradio_client import Client, handle_file
from gradio_client.exceptions import AppError
from PIL import Image
from PIL.PngImagePlugin import PngInfo
from serving import TEAPOT, generations, opened, png, sketch, until
from typer.testing import CliRunner
from websockets.exceptions import ConnectionClosed
from websockets.sync.client import connect

from sdfast.cli.main import app
from sdfast.inputs.parameters.png import read_parameters
from sdfast.server import limits
from sdfast.server.access import Access
from sdfast.server.pictures import encode, png_url
from sdfast.web.server import serve


def post(url, route, **options):
    """A reply's lines, merged."""
    response = httpx.post(f"{url}studio/{route}", timeout=60, **options).raise_for_status()
    return {key: value for line in response.iter_lines() for key, value in json.loads(line).items()}


@pytest.mark.gpu
def test_on_a_gpu_the_kernels_are_compared_with_stock(make_model_cache):
    with serve(make_model_cache("other", device="cuda"), Access()) as server:
        compared = post(server.url, "compare", json={"scribble": sketch()})
    _, ours = json.loads(compared["report"])["comparisons"][0]["measurements"]
    assert ours["backend"].startswith("cuda") and not ours["fallbacks"]
    assert ours["largest_difference"] <= 8


def test_upload_limits(url):
    assert httpx.post(f"{url}studio/upload", content=bytes(limits.UPLOAD_MB * 2**20 + 1)).status_code == 413
    vast = encode(Image.new("1", (9000, 9000)), "PNG")
    assert post(url, "upload", content=vast)["error"]["message"].startswith("this file has more than 64 m")
    banner = post(url, "upload", content=encode(Image.new("L", (3000, 100)), "PNG"))
    assert banner["blank"]
    assert png(url, scribble=banner["sketch"])


@pytest.mark.parametrize(("size", "restored"), [(64, "64"), ("72x40", "72x40"), (68, "104x72")])
def test_restored_settings_give_the_same_size_again(url, size, restored):
    made = png(url, scribble=sketch(size=(150, 100)), size=size)
    found = post(url, "upload", content=made)
    assert found["settings"]["size"] == restored
    assert [found["settings"].pop(name) for name in ("loras", "reference")] == [[], None]
    assert opened(png(url, scribble=found["sketch"], **found["settings"])).size == opened(made).size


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


def test_the_api_gives_the_pictures_that_the_images_api_gives(url, client):
    paths, details = client.predict(
        handle_file(TEAPOT), prompt="a pot", seed=3, count=2, model="other", api_name="/generate"
    )
    assert [read_parameters(Path(path))[0]["seed"] for path in paths] == ["3", "4"]
    assert (details["model"], details["size"], details["backend"]) == ("other", [64, 64], "torch")
    other = png(url, scribble=png_url(Image.open(TEAPOT)), prompt="a pot", seed=4)
    assert np.abs(np.array(Image.open(paths[1]), int) - opened(other)).max() <= 1


def test_a_model_that_is_named_has_no_preset_unless_that_is_named_too(make_model_cache):
    with (
        serve(make_model_cache("other", preset="rough"), Access()) as server,
        closing(Client(server.url, verbose=False, download_files=False)) as client,
    ):
        calls = [client.predict(api_name="/generate", **named) for named in ({}, {"model": "other"})]
        assert [details["preset"] for _, details in calls] == ["rough", None]
        assert generations(server.url).json()["preset"] == "rough"  # OpenAI's clients always name a model


def test_the_api_redoes_a_part_of_an_upload(client, tmp_path):
    Image.new("RGB", (70, 50), "red").save(image := tmp_path / "image.png")
    Image.linear_gradient("L").resize((70, 50)).point(lambda level: 255 * (level > 127)).save(
        mask := tmp_path / "mask.png"
    )
    files = {"image": handle_file(image), "mask": handle_file(mask)}
    paths, _ = client.predict(**files, denoise=1, model="other", api_name="/generate")
    red = (np.array(Image.open(paths[0])) == (255, 0, 0)).all(axis=-1)
    assert red.shape == (50, 70) and red[:24].all() and not red[30:].all()
    with pytest.raises(AppError, match="mask should be handle_file"):
        client.predict(image=files["image"], mask=str(mask), api_name="/generate")


def test_the_api_takes_only_uploads_and_configured_models(url, client, spy):
    with pytest.raises(AppError, match="no such model"):
        client.predict(handle_file(TEAPOT), model="someone/model", api_name="/generate")
    with pytest.raises(AppError, match="kernels should be a valid boolean"):
        client.predict(handle_file(TEAPOT), kernels="maybe", api_name="/generate")
    with pytest.raises(AppError, match="should be handle_file"):
        client.predict(str(TEAPOT), api_name="/generate")
    with pytest.raises(AppError, match="the scribble is not a PNG"):
        client.predict(handle_file(__file__), api_name="/generate")
    for path in (str(TEAPOT), f"{url}studio/examples/teapot.png"):
        for file in ({"path": path}, {"path": path, "meta": {"_type": "gradio.FileData"}}):
            assert httpx.post(f"{url}gradio_api/call/generate", json={"data": [file]}).status_code == 400
    assert httpx.post(f"{url}gradio_api/call/generate", json={"data": [None] * 99}).status_code == 400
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
            time.sleep(0.3)  # the server looks ten times a second
    else:
        with pytest.raises(httpx.ReadTimeout):
            httpx.post(f"{url}gradio_api/run/generate", json=call, timeout=1)
    until(lambda: spy.cancelled)
    assert not spy.finished


def test_the_cache_is_bounded_and_the_page_adds_nothing_to_it(url, monkeypatch):
    def cached():
        return [path for path in Path(os.environ["GRADIO_TEMP_DIR"]).rglob("*") if path.is_file()]

    before = cached()
    png(url)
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


@pytest.mark.parametrize("route", ["studio/upload", "gradio_api/upload", "v1/images/edits"])
def test_an_abandoned_upload_leaves_one_line_and_no_traceback(url, route, caplog, capfd):
    caplog.set_level("INFO", "sdfast.server")
    head = f"POST /{route} HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9999\r\n"
    head += "Content-Type: multipart/form-data; boundary=x\r\n\r\n--x\r\n"
    with socket.create_connection(("127.0.0.1", httpx.URL(url).port)) as connection:
        connection.sendall(head.encode())
    until(lambda: route in caplog.text)
    assert f"/{route} 499" in caplog.text and "Traceback" not in caplog.text + capfd.readouterr().err


def test_the_login_covers_every_route_and_the_cache_goes_with_the_server(make_model_cache):
    with serve(make_model_cache("other"), Access(login=("artist", "secret"), keys=("key",))) as server:
        cache, url = Path(os.environ["GRADIO_TEMP_DIR"]), server.url
        routes = [f"studio/{name}" for name in ("open", "cancel", "compare", "upload", "reference")]
        for route in [*routes, "gradio_api/call/generate", "gradio_api/upload", "v1/images/edits"]:
            assert httpx.post(url + route, json={"data": []}).status_code == 401
        for route in ("", "studio/setup", "config", "metrics"):
            assert httpx.get(url + route).status_code == 401
        assert httpx.post(f"{url}login", data={"username": "artist", "password": "wrong"}).status_code == 401
        for login in (
            {"auth": ("artist", "secret")},
            {"auth": ("any", "key")},
            {"headers": {"Authorization": "Bearer key"}},
        ):
            with closing(Client(url, **login, verbose=False, download_files=False)) as client:
                assert len(client.predict(handle_file(TEAPOT), api_name="/generate")[0]) == 1

        with httpx.Client(base_url=url) as leaving, httpx.Client(base_url=url) as staying:
            for browser in (leaving, staying):
                browser.post("login", data={"username": "artist", "password": "secret"})
            cookie = {"Cookie": "=".join(*leaving.cookies.items())}
            with connect(f"ws{url[4:]}v1/live", additional_headers=cookie, proxy=None) as live:
                assert leaving.get("logout", follow_redirects=True).url == url
                live.send("{}")
                with pytest.raises(ConnectionClosed, match="unauthorized"):
                    live.recv(30)
            assert httpx.get(f"{url}studio/setup", headers=cookie).status_code == 401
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
