import dataclasses
import shutil
import threading
from importlib.util import find_spec

import pytest

collect_ignore_glob = [] if find_spec("gradio") else ["*"]


class Spy:
    """Records what the engines are asked and what they answer, and can hold a picture in mid-run."""

    def __init__(self):
        self.engine = None  # the one that was asked last
        self.gate = threading.Event()
        self.reset()

    def reset(self):
        self.started, self.finished, self.cancelled = [], [], []
        self.timings = None  # to report in place of the real ones
        self.patient = False  # whether a held picture waits for the gate even to be cancelled
        self.gate.set()

    def watch(self, engine):
        from sdfast import Cancelled

        generate = engine.generate

        def watched(request, kernels=True, progress=None):
            def held(done, total):
                progress(done, total)
                while not self.gate.wait(0.01):
                    if not self.patient:
                        progress(done, total)

            self.engine = engine
            self.started.append((request, kernels))
            try:
                result = generate(request, kernels, progress and held)
            except Cancelled:
                self.cancelled.append(request)
                raise
            self.finished.append(dataclasses.replace(result, timings=self.timings or result.timings))
            return self.finished[-1]

        engine.generate = watched
        return engine


@pytest.fixture(scope="session")
def web_config(tmp_path_factory):
    """mini under another name too, and an sd15 that cannot be had."""
    path = tmp_path_factory.mktemp("web") / "models.toml"
    path.write_text(f"""
        [models.sd15]
        base = '{path.parent / "absent"}'
        [models.other]
        extends = "mini"
        hint = "It knows <b>red</b> and blue."
        defaults = {{ size = 64, steps = 2, guidance = 1.0 }}
        [presets.rough]
        defaults = {{ steps = 1, sampler = "euler" }}
    """)
    return path


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    """A ComfyUI folder with mini as a checkpoint, two LoRAs that fit it, and one that does not."""
    import torch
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
    from sdfast.cli.commands.ui import model_cache_for
    from sdfast.cli.options import ModelFlags

    return lambda **flags: model_cache_for(ModelFlags(**{"config": web_config, "device": "cpu"} | flags))


@pytest.fixture(scope="module")
def served(make_model_cache, model_folder):
    """A server that was started with no model named, and the spy on its engines."""
    from sdfast.web.access import Access
    from sdfast.web.server import serve

    model_cache, spy = make_model_cache(models=model_folder), Spy()
    load = model_cache.load
    model_cache.load = lambda choice: spy.watch(load(choice))
    with serve(model_cache, Access()) as server:
        server.opening.result()
        yield server.url, spy


@pytest.fixture
def url(served):
    return served[0]


@pytest.fixture
def spy(served):
    spy = served[1]
    spy.reset()
    yield spy
    spy.gate.set()


@pytest.fixture(scope="module")
def context(served):
    chromium = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if not chromium:
        pytest.skip("needs chromium on the PATH")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as driver:
        flags = ["--disable-gpu", "--disable-background-networking", "--disable-component-update"]
        with driver.chromium.launch(executable_path=chromium, args=flags) as browser:
            yield browser.new_context(viewport={"width": 1280, "height": 900}, has_touch=True)


@pytest.fixture
def tab(context, url, spy):
    """An empty tab of a browser that remembers nothing."""
    tab, faults, fetched = context.new_page(), [], []
    tab.on("pageerror", lambda error: faults.append(error))
    tab.on("request", lambda request: fetched.append(request.url))
    yield tab
    tab.goto("about:blank")
    for origin in {"/".join(address.split("/")[:3]) for address in fetched if address.startswith("http")}:
        everything = {"origin": origin, "storageTypes": "indexeddb,cookies"}
        context.new_cdp_session(tab).send("Storage.clearDataForOrigin", everything)
    tab.close()
    assert not faults
    assert all(address.startswith(("http://127.0.0.1:", "data:", "blob:")) for address in fetched)


@pytest.fixture
def page(tab, url):
    """The page without Gradio's frame, which takes longer to load than most tests do to run."""
    from visitor import visit

    return visit(tab, url)
