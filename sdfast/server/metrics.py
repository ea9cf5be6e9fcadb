"""What `/metrics` reports. Labels are only ever the server's own words, so that their number is bounded."""

from collections.abc import Callable

import psutil
import torch
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from sdfast.server.model_cache import ModelCache
from sdfast.server.pictures import Frame
from sdfast.server.worker import Worker

_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        self.requests = Counter("sdfast_requests", "Requests.", ["route", "status"], registry=registry)
        self.request_seconds = Histogram(
            "sdfast_request_seconds",
            "From a request to its reply.",
            ["route"],
            buckets=_SECONDS,
            registry=registry,
        )
        self.errors = Counter("sdfast_errors", "Errors sent to visitors.", ["code"], registry=registry)
        self._pictures = Counter("sdfast_pictures", "Pictures made.", registry=registry)
        self._stage_seconds = Histogram(
            "sdfast_stage_seconds",
            "A job's time in each stage.",
            ["stage"],
            buckets=_SECONDS,
            registry=registry,
        )

    def observe(self, frame: Frame) -> None:
        self._pictures.inc(len(frame.files))
        for stage, milliseconds in (frame.details["timings"] | frame.details["server_timings"]).items():
            self._stage_seconds.labels(stage).observe(milliseconds / 1e3)


class DeviceMetrics(CollectorRegistry):
    """Those of one process's queue and models, which a cluster has for each replica."""

    def __init__(self) -> None:
        super().__init__()
        buckets = (1, 2, 3, 4, 8, 12)
        self.batch_size = Histogram(
            "sdfast_batch_size", "Pictures in a batch.", buckets=buckets, registry=self
        )

    def watch(self, worker: Worker, models: ModelCache) -> None:
        gauges: dict[str, tuple[str, Callable[[], float]]] = {
            "jobs_waiting": ("Jobs in the queue.", lambda: worker.waiting),
            "jobs_running": ("Jobs on the device.", lambda: worker.running),
            "models_loaded": ("Models in memory.", lambda: models.count),
            "host_memory_bytes": (
                "The process's resident memory.",
                lambda: psutil.Process().memory_info().rss,
            ),
            "gpu_memory_bytes": ("What PyTorch holds of the GPUs' memory.", _gpu_memory),
        }
        for name, (meaning, read) in gauges.items():
            Gauge(f"sdfast_{name}", meaning, registry=self).set_function(read)


def _gpu_memory() -> int:
    devices = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    return sum(map(torch.cuda.memory_reserved, devices))
