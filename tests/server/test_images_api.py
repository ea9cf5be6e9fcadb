"""OpenAI's Images API, through the `openai` package, curl and plain HTTP."""

import json
import logging
import shutil
import socket
import subprocess
import sys

import httpx
import numpy as np
import pytest
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families
from safetensors.torch import load_file, save_file
from serving import TEAPOT, generations, opened, png, sketch, until

from sdfast import Request
from sdfast.inputs.parameters.png import read_parameters
from sdfast.resources import resource
from sdfast.server import limits, log
from sdfast.server.orders import SETTINGS, Lora
from sdfast.server.pictures import encode, png_url


@pytest.fixture
def client(url):
    openai = pytest.importorskip("openai")
    with openai.OpenAI(base_url=f"{url}v1", api_key="unused", max_retries=0) as client:
        yield client


def test_the_openai_package_gets_the_engines_pictures_from_a_prompt_alone(client, spy, tmp_path):
    reply = client.images.generate(
        model="dall-e-3", prompt="a red shape", n=2, size="64x48", quality="hd", extra_body={"seed": 7}
    )
    expected = spy.engine.generate(Request(prompt="a red shape", count=2, size="64x48", seed=7)).images
    assert [opened(each.b64_json).tobytes() for each in reply.data] == [each.tobytes() for each in expected]
    assert [(each.seed, each.withheld) for each in reply.data] == [(7, False), (8, False)]
    assert (reply.model, reply.size, reply.notices) == ("other", "64x48", ["sdfast ignores quality."])
    assert reply.timings["denoise"] > 0 and reply.server_timings["encode"] > 0
    assert read_parameters(opened(reply.data[1].b64_json))[0]["seed"] == "8"


def test_variations_keep_their_seed_and_count_their_own(url):
    reply = generations(url, n=2, seed=7, variation_seed=3, variation_strength=0.2).json()
    assert [(each["seed"], each["variation_seed"]) for each in reply["data"]] == [(7, 3), (7, 4)]


@pytest.mark.parametrize("format", ["jpeg", "webp"])
def test_other_formats_and_data_urls(client, format):
    reply = client.images.generate(prompt="", output_format=format, response_format="url")
    kind, _, content = reply.data[0].url.partition(";base64,")
    assert (kind, opened(content).format) == (f"data:image/{format}", format.upper())


def test_the_openai_package_lists_models_and_reads_errors(client):
    import openai

    listed = client.models.list()
    assert [model.id for model in listed if model.default] == ["other"]
    assert "paper" in listed.loras and "rough" in listed.presets and listed.vaes == []
    assert client.models.retrieve("mine/dream").id == "mine/dream"
    with pytest.raises(openai.NotFoundError):
        client.models.retrieve("absent")
    with pytest.raises(openai.BadRequestError) as refusal:
        client.images.generate(prompt="", n=13)
    assert (refusal.value.param, refusal.value.code) == ("n", "bad_request")


@pytest.mark.parametrize("marked_in", ["mask", "image"])
def test_an_edit_redoes_what_is_transparent(client, spy, marked_in):
    files = dict.fromkeys({"image", marked_in}, encode(Image.new("RGB", (70, 50), "red"), "PNG"))
    marks = Image.new("RGBA", (70, 50), "red")
    marks.paste(0, (0, 25, 70, 50))
    files[marked_in] = encode(marks, "PNG")
    extras = {"loras": [{"name": "paper", "strength": 0.5}], "guess_mode": True}
    reply = client.images.edit(**files, prompt="a blue shape", extra_body=extras)
    picture = opened(reply.data[0].b64_json)
    red = (np.array(picture) == (255, 0, 0)).all(axis=-1)
    assert picture.mode == "RGB" and red[:25].all() and not red[35:].any()
    assert "paper:0.5" in picture.text["parameters"]
    assert spy.finished[0].request.guess_mode and spy.finished[0].request.denoise == 1


