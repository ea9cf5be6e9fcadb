"""What a comparison found, and the JSON file that keeps it. A field may be added, but none may change."""

import platform
import statistics
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path
from typing import Any, Literal, Self

import torch
from PIL import Image
from pydantic import BaseModel, ConfigDict, Field, computed_field

STOCK = "stock"  # the name of the side whose picture is the reference
KERNELS = "kernels"  # and that of our kernels through the engine
FAST = "fast"  # and of the same in fast precision
_PACKAGES = ("sdfast", "torch", "diffusers", "transformers", "cuda-core")


class Environment(BaseModel):
    device: str
    versions: dict[str, str]
    time: datetime

    @classmethod
    def of(cls, device: torch.device) -> Self:
        versions = {"python": platform.python_version()} | {
            name: found.version for name in _PACKAGES for found in metadata.distributions(name=name)
        }
        name = f"{device.type.upper()} ({platform.machine()}, threads: {torch.get_num_threads()})"
        if device.type == "cuda":
            name = torch.cuda.get_device_name(device)
            versions |= {"cuda": str(torch.version.cuda), "cudnn": str(torch.backends.cudnn.version())}
        return cls(device=name, versions=versions, time=datetime.now(UTC).replace(microsecond=0))


class Measurement(BaseModel):
    """One side of a comparison. One that failed has an `error`, and figures only if its rounds were over."""

    model_config = ConfigDict(arbitrary_types_allowed=True)

    side: str
    error: str | None = None
    rounds_ms: list[float] = []
    stages_ms: dict[str, float] = {}  # each stage's median
    first_image_ms: float | None = None
    peak_memory_bytes: int | None = None  # on CUDA devices only
    largest_difference: int | None = None  # from stock's picture, of 255
    psnr_db: float | None = None  # None also for an identical picture
    backend: str | None = None  # None for stock code
    fallbacks: list[str] = []  # what ran on stock code, and why
    shapes_by_kernel: dict[str, int] = {}
    vendor_shapes: dict[str, str] = {}  # the shapes that our kernels did not serve, and why
    share_on_our_kernels: float | None = None  # of the FLOPs that this side did
    images: list[Image.Image] = Field(default=[], exclude=True, repr=False)  # of the last round

    @computed_field  # type: ignore[prop-decorator]
    @property
    def median_ms(self) -> float | None:
        return statistics.median(self.rounds_ms) if self.rounds_ms else None

    @computed_field  # type: ignore[prop-decorator]
    @property
    def spread_ms(self) -> float | None:
        """The slowest round less the fastest."""
        return max(self.rounds_ms) - min(self.rounds_ms) if self.rounds_ms else None


class Comparison(BaseModel):
    """Several sides on one job."""

    job: str
    model: str
    dtype: str
    notices: list[str]  # about the model, such as that its weights are random
    settings: dict[str, Any]  # the request's fields, with the size that came out
    flops: int | None = None  # of the job, as stock does it
    measurements: list[Measurement] = []

    @property
    def summary(self) -> str:
        s = self.settings
        parts = ["{}x{}".format(*s["size"]), *[f"{s['count']} images"] * (s["count"] > 1)]
        parts.append(f"{s['steps']} {s['sampler'].upper()} steps")
        parts.append(f"guidance {s['guidance']:g}" if s["guidance"] > 1 else "no guidance")
        parts += ["fast precision"] * (s.get("precision") == "fast")
        return ", ".join(parts + ([f"{self.flops / 1e12:.3g} TFLOP"] if self.flops else []))

    def get(self, side: str) -> Measurement | None:
        """The side's measurement, if it has figures."""
        return next((m for m in self.measurements if m.side == side and m.rounds_ms), None)

    def speed_up(self, side: str, over: str = STOCK) -> float | None:
        ours, theirs = (m and m.median_ms for m in (self.get(side), self.get(over)))
        return theirs / ours if ours and theirs else None


class Report(BaseModel):
    format: Literal["sdfast-bench"] = "sdfast-bench"
    version: Literal[1] = 1
    environment: Environment
    comparisons: list[Comparison] = []

    def to_json(self) -> str:
        return self.model_dump_json(indent=1) + "\n"

    @classmethod
    def read(cls, path: Path) -> Self:
        return cls.model_validate_json(path.read_bytes())
