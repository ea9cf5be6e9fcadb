import os
import socket
import threading
from types import SimpleNamespace

import pytest
import torch
from PIL import Image, ImageDraw


def pytest_collection_modifyitems(items):
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    """Keep compiled kernels and tuning results out of the user's own cache."""
    os.environ.setdefault("SDFAST_CACHE", str(tmp_path_factory.mktemp("cache")))


@pytest.fixture(scope="session")
def make_pipe():
    """A factory of fresh tiny pipelines, all with the same weights on one device."""
    from sdfast.models.random.weights import random_pipeline

    return lambda device="cpu", dtype=torch.float32: random_pipeline("tiny", device, dtype)


@pytest.fixture(scope="session")
def make_sdxl_pipe():
    """The same for SDXL's build: two text encoders, pooled text and sizes, and heads of size 64."""
    from sdfast.models.random.weights import random_pipeline

    return lambda device="cpu", dtype=torch.float32: random_pipeline("tiny-sdxl", device, dtype)


@pytest.fixture(scope="session")
def tiny_model(make_pipe, tmp_path_factory):
    """The folder of a tiny pipeline, ControlNet included, to pass as --model."""
    folder = tmp_path_factory.mktemp("models") / "tiny"
    make_pipe().save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def _hub_server(make_pipe, tmp_path_factory):
    import mock_hub

    root = tmp_path_factory.mktemp("hub")
    mock_hub.publish(root, make_pipe())
    with mock_hub.Hub(root) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def hub(_hub_server, tmp_path, monkeypatch):
    """Hub ids lead to a mock on loopback, through an empty cache. No other host can be reached."""
    from huggingface_hub import constants

    for name, value in {
        "ENDPOINT": _hub_server.url,
        "HUGGINGFACE_CO_URL_TEMPLATE": _hub_server.url + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(tmp_path / "hub-cache"),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        "HF_HUB_DISABLE_TELEMETRY": True,
    }.items():
        monkeypatch.setattr(constants, name, value)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    resolve = socket.getaddrinfo

    def loopback_only(host, *arguments, **options):
        if host != "127.0.0.1":
            pytest.fail(f"the test tried to reach {host}")
        return resolve(host, *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", loopback_only)
    _hub_server.downloads, _hub_server.refusal = [], None
    return _hub_server


@pytest.fixture
def scribble():
    """A house under the sun, black on white, 512x512."""
    image = Image.new("RGB", (512, 512), "white")
    draw = ImageDraw.Draw(image)
    draw.rectangle((100, 260, 340, 450), outline="black", width=6)
    draw.line((80, 270, 220, 120, 360, 270), fill="black", width=6)
    draw.ellipse((380, 50, 470, 140), outline="black", width=4)
    return image


@pytest.fixture(scope="session")
def opencl():
    """The OpenCL device. Without one its tests are skipped, but not in CI, which installs PoCL."""
    from sdfast.backends.opencl import opencl_backend
    from sdfast.errors import SdfastError

    try:
        return opencl_backend().device
    except SdfastError as absent:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(str(absent))


@pytest.fixture
def loops(monkeypatch):
    """Our loop adds `ours` for each batch, and diffusers' adds `theirs` for each step on a fused UNet."""
    from sdfast.adapter.forwards import UNetForward
    from sdfast.sampling.loop import Denoiser

    seen = []

    def spy(method, word):
        return lambda *arguments, **options: seen.append(word) or method(*arguments, **options)

    monkeypatch.setattr(Denoiser, "start", spy(Denoiser.start, "ours"))
    monkeypatch.setattr(UNetForward, "run", spy(UNetForward.run, "theirs"))
    return seen


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def place(request, make_pipe, monkeypatch):
    """Where to test graphs: on a GPU, and on a CPU with a stand-in for them."""
    from recording import TapeRecorder

    from sdfast.backends import recorder

    if request.param == "cuda":
        return SimpleNamespace(device="cuda", pipe=lambda: make_pipe("cuda", torch.float16))
    monkeypatch.setattr(recorder, "recorder_for", lambda streams: TapeRecorder())
    return SimpleNamespace(device="cpu", pipe=make_pipe)


@pytest.fixture(scope="session")
def web_config(tmp_path_factory):
    """mini under another name too, and an sd15 that cannot be had."""
    path = tmp_path_factory.mktemp("web") / "models.toml"
    path.write_text(f"""
        [models.sd15]
        base = '{path.parent / "absent"}'
        [models.other]
        extends = "mini"
        image_encoder = "random:tiny"
        hint = "It knows <b>red</b> and blue."
        defaults = {{ size = 64, steps = 2, guidance = 1.0 }}
        [presets.rough]
        defaults = {{ steps = 1, sampler = "euler" }}
    """)
    return path


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    """A ComfyUI folder with mini as a checkpoint, two LoRAs that fit it, and one that does not."""
    from safetensors import safe_open
    from safetensors.torch import save_file

    from sdfast.resources import resource

    root, generator = tmp_path_factory.mktemp("comfyui"), torch.Generator().manual_seed(0)
    for folder in ("diffusers/mine", "loras/styles"):
        (root / folder).mkdir(parents=True)
    (root / "diffusers/mine/dream").symlink_to(mini := resource("assets", "mini"))
    with safe_open(next((mini / "unet").glob("*.safetensors")), "pt") as weights:
        key = next(key for key in weights.keys() if key.endswith("attn2.to_v.weight"))  # noqa: SIM118
        rows, columns = weights.get_slice(key).get_shape()
    layer = "lora_unet_" + key.removesuffix(".weight").replace(".", "_")
    for name, extra in (("styles/ink, <b>wet", 0), ("paper", 0), ("xl", 8)):
        down, up = (torch.randn(shape, generator=generator) for shape in ((2, columns + extra), (rows, 2)))
        tensors = {f"{layer}.lora_down.weight": down, f"{layer}.lora_up.weight": up}
        save_file(tensors, root / f"loras/{name}.safetensors")
    return root


@pytest.fixture(scope="session")
def make_model_cache(web_config):
    from sdfast.server.offer import offer_models

    def make(model=None, **options):
        return offer_models(model, fall_back=True, **{"config": web_config, "device": "cpu"} | options)

    return make