def test_an_edit_with_nothing_transparent_starts_from_the_whole_image(url, spy):
    image = png_url(Image.new("RGB", (64, 64), "red"))
    reply = httpx.post(f"{url}v1/images/edits", json={"images": [{"image_url": image}], "denoise": 0}).json()
    assert opened(reply["data"][0]["b64_json"]).getcolors() == [(64 * 64, (255, 0, 0))]
    opaque = png_url(Image.new("RGBA", (64, 64), (0, 0, 0, 200)))
    refusal = httpx.post(f"{url}v1/images/edits", json={"image": image, "mask": opaque})
    assert (refusal.status_code, refusal.json()["error"]["param"]) == (400, "mask")


@pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")
def test_curl_gets_the_same_picture_by_json_and_by_form(url):
    def curl(*flags):
        command = ["curl", "-sS", "--noproxy", "*", f"{url}v1/images/generations", *flags]
        return json.loads(subprocess.check_output(command))["data"][0]["b64_json"]

    body = {"prompt": "a pot", "seed": 1, "loras": ["paper:0.5"], "scribble": png_url(Image.open(TEAPOT))}
    form = ["-F", "prompt=a pot", "-F", "seed=1", "-F", "loras=paper:0.5", "-F", f"scribble=@{TEAPOT}"]
    assert opened(curl("-d", json.dumps(body))).tobytes() == opened(curl(*form)).tobytes()


def test_a_further_controlnet_is_named_from_the_servers_list(url, model_folder):
    (model_folder / "controlnet").mkdir()
    (model_folder / "controlnet/lines").symlink_to(resource("assets", "mini", "controlnet"))
    pictures = [
        opened(png(url, seed=1, controls=controls)).tobytes()
        for controls in ([], *([{"model": "lines", "map": sketch(9), "strength": each}] for each in (0, 1)))
    ]
    assert pictures[0] == pictures[1] != pictures[2]
    assert httpx.get(f"{url}v1/models").json()["controlnets"] == ["lines"]
    shutil.rmtree(model_folder / "controlnet")


def test_a_lora_that_is_rewritten_under_its_name_is_read_again(url, model_folder):
    tensors, file = (
        load_file(model_folder / "loras/paper.safetensors"),
        model_folder / "loras/wet.safetensors",
    )
    save_file(tensors, file)
    first = opened(png(url, seed=1, loras=["wet"])).tobytes()
    save_file(
        {name: -tensor if "up" in name.split(".")[1] else tensor for name, tensor in tensors.items()}, file
    )
    second = opened(png(url, seed=1, loras=["wet"])).tobytes()
    file.unlink()
    assert first != second == opened(png(url, seed=1, loras=["paper:-1"])).tobytes()


def test_the_flags_loras_stay_beside_the_picked_and_new_files_are_listed(make_model_cache, model_folder):
    models = make_model_cache("dream", models=model_folder, loras=["paper:0.5"])
    menu, engine = models.menu, models.load(models.first)
    assert [name for name in menu.models if "dream" in name] == [models.first.model] == ["mine/dream"]
    picked = [{"name": "styles/ink, <b>wet", "strength": 0.25}]
    engine.set_loras(menu.lora_files([Lora(**picked[0])]))
    labels = engine.model.labels
    assert labels["LoRAs"] == "paper:0.5, ink, <b>wet:0.25"
    labels["LoRAs"] += ", new:1"
    assert menu.recognise(labels) == ("mine/dream", picked, ["This server has no LoRA new."])


@pytest.mark.parametrize("mode", ["RGBA", "P"])
def test_a_redone_picture_keeps_its_opacity_and_its_jpeg_is_on_white(url, mode):
    image, mask = Image.new("RGBA", (64, 64)), Image.new("L", (64, 64))
    image.paste("red", (0, 0, 40, 40))
    mask.paste(255, (8, 8, 32, 32))
    order = {"image": png_url(image.convert(mode)), "mask": png_url(mask)}
    jpeg, lossless = (opened(png(url, **order, output_format=each)) for each in ("jpeg", "png"))
    assert min(jpeg.getpixel((60, 60))) > 250 and lossless.getpixel((60, 60))[3] == 0


