"""One request to images. Owns the lock and the caches."""

import gc
import threading
import time
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from PIL import Image

from sdfast.backends.reference import Backend
from sdfast.blocks.forwards import Accelerator
from sdfast.blocks.swap import install, is_installed, stock
from sdfast.errors import SdfastError
from sdfast.inputs.prompt import Prompts
from sdfast.inputs.request import Request
from sdfast.inputs.scribble import control_map, scribble_notices
from sdfast.models import Model, load_model
from sdfast.sampling.decode import decode_images
from sdfast.sampling.schedule import Sampling
from sdfast.sampling.spec import ImageSpec, Progress
from sdfast.sampling.stages import FusedStages, StockStages
from sdfast.stopwatch import Stopwatch


@dataclass(frozen=True)
class Result:
    images: list[Image.Image]  # image i has the seed `request.seed + i`
    control: Image.Image  # what the model saw: white strokes on black
    timings: dict[str, float]  # milliseconds by stage: inputs, prompt, denoise, decode
    request: Request  # with every default and the seed filled in
    notices: list[str]  # what the user should know, fallbacks to stock code included


@dataclass(frozen=True, eq=False)
class PreparedRequest:
    """A request whose files have been read and whose prompts are tokenized."""

    request: Request
    control: Image.Image
    prompts: Prompts
    milliseconds: float

    @property
    def shape(self) -> Hashable:
        """Jobs of one shape can share a batch."""
        return self.control.size, self.prompts.shape, Sampling.of(self.request)

    @property
    def notices(self) -> list[str]:
        return [*self.prompts.notices, *scribble_notices(self.request, self.control)]

    def spec(self, index: int) -> ImageSpec:
        r = self.request
        return ImageSpec(
            r.seed + index, self.control, r.guidance, r.strength, r.guess_mode, r.control_start, r.control_end
        )


class Engine:
    """Generates pictures from a ControlNet pipeline. Safe to call from several threads."""

    def __init__(self, pipe: Any, *, backend: str | None = None, force: bool = False) -> None:
        """`backend` and `force` are those of `accelerate`, which the first picture applies to `pipe`."""
        self.model = pipe if isinstance(pipe, Model) else Model(pipe)
        if not hasattr(self.pipe, "controlnet"):
            raise SdfastError(f"the engine needs a ControlNet pipeline, not {type(self.pipe).__name__}")
        self._accelerator = Accelerator(backend, force)
        self._fused = FusedStages(self.pipe, self._accelerator)
        self._lock, self._tokenizer_lock = threading.RLock(), threading.Lock()
        self.backend  # noqa: B018 (a backend that cannot run is refused now, not at the first picture)

    @classmethod
    def load(
        cls, name: str | Path = "sd15", *, backend: str | None = None, force: bool = False, **options: Any
    ) -> Self:
        """Loads a model by name, hub id or path; docs/models.md lists the options."""
        return cls(load_model(name, **options), backend=backend, force=force)

    @property
    def pipe(self) -> Any:
        return self.model.pipe

    @property
    def backend(self) -> Backend:
        return self._accelerator.backend_for(next(self.pipe.unet.parameters()))

    def set_loras(self, loras: Sequence[str]) -> None:
        """Replaces the LoRAs, each `FILE` or `FILE:WEIGHT`, between two pictures."""
        with self._lock:
            self._fused.expect_changes()
            self.model.set_loras(loras)

    def generate(self, request: Request, kernels: bool = True, progress: Progress | None = None) -> Result:
        """`kernels=False` runs the stock pipeline on the same weights.

        `progress(done, total)` is called at each step, and may raise `Cancelled` to stop.
        """
        return self.run([self.prepare(request)], kernels, progress)[0]

    def prepare(self, request: Request) -> PreparedRequest:
        """The CPU's part of a request, which can proceed while another one has the GPU."""
        start = time.perf_counter()
        request = request.with_defaults(self.model.defaults)
        control = control_map(request)
        with self._tokenizer_lock:
            prompts = self.model.read_prompts(request)
        return PreparedRequest(request, control, prompts, 1e3 * (time.perf_counter() - start))

    def run(
        self, jobs: Sequence[PreparedRequest], kernels: bool = True, progress: Progress | None = None
    ) -> list[Result]:
        """Generates jobs of one shape as one batch. Their results share the batch's timings."""
        if len({job.shape for job in jobs}) != 1:
            raise ValueError("the jobs of a batch must have one shape")
        notices = list(self.model.notices)
        with self._lock, torch.no_grad(), self._stages(kernels) as (stages, stopwatch):
            wanted = [[(job, index) for index in range(job.request.count)] for job in jobs]
            batches = [sum(wanted, [])] if stages.mixes_requests else wanted  # noqa: RUF017
            images = (
                image for batch in batches for image in self._fit(stages, batch, stopwatch, notices, progress)
            )
            pictures = [[next(images) for _ in range(job.request.count)] for job in jobs]
            timings = {"inputs": sum(job.milliseconds for job in jobs)} | stopwatch.read()
            notices += self._accelerator.fallbacks if kernels else []
        return [
            Result(images, job.control, timings, job.request, list(dict.fromkeys(notices + job.notices)))
            for job, images in zip(jobs, pictures, strict=True)
        ]

    @contextmanager
    def _stages(self, kernels: bool) -> Iterator[tuple[StockStages, Stopwatch]]:
        unet = self.pipe.unet  # `_execution_device` walks every layer, which only offloading calls for
        device = self.pipe._execution_device if hasattr(unet, "_hf_hook") else next(unet.parameters()).device
        if not kernels:
            with stock(self.pipe):  # switching sides is no part of stock's time
                yield StockStages(self.pipe), Stopwatch(device)
            return
        stopwatch = Stopwatch(device)
        if not is_installed(self.pipe, self._accelerator):
            install(self.pipe, self._accelerator)
        self._fused.begin()
        yield self._fused, stopwatch

    def _fit(
        self, stages: StockStages, batch: list[tuple[PreparedRequest, int]], *context: Any
    ) -> list[Image.Image]:
        """Renders a batch, in halves if it does not fit in memory."""
        if len(batch) == 1 or not self.model.low_memory:
            try:
                return self._render(stages, batch, *context)
            except torch.OutOfMemoryError:
                pass  # the traceback holds tensors until this block ends
            self._accelerator.graphs.clear()
            gc.collect()
            torch.cuda.empty_cache()
        if len(batch) == 1:
            width, height = batch[0][0].control.size
            raise SdfastError(f"out of memory at {width}x{height}: try a smaller size or the low-memory mode")
        half = len(batch) // 2
        return self._fit(stages, batch[:half], *context) + self._fit(stages, batch[half:], *context)

    def _render(
        self,
        stages: StockStages,
        batch: list[tuple[PreparedRequest, int]],
        stopwatch: Stopwatch,
        notices: list[str],
        progress: Progress | None,
    ) -> list[Image.Image]:
        def denoise() -> torch.Tensor:
            embedded = {job: job.prompts.tokens.embed(stages.encode_text) for job in dict(batch)}
            text = torch.stack([embedded[job] for job, _ in batch], dim=1).flatten(0, 1)
            stopwatch.finish("prompt")
            specs, request = [job.spec(index) for job, index in batch], batch[0][0].request
            return stages.denoise(specs, text, Sampling.of(request), progress)

        latents = denoise()
        if stages.catch_up():
            latents = denoise()
        stopwatch.finish("denoise")
        images = decode_images(self.pipe, stages.decode, latents, notices)
        stopwatch.finish("decode")
        return images
