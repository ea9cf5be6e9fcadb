"""`sdfast serve --replicas`: a Ray of this process's own, which listens on loopback and calls no other host.

Ray reads its environment as it is imported, so this module imports it late.
"""

import logging
import os
import secrets
import signal
import site
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sdfast.errors import SdfastError
from sdfast.server.access import Access
from sdfast.server.app import create_app
from sdfast.server.hosting import answering, listen
from sdfast.server.offer import offer_models

_HOMES = ("HOME", "USERPROFILE")
_APPLICATION = "sdfast"


@contextmanager
def private_ray() -> Iterator[None]:
    os.environ.setdefault("PYTHONWARNINGS", "ignore")
    os.environ.update(
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",  # on Linux too, this is what keeps Ray on loopback
        RAY_USAGE_STATS_ENABLED="0",
        RAY_AUTH_MODE="token",  # or any user of this machine could run code through Ray
        RAY_AUTH_TOKEN=secrets.token_hex(32),
        RAY_worker_niceness="0",  # or any other busy program would hold up the replicas
        PYTHONUSERBASE=site.getuserbase(),
    )
    try:
        import ray
        from ray import serve
    except ModuleNotFoundError as error:
        raise SdfastError(f'replicas need Ray, but {error.name} is missing: pip install ".[ray]"') from None

    # Even with its reports off, Ray asks the clouds' metadata services where it is, unless it finds this file
    # in its home. So its own processes get a home that has it, and the replicas get the user's back.
    homes = {name: os.environ[name] for name in _HOMES if name in os.environ} or {"HOME": str(Path.home())}
    with tempfile.TemporaryDirectory(prefix="sdfast-") as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}")
        os.environ.update(dict.fromkeys(homes, home))
        on_stop = signal.getsignal(signal.SIGTERM)
        try:
            ray.init(
                address="local",
                include_dashboard=False,
                logging_level=logging.WARNING,
                resources={"TPU": 0},  # finding one has Ray ask a metadata service too
                runtime_env={"env_vars": homes},
            )
        finally:
            os.environ.update(homes)
            signal.signal(signal.SIGTERM, on_stop)  # Ray's own handler reports it as a crash
        try:
            yield
        finally:
            serve.shutdown()
            ray.shutdown()


@dataclass(frozen=True)
class Cluster:
    url: str
    first: str

    def wait_until_ready(self) -> str:
        from ray import serve

        while (application := serve.status().applications[_APPLICATION]).status != "RUNNING":
            if application.status == "DEPLOY_FAILED":
                said = [each.message for each in application.deployments.values()]
                raise SdfastError("\n".join([application.message, *said]).strip().rpartition("Failure: ")[2])
            time.sleep(0.2)
        return self.first

    def wait_for_jobs(self, seconds: float) -> bool:
        return True  # they were in the replicas' processes


@contextmanager
def serve_replicas(
    model: str | None, options: dict[str, Any], count: int | None, access: Access
) -> Iterator[Cluster]:
    """The routes stay in this process, in place of Ray's proxy, and so keep the rules of `access`."""
    first = offer_models(model, **options).first
    with listen(access) as listener, private_ray():
        from ray import serve

        from sdfast.server.cluster.application import bind_replicas
        from sdfast.server.cluster.front import ClusterService

        logging.getLogger("ray.serve").setLevel(logging.WARNING)
        serve.start(proxy_location="Disabled", logging_config={"log_level": "WARNING"})
        target = serve.RunTarget(bind_replicas(model, options, count), _APPLICATION, route_prefix=None)
        (replicas,) = serve.run_many([target], wait_for_applications_running=False)
        service = ClusterService(replicas, first.model)
        with answering(create_app(service, access), listener, access) as url:
            try:
                yield Cluster(url, str(first))
            finally:
                service.stopping = True
                serve.delete(_APPLICATION)  # which lets the jobs under way finish, or ends them with an error