@pytest.mark.parametrize(
    ("order", "status", "fields", "message"),
    [
        ({"model": "someone/model"}, 400, ["model"], "no such model"),
        ({"model": str(resource("assets"))}, 400, ["model"], "no such model"),
        ({"preset": "../rough"}, 400, ["preset"], "no such preset"),
        ({"scribble": str(TEAPOT)}, 400, ["scribble"], "should be an uploaded file"),
        ({"image": "http://localhost/a.png"}, 400, ["image"], "should be an uploaded file"),
        ({"scribble": "AAAA"}, 400, ["scribble"], "the scribble is not a PNG"),
        ({"scribble": sketch()[:-200]}, 400, ["scribble"], "cannot read the scribble"),
        ({"mask": sketch()}, 400, ["mask", "image"], "a mask needs the image"),
        ({"model": "mini", "reference": sketch()}, 400, ["reference"], "cannot take a reference"),
        ({"controls": [{"model": "0", "map": sketch()}]}, 400, ["controls"], "no such ControlNet"),
        ({"controls": f"model=0,map={TEAPOT}"}, 400, ["controls"], "valid list"),
        ({"prompt": "a" * 5001}, 400, ["prompt"], "at most 5000 characters"),
        ({"steps": 0, "sampler": "seed"}, 400, ["steps", "sampler"], "steps should be from 1 to 100"),
        ({"control_start": 0.9, "control_end": 0.1}, 400, ["control_start", "control_end"], "below"),
        ({"step": 3}, 400, ["step"], "did you mean steps"),
        ({"self": 3}, 400, ["self"], "unknown setting"),
        ({"stream": True}, 400, ["stream"], "/v1/live"),
        ({"loras": ["../loras/paper"]}, 400, ["loras"], "no LoRA"),
        ({"loras": [{"name": "paper", "strength": 2.5}]}, 400, ["loras"], "from -2 to 2"),
        ({"loras": ["paper"] * 9}, 400, ["loras"], "at most 8"),
        ({"loras": ["xl"]}, 400, ["loras"], "xl.safetensors"),
        ({"n": 12, "size": 2048}, 413, ["n", "size"], "limit of 16 million pixels"),
        ({"image": png_url(Image.new("1", (9000, 9000)))}, 413, ["image"], "more than 64 million"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_bad_request_is_refused_with_its_fields(url, tmp_path, order, status, fields, message):
    response = generations(url, **order)
    error = response.json()["error"]
    assert (response.status_code, error["fields"], error["param"]) == (status, fields, fields[0])
    assert message in error["message"] and str(tmp_path.parent) not in error["message"]


@pytest.mark.parametrize("body", [b"", b"[]", b"{", b"\xff", b"[" * 10**5, b'{"prompt": "\\ud800"}'], ids=len)
def test_a_body_that_is_no_request_gets_400(url, body):
    assert httpx.post(f"{url}v1/images/generations", content=body).status_code == 400


@pytest.mark.parametrize("kind", ["application/json", "multipart/form-data; boundary=x"])
@pytest.mark.parametrize("with_length", [True, False])
def test_a_body_past_the_limit_gets_413(url, monkeypatch, kind, with_length):
    monkeypatch.setattr(limits, "UPLOAD_MB", 1)
    body = b'--x\r\nContent-Disposition: form-data; name="image"; filename="a"\r\n\r\n' + bytes(2**20)
    content = body if with_length else iter([body])
    response = httpx.post(f"{url}v1/images/edits", content=content, headers={"Content-Type": kind})
    assert (response.status_code, response.json()["error"]["code"]) == (413, "too_large")


def test_a_client_that_leaves_cancels_its_job(url, spy):
    spy.gate.clear()
    with socket.create_connection(("127.0.0.1", httpx.URL(url).port)) as connection:
        connection.sendall(b"POST /v1/images/generations HTTP/1.1\r\nHost: localhost\r\n")
        connection.sendall(b"Content-Length: 2\r\n\r\n{}")
        until(lambda: spy.started)
    until(lambda: spy.cancelled)
    assert not spy.finished


def test_the_schema_has_every_setting_and_no_dangling_reference(url):
    response = httpx.get(f"{url}openapi.json")
    schema = response.json()
    assert {"/v1/images/generations", "/v1/images/edits", "/v1/models", "/health"} <= schema["paths"].keys()
    named = schema["components"]["schemas"]
    assert {*SETTINGS, "n", "scribble", "loras", "controls"} <= named["GenerationRequest"][
        "properties"
    ].keys()
    assert {part.split('"')[0] for part in response.text.split("#/components/schemas/")[1:]} <= named.keys()


def test_metrics_count_requests_pictures_stages_batches_and_errors(url):
    def scrape():
        families = text_string_to_metric_families(httpx.get(f"{url}metrics").text)
        return {(each.name, *each.labels.values()): each.value for of in families for each in of.samples}

    before = scrape()
    generations(url, n=3), generations(url, n=0), httpx.post(f"{url}made/up")
    gains = {
        ("sdfast_requests_total", "/v1/images/generations", "200"): 1,
        ("sdfast_requests_total", "other", "404"): 1,
        ("sdfast_errors_total", "bad_request"): 1,
        ("sdfast_pictures_total",): 3,
        ("sdfast_batch_size_sum",): 3,
        ("sdfast_stage_seconds_count", "denoise"): 1,
        ("sdfast_stage_seconds_count", "queue"): 1,
    }
    until(lambda: scrape().get(unknown := ("sdfast_requests_total", "other", "404")) != before.get(unknown))
    after = scrape()
    assert {key: after[key] - before.get(key, 0) for key in gains} == gains
    assert after["sdfast_jobs_waiting",] == 0 and after["sdfast_host_memory_bytes",] > 10**8


def test_the_log_has_a_line_for_each_request_with_no_prompt_and_no_escape_code(url, caplog):
    caplog.set_level(logging.INFO, "sdfast.server")
    generations(url, prompt="a secret <lora:/a/\x1b[2J:1>")
    httpx.post(f"{url}v1/%1B[2J%0Aforged")
    until(lambda: len(caplog.messages) == 2)
    assert caplog.messages[0].startswith("127.0.0.1 POST /v1/images/generations 200 ")
    assert "model=other size=64x64" in caplog.messages[0] and r"/v1/\x1b[2J\nforged 404" in caplog.messages[1]
    log.fault(ValueError("\x1b[2J\n2026 forged"))
    assert "secret" not in caplog.text and "\x1b" not in "".join(caplog.messages)
    assert "\n    2026 forged" in caplog.messages[2]


def test_the_command_serves_without_gradio_and_stops_quietly():
    script = "import sys; sys.modules['gradio'] = None; from sdfast.cli.main import main; main()"
    command = [
        sys.executable,
        "-c",
        script,
        "serve",
        "--model",
        "mini",
        "--device",
        "cpu",
        "--api-key",
        "key",
    ]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as server:
        try:
            url = server.stdout.readline().split()[-1]
            assert server.stdout.readline().startswith("mini is ready")
            order, key = {"size": 32, "steps": 1}, {"Authorization": "Bearer key"}
            assert httpx.post(f"{url}v1/images/generations", json=order, headers=key, timeout=60).is_success
        finally:
            server.terminate()
        (line,) = server.communicate(timeout=30)[1].splitlines()
    assert server.returncode == 0 and "POST /v1/images/generations 200" in line
