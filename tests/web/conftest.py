import threading
from importlib.util import find_spec

import pytest

collect_ignore_glob = [] if find_spec("gradio") else ["*"]


class Spy:
    """Records what the engines are asked and what they answer, and can hold a picture in mid-run."""

    def __init__(self):
        self.started, self.finished, self.cancelled = [], [], []
        self.gate = threading.Event()
        self.gate.set()

    def watch(self, engine):
        from sdfast import Cancelled

        generate = engine.generate

        def watched(request, kernels=True, progress=None):
            def held(done, total):
                progress(done, total)
                while not self.gate.wait(0.01):
                    progress(done, total)

            self.started.append((request, kernels))
            try:
                self.finished.append(generate(request, kernels, progress and held))
            except Cancelled:
                self.cancelled.append(request)
                raise
            return self.finished[-1]

        engine.generate = watched
        return engine


@pytest.fixture(scope="session")
def web_config(tiny_model, tmp_path_factory):
    """The tiny model in place of mini and under another name, and an sd15 that cannot be had."""
    path = tmp_path_factory.mktemp("web") / "models.toml"
    path.write_text(f"""
        [models.sd15]
        base = '{path.parent / "absent"}'
        [models.mini]
        base = '{tiny_model}'
        hint = "It knows <b>red</b> and blue."
        defaults = {{ size = 64, steps = 2, guidance = 1.0 }}
        [models.other]
        extends = "mini"
        hint = "Another one."
        [presets.rough]
        defaults = {{ steps = 1, sampler = "euler" }}
    """)
    return path


@pytest.fixture(scope="session")
def make_shelf(web_config):
    from sdfast.cli.commands.ui import shelf_for
    from sdfast.cli.options import ModelFlags

    return lambda **flags: shelf_for(ModelFlags(config=web_config, device="cpu", **flags))


@pytest.fixture(scope="module")
def served(make_shelf):
    """A server that was started with no model named, and the spy on its engines."""
    from sdfast.web.access import Access
    from sdfast.web.server import serve

    shelf, spy = make_shelf(), Spy()
    load = shelf.load
    shelf.load = lambda choice: spy.watch(load(choice))
    with serve(shelf, Access()) as server:
        server.opening.result()
        yield server.url, spy


@pytest.fixture
def url(served):
    return served[0]


@pytest.fixture
def spy(served):
    spy = served[1]
    for record in (spy.started, spy.finished, spy.cancelled):
        record.clear()
    yield spy
    spy.gate.set()
