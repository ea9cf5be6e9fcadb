from importlib.util import find_spec

import pytest

NEEDED = ("fastapi", "httpx", "prometheus_client", "python_multipart", "uvicorn", "websockets")
collect_ignore_glob = [] if all(map(find_spec, NEEDED)) else ["*"]


@pytest.fixture(scope="session")
def api(make_model_cache, model_folder):
    """`sdfast serve` on the quick model, and the spy on its engines."""
    from serving import Spy

    from sdfast.server.access import Access
    from sdfast.server.hosting import serve

    models, spy = make_model_cache("other", models=model_folder), Spy()
    load = models.load
    models.load = lambda choice: spy.watch(load(choice))
    with serve(models, Access()) as server:
        server.wait_until_ready()
        yield server, spy


@pytest.fixture
def url(api):
    return api[0].url


@pytest.fixture
def worker(api):
    return api[0].service.worker


@pytest.fixture
def spy(api, worker):
    from serving import until

    spy = api[1]
    spy.reset()
    yield spy
    spy.gate.set()
    until(lambda: not worker.waiting and not worker.running)
