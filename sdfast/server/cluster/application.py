"""The Ray Serve application: what `serve run` and KubeRay build from configs/ray-serve.yaml."""

import math
import os
from contextlib import ExitStack
from typing import Any

import fastapi
import ray
from pydantic import BaseModel, ConfigDict, Field
from ray import serve
from ray.serve.handle import DeploymentHandle

from sdfast.errors import SdfastError
from sdfast.server import limits, log
from sdfast.server.access import Access
from sdfast.server.app import create_app
from sdfast.server.cluster.front import ClusterService
from sdfast.server.cluster.loopback import stay_on_loopback
from sdfast.server.cluster.replica import Replica
from sdfast.server.offer import offer_models

# Ours says more, and Ray's would write a visitor's path as it came.
_LOGGING = {"enable_access_log": False}


class Arguments(BaseModel):
    """The other ones are the options of `Engine.load`."""

    model_config = ConfigDict(extra="allow")

    model: str | None = None
    replicas: int | None = Field(default=None, ge=1)  # unset, one for each GPU
    no_auth: bool = False


def build(arguments: Arguments) -> serve.Application:
    options = arguments.model_extra or {}
    first = offer_models(arguments.model, **options).first.model
    _access(arguments.no_auth)  # so that a missing key is found before any model loads
    front = serve.deployment(serve.ingress()(Front)).options(
        ray_actor_options={"num_cpus": 0},
        max_ongoing_requests=10_000,  # a live socket counts for as long as it is open
        logging_config=_LOGGING,
    )
    return front.bind(bind_replicas(arguments.model, options, arguments.replicas), first, arguments.no_auth)


def bind_replicas(model: str | None, options: dict[str, Any], count: int | None) -> serve.Application:
    """More replicas than GPUs share them evenly. Without a GPU they share the CPU's cores."""
    resources = ray.cluster_resources()
    gpus = 0 if options.get("device") == "cpu" else int(resources.get("GPU", 0))
    count = count or gpus or 1
    share = {"num_gpus": 1 / math.ceil(count / gpus), "num_cpus": 0} if gpus else {}
    deployment = serve.deployment(Replica).options(
        num_replicas=count,
        ray_actor_options=share or {"num_cpus": resources.get("CPU", 0) // count},
        # More than a replica's own queue holds, so that jobs wait there, where visitors take turns.
        max_ongoing_requests=2 * limits.WAITING_JOBS,
        max_queued_requests=2 * limits.WAITING_JOBS,
        logging_config=_LOGGING,
    )
    return deployment.bind(model, options)


class Front:
    def __init__(self, replicas: DeploymentHandle, first: str, no_auth: bool) -> None:
        stay_on_loopback()
        self._logging = ExitStack()
        self._logging.enter_context(log.to_stderr())
        self._app = create_app(ClusterService(replicas, first), _access(no_auth))

    def __serve_build_asgi_app__(self) -> fastapi.FastAPI:
        return self._app


def _access(no_auth: bool) -> Access:
    """Where Ray's proxy listens is not ours to choose, so loopback cannot stand in for a key."""
    keys = tuple(os.environ.get("SDFAST_API_KEY", "").split())
    if not (keys or no_auth):
        raise SdfastError("set SDFAST_API_KEY, or the argument no_auth if anyone who can reach it may use it")
    return Access(open_to_all=no_auth, keys=keys)
