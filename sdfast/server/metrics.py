"""What `/metrics` reports. Labels are only ever the server's own words, so that their number is bounded."""

from typing import TYPE_CHECKING

import torch
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from sdfast.server.pictures import Frame

if TYPE_CHECKING:
    from sdfast.server.model_cache import ModelCache
    from sdfast.server.worker import Worker

_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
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
        self.batch_size = Histogram(
            "sdfast_batch_size", "Pictures in a batch.", buckets=(1, 2, 3, 4, 8, 12), registry=registry
        )

    def observe(self, frame: Frame) -> None:
        self._pictures.inc(len(frame.files))
        for stage, milliseconds in (frame.details["timings"] | frame.details["server_timings"]).items():
            self._stage_seconds.labels(stage).observe(milliseconds / 1e3)

    def gauge(self, name: str, meaning: str) -> Gauge:
        return Gauge(f"sdfast_{name}", meaning, registry=self.registry)

    def watch(self, worker: "Worker", models: "ModelCache") -> None:
        self.gauge("jobs_waiting", "Jobs in the queue.").set_function(lambda: worker.waiting)
        self.gauge("jobs_running", "Jobs on the device.").set_function(lambda: worker.running)
        self.gauge("models_loaded", "Models in memory.").set_function(lambda: models.count)
        self.gauge("gpu_memory_bytes", "What PyTorch holds of the GPUs' memory.").set_function(_gpu_memory)


def _gpu_memory() -> int:
    devices = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    return sum(map(torch.cuda.memory_reserved, devices))
