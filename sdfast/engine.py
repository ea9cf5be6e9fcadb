"""One request to images. Owns the lock and the packed model."""

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, Self, TypeVar

import torch
from PIL import Image

from sdfast.adapter import low_memory
from sdfast.adapter.accelerator import Accelerator, Edited
from sdfast.adapter.swap import install, stock
from sdfast.backends import create_backend
from sdfast.backends.precision import granted
from sdfast.backends.reference import Backend
from sdfast.errors import KernelError, SdfastError
from sdfast.inputs.request import Precision, Request, checked_precision
from sdfast.models import Model, load_model
from sdfast.models.devices.choice import choose_device, choose_dtype
from sdfast.sampling.decode import decode_images
from sdfast.sampling.packed import Owner, PackedStages
from sdfast.sampling.prepared import PreparedRequest, Wanted, make_batch
from sdfast.sampling.spec import Progress
from sdfast.sampling.stock import StockStages
from sdfast.stopwatch import Stopwatch

Outcome = TypeVar("Outcome")


@dataclass(frozen=True)
class Result:
    images: list[Image.Image]  # image i has the seed `request.seed + i`
    control: Image.Image  # what the model saw: white strokes on black, or all black with no scribble
    timings: dict[str, float]  # milliseconds by stage: inputs, prompt, denoise, decode
    request: Request  # with every default and the seed filled in, and the precision that it got
    notices: list[str]  # what the user should know, fallbacks to stock code included


