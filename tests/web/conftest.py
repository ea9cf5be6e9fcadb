import shutil
from importlib.util import find_spec

import pytest
from serving import Spy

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
    from sdfast.server.access import Access
    from sdfast.web.server import serve

    model_cache, spy = make_model_cache(models=model_folder), Spy()
    load = model_cache.load
    model_cache.load = lambda choice: spy.watch(load(choice))
    with serve(model_cache, Access()) as server:
        server.wait_until_ready()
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
