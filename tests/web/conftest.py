import dataclasses
import shutil
import threading
from importlib.util import find_spec

import pytest

collect_ignore_glob = [] if find_spec("gradio") else ["*"]

VIEWPORT = {"width": 1100, "height": 800}
# What the tests can do without, and would pay for at each page. This list replaces Playwright's own.
UNUSED = """BackForwardCache DialMediaRouteProvider GlobalMediaControls HttpsUpgrades InitialWebUI MediaRouter
    OptimizationHints PaintHolding ProactivelySwapBrowsingInstance RenderDocument
    SpareRendererForSitePerProcess Translate WebUIOmniboxAimPopup WebUIOmniboxPopup"""
CHROMIUM_FLAGS = [
    *("--disable-gpu", "--disable-software-rasterizer", "--in-process-gpu"),
    *("--disable-background-networking", "--disable-component-update"),
    f"--disable-features={','.join(UNUSED.split())}",
]


class Spy:
    """Records what the engines are asked and what they answer, and can hold a picture in mid-run."""

    def __init__(self):
        self.engine = None  # the one that was asked last
        self.gate = threading.Event()
        self.reset()

    def reset(self):
        self.started, self.finished, self.cancelled = [], [], []
        self.prepared = []  # for each request: the thread that prepared it, and the LoRAs in place by then
        self.timings = None  # to report in place of the real ones
        self.patient = False  # whether a held picture waits for the gate even to be cancelled
        self.gate.set()

    def watch(self, engine):
        from sdfast import Cancelled

        prepare, run = engine.prepare, engine.run

        def noted(request):
            self.prepared.append((threading.current_thread().name, engine.model.loras))
            return prepare(request)

        def watched(jobs, kernels=True, progress=None):
            def held(done, total):
                progress(done, total)
                while not self.gate.wait(0.01):
                    if not self.patient:
                        progress(done, total)

            self.engine, request = engine, jobs[0].request
            self.started.append((request, kernels))
            try:
                (result,) = run(jobs, kernels, progress and held)
            except Cancelled:
                self.cancelled.append(request)
                raise
            # Too slow for two frames in flight on any machine, so that the last to finish is the last sent.
            timings = self.timings or result.timings | {"inputs": 51.0}
            self.finished.append(dataclasses.replace(result, timings=timings))
            return self.finished[-1:]

        engine.prepare, engine.run = noted, watched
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


@pytest.fixture(scope="session", autouse=True)
def _bare_page():
    """Servers have the page at /bare too, without Gradio's frame, which takes longer to load than a test."""
    from fastapi.responses import HTMLResponse

    from sdfast.web import server

    frame = """<!doctype html><meta charset="utf-8"><link rel="stylesheet" href="studio/static/style.css">
        <style>* { box-sizing: border-box } body { margin: 0 }</style>
        <script type="module">import { start } from "./studio/static/main.js"; start();</script>"""
    page, page_routes = frame + (server._STATIC / "page.html").read_text("utf-8"), server.page_routes

    def with_bare_page(*arguments):
        router = page_routes(*arguments)
        router.add_route("/bare", lambda request: HTMLResponse(page))
        return router

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(server, "page_routes", with_bare_page)
        yield


@pytest.fixture(scope="session")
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
    """For one module, since Playwright's event loop is in the way of other tests' own."""
    chromium = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if not chromium:
        pytest.skip("needs chromium on the PATH")
    with (
        pytest.importorskip("playwright.sync_api").sync_playwright() as driver,
        driver.chromium.launch(executable_path=chromium, args=CHROMIUM_FLAGS) as browser,
    ):
        yield browser.new_context(viewport=VIEWPORT, has_touch=True, reduced_motion="reduce")


@pytest.fixture(scope="module")
def _shared_tab(context):
    tab, faults = context.new_page(), []
    tab.on("pageerror", lambda error: faults.append(error))
    return tab, faults, context.new_cdp_session(tab)


@pytest.fixture
def tab(_shared_tab, url, spy):
    """A tab of a browser that remembers nothing."""
    tab, faults, devtools = _shared_tab
    faults.clear()
    yield tab
    origin = "/".join(tab.url.split("/")[:3])
    tab.goto(f"{url}studio/static/logo.svg")  # an address of the same site keeps the renderer's process
    devtools.send("Storage.clearDataForOrigin", {"origin": origin, "storageTypes": "indexeddb,cookies"})
    tab.set_viewport_size(VIEWPORT)
    assert not faults


@pytest.fixture
def page(tab, url):
    from visitor import visit

    return visit(tab, url)