class Engine:
    """Generates pictures from a ControlNet pipeline. Safe to call from several threads."""

    def __init__(self, pipe: Any, *, backend: str | None = None, force: bool = False) -> None:
        """`backend` and `force` are those of `accelerate`, which the first picture applies to `pipe`."""
        self.model = pipe if isinstance(pipe, Model) else Model(pipe)
        if not hasattr(self.pipe, "controlnet"):
            raise SdfastError(f"the engine needs a ControlNet pipeline, not {type(self.pipe).__name__}")
        if getattr(self.pipe.unet, "encoder_hid_proj", None) is not None:
            raise SdfastError("call unload_ip_adapter first: the engine loads its own for a `reference`")
        self._accelerator = Accelerator(backend, force)
        self._lock, self._tokenizer_lock = threading.RLock(), threading.Lock()
        self.backend  # noqa: B018 (a backend that cannot run is refused now, not at the first picture)

    @classmethod
    def load(
        cls,
        name: str | Path = "sd15",
        *,
        backend: str | None = None,
        force: bool = False,
        precision: Precision | None = None,
        beside: "Engine | None" = None,
        **options: Any,
    ) -> Self:
        """Loads a model by name, hub id or path; docs/models.md lists the options.

        `precision` is for the requests that name none. `beside` is an idle engine of the same model under
        another preset, whose networks this one shares.
        """
        defaults = {} if precision is None else {"precision": checked_precision(precision)}
        if beside and beside.model.low_memory:
            raise SdfastError("presets cannot share a model in the low-memory mode")
        device = choose_device(options.get("device"))
        with suppress(SdfastError):  # its kernels compile while the weights load, and its faults wait
            create_backend(backend, device, choose_dtype(options.get("dtype"), device))
        model = load_model(name, beside=beside.model if beside else None, **options)
        model.defaults |= defaults
        engine = cls(model, backend=backend, force=force)
        if beside:
            engine._accelerator, engine._lock = beside._accelerator, beside._lock
        return engine

    @property
    def pipe(self) -> Any:
        return self.model.pipe

    @property
    def backend(self) -> Backend:
        weight = next(self.pipe.unet.parameters())
        if self.model.low_memory:  # it may be offloaded
            weight = weight.new_empty(0, device=self._device)
        return self._accelerator.backend_for(weight)

    def set_loras(self, loras: Sequence[str]) -> None:
        """Replaces the LoRAs, each `FILE` or `FILE:WEIGHT`, between two pictures."""
        with self._lock:
            self.model.set_loras(loras)
            with suppress(Edited):  # now, so that the next picture does not start on the old weights
                self._accelerator.verify(self.pipe)

    def generate(self, request: Request, kernels: bool = True, progress: Progress | None = None) -> Result:
        """`kernels=False` runs the stock pipeline on the same weights.

        `progress(done, total)` is called at each step, and may raise `Cancelled` to stop.
        """
        return self.run([self.prepare(request)], kernels, progress)[0]

    def prepare(self, request: Request) -> PreparedRequest:
        """The CPU's part of a request, which can proceed while another one has the GPU."""
        start, request = time.perf_counter(), request.with_defaults(self.model.defaults)
        if self.model.extras.lack(self.model, request):
            with self._lock:
                self.model.extras.load(self.model, request)
            start = time.perf_counter()  # loading is no part of a picture's time
        with self._tokenizer_lock:
            prompts = self.model.read_prompts(request)
        return PreparedRequest.of(request, self.model, prompts, start)

    def run(
        self, jobs: Sequence[PreparedRequest], kernels: bool = True, progress: Progress | None = None
    ) -> list[Result]:
        """Generates jobs of one shape as one batch. Their results share the batch's timings."""
        if len({job.shape for job in jobs}) != 1:
            raise ValueError("the jobs of a batch must have one shape")
        with self._lock, torch.no_grad():
            self.model.use_prompt_loras(jobs[0].prompts.loras)
            with suppress(Edited):
                return self._run_with_fallback(jobs, kernels, progress)
            return self._run_with_fallback(jobs, kernels, progress)

    def _run_with_fallback(
        self, jobs: Sequence[PreparedRequest], kernels: bool, progress: Progress | None
    ) -> list[Result]:
        try:
            return self._run(jobs, kernels, progress)
        except KernelError as error:
            self._accelerator.do_without_kernels(error)
        return self._run(jobs, kernels, progress)

    def _run(self, jobs: Sequence[PreparedRequest], kernels: bool, progress: Progress | None) -> list[Result]:
        precision, remarks = granted(jobs[0].request.precision, self.backend if kernels else None)
        notices = self.model.notices + remarks
        if self.model.low_memory and self._device.type == "cuda":
            self._arrange_weights(kernels, jobs[0].size)
        with self._stages(kernels, notices, precision) as (stages, stopwatch):

            def render(wanted: Wanted) -> list[Image.Image]:
                return self._render(stages, wanted, stopwatch, progress, notices)

            by_job = [[(job, index) for index in range(job.request.count)] for job in jobs]
            batches = [sum(by_job, [])] if stages.mixes_requests else by_job  # noqa: RUF017
            images = (image for wanted in batches for image in self._fit(render, wanted))
            pictures = [[next(images) for _ in range(job.request.count)] for job in jobs]
            timings = dict.fromkeys(("inputs", "prompt", "denoise", "decode"), 0.0) | stopwatch.read()
            timings["inputs"] = sum(job.milliseconds for job in jobs)
        notices += self._accelerator.fallbacks if kernels else []
        requests = [job.request.replace(precision=precision) if remarks else job.request for job in jobs]
        return [
            Result(images, job.control, timings, request, list(dict.fromkeys(notices + job.notices)))
            for job, request, images in zip(jobs, requests, pictures, strict=True)
        ]

    def _render(
        self,
        stages: StockStages,
        wanted: Wanted,
        stopwatch: Stopwatch,
        progress: Progress | None,
        notices: list[str],
    ) -> list[Image.Image]:
        jobs = [job for job, _ in wanted]
        if jobs[0].sampling.first == jobs[0].sampling.steps:
            return [job.unchanged() for job in jobs]
        batch = make_batch(stages, wanted)
        stopwatch.finish("prompt")
        latents = stages.denoise(batch, progress)
        stopwatch.finish("denoise")
        works = decode_images(stages, latents, notices)
        images = [job.finish(work) for job, work in zip(jobs, works, strict=True)]
        stopwatch.finish("decode")
        return images

    def _arrange_weights(self, kernels: bool, size: tuple[int, int]) -> None:
        if kernels and self.backend.name.startswith("cuda"):
            self._accelerator.leave_free(self.backend, low_memory.headroom(size))
            low_memory.arrange_for_kernels(self.pipe, self.backend, self._device)
        else:
            low_memory.arrange_for_stock(self.pipe, self._device)
        low_memory.bring_within_reach(self.model.extras.networks(self.pipe), self.backend, self._device)

    @contextmanager
    def _stages(
        self, kernels: bool, notices: list[str], precision: Precision = "exact"
    ) -> Iterator[tuple[StockStages, Stopwatch]]:
        if not kernels:
            with stock(self.pipe):  # switching sides is no part of stock's time
                yield StockStages(self.pipe), Stopwatch(self._device)
            return
        device = self._device
        stopwatch, graphs = Stopwatch(device), self._accelerator.graphs_for(device)
        install(self.pipe, self._accelerator)
        trusting = graphs.recorder is not None  # otherwise the host has no time to spare for looking later

        @cache
        def verify() -> None:
            if trusting:
                with graphs.streams.aside():
                    self._accelerator.verify(self.pipe)

        owner = Owner(notices.append, lambda: self._accelerator.make_room(self.pipe), verify)
        with self._accelerator.working_in(precision):
            model = self._within_memory(lambda: self._accelerator.packed_model(self.pipe, trusting), tries=2)
            if model is None:
                raise SdfastError(f"out of memory while packing {self.model.name}: try the low-memory mode")
            with graphs.streams.working():
                yield PackedStages(self.pipe, model, graphs, owner), stopwatch

    @property
    def _device(self) -> torch.device:
        """`_execution_device` walks every layer, which only offloading calls for."""
        offloaded = low_memory.is_offloaded(self.pipe)
        return self.pipe._execution_device if offloaded else next(self.pipe.unet.parameters()).device

    def _fit(self, render: Callable[[Wanted], list[Image.Image]], wanted: Wanted) -> list[Image.Image]:
        """Renders a batch, in halves if it does not fit in memory."""
        alone = len(wanted) == 1
        if (alone or not self.model.low_memory) and (
            images := self._within_memory(lambda: render(wanted), 1 + alone)
        ):
            return images
        if alone:
            width, height = wanted[0][0].size
            otherwise = "" if self.model.low_memory else " or the low-memory mode"
            raise SdfastError(f"out of memory at {width}x{height}: try a smaller size{otherwise}")
        half = len(wanted) // 2
        return self._fit(render, wanted[:half]) + self._fit(render, wanted[half:])

    def _within_memory(self, work: Callable[[], Outcome], tries: int) -> Outcome | None:
        """None if memory ran out each time. Work that gets one try can be halved instead, so frees less."""
        for _ in range(tries):
            try:
                return work()
            except (MemoryError, RuntimeError) as error:  # the traceback holds tensors until this block ends
                if not isinstance(
                    error, MemoryError | torch.OutOfMemoryError
                ) and "allocate memory" not in str(error):
                    raise
            self._accelerator.make_room(self.pipe if tries > 1 else None)
        return None
