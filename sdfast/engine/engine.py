"""From a request to its pictures."""

import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch
from PIL import Image

from sdfast import memory
from sdfast.backends import BackendChoice, create_backend
from sdfast.backends.precision import granted
from sdfast.backends.protocol import Backend
from sdfast.engine.card import Arrangement, Card, too_large
from sdfast.engine.takeover import take_over
from sdfast.engine.work import Work
from sdfast.errors import KernelError, SdfastError
from sdfast.inputs.prompts.tokens import Prompts
from sdfast.inputs.request import Request
from sdfast.models import Model, load_model
from sdfast.models.devices.choice import choose_device, choose_dtype
from sdfast.models.pipeline import controlnets
from sdfast.precision import Precision, checked_precision
from sdfast.sampling.decode import decode_images, find_unsafe
from sdfast.sampling.prepared import PreparedRequest, Wanted, make_batch
from sdfast.sampling.spec import Progress
from sdfast.sampling.stages import Stages
from sdfast.stopwatch import Stopwatch


@dataclass(frozen=True)
class Result:
    images: list[Image.Image]  # image i is that of `request.alone(i)`
    control: Image.Image  # what the model saw: white strokes on black, or all black with no scribble
    timings: dict[str, float]  # milliseconds by stage: inputs, prompt, denoise, decode
    request: Request  # with every default and the seed filled in, and the precision that it got
    notices: list[str]  # what the user should know, fallbacks to stock code included
    withheld: tuple[int, ...] = ()  # the images that the safety checker made black, by index


class _Rendered(NamedTuple):
    image: Image.Image
    withheld: bool = False


class Engine:
    """Generates pictures from a ControlNet pipeline. Safe to call from several threads."""

    def __init__(
        self, pipe: Any, *, backend: str | None = None, force: bool = False, beside: "Engine | None" = None
    ) -> None:
        """Takes the pipeline over, and packs what it holds now. The options are those of `load`."""
        self.model = model = pipe if isinstance(pipe, Model) else Model(pipe)
        if not hasattr(model.pipe, "controlnet"):
            raise SdfastError(f"the engine needs a ControlNet pipeline, not {type(model.pipe).__name__}")
        if getattr(model.pipe.unet, "encoder_hid_proj", None) is not None:
            raise SdfastError("call unload_ip_adapter first: the engine loads its own for a `reference`")
        self.card: Card = beside.card if beside else Card(model, BackendChoice(backend, force))
        self._tokenizer_lock = threading.Lock()
        self.backend  # noqa: B018 (a backend that cannot run is refused now, not at the first picture)
        if not beside:
            take_over(model.pipe, self.card.residence)
        if model is not pipe:  # its owner may go on to change it
            every_place = tuple(range(len(controlnets(model.pipe))))
            with torch.no_grad():
                self.card.arrange(model, Work((64, 64), places=every_place, reads_image=True))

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
        device = choose_device(options.get("device"))
        with suppress(SdfastError):  # its kernels compile while the weights load, and its faults wait
            create_backend(backend, device, choose_dtype(options.get("dtype"), device))
        model = load_model(name, beside=beside.model if beside else None, **options)
        model.defaults |= defaults
        return cls(model, backend=backend, force=force, beside=beside)

    @property
    def backend(self) -> Backend:
        return self.card.backend

    def set_loras(self, loras: Sequence[str]) -> None:
        """Replaces the LoRAs, each `FILE` or `FILE:WEIGHT`, between two pictures."""
        with self.card.lock:
            self.model.set_loras(loras)

    def generate(self, request: Request, kernels: bool = True, progress: Progress | None = None) -> Result:
        """`kernels=False` runs the stock pipeline on the same weights.

        `progress(done, total)` is called at each step, and may raise `Cancelled` to stop.
        """
        return self.run([self.prepare(request)], kernels, progress)[0]

    def prepare(self, request: Request) -> PreparedRequest:
        """The CPU's part of a request, which can proceed while another one has the GPU."""
        start, request = time.perf_counter(), request.with_defaults(self.model.defaults)
        if self.model.extras.lack(request):
            with self.card.lock:
                self.model.extras.load(self.model, request)
            start = time.perf_counter()  # loading is no part of a picture's time
        return PreparedRequest.of(request, self.model, self._read_prompts, start)

    def run(
        self, jobs: Sequence[PreparedRequest], kernels: bool = True, progress: Progress | None = None
    ) -> list[Result]:
        """Generates jobs of one shape as one batch. Their results share the batch's timings.

        `progress` may run other jobs between two steps, if both have the kernels. Where their LoRAs or
        precision differ, the batch keeps the networks that it began with, so the device holds both.
        """
        if len({job.shape for job in jobs}) != 1:
            raise ValueError("the jobs of a batch must have one shape")
        precision, remarks = granted(jobs[0].request.precision, self.backend if kernels else None)
        work, frugally = _work(jobs, precision, kernels), False

        def make_room() -> None:
            nonlocal frugally
            if frugally:
                raise too_large(work)
            frugally = True

        with self.card.lock:
            try:
                return memory.as_last_resort(
                    lambda: self._run(jobs, work, frugally, remarks, progress), make_room
                )
            except KernelError as error:
                self.card.backends.do_without_kernels(error)
            return self.run(jobs, kernels, progress)

    def images_at_once(self, job: PreparedRequest, wanted: int, kernels: bool = True) -> int:
        """How many of so many images like the job's fit in one batch."""
        with self.card.lock:
            work = replace(_work([job], job.request.precision, kernels), images=wanted)
            return max(self.card.plan(self.model, work).images, 1)

    @contextmanager
    def stages(self, job: PreparedRequest, kernels: bool) -> Iterator[Stages]:
        """For running a job's stages one by one."""
        precision = granted(job.request.precision, self.backend if kernels else None)[0]
        with self.card.lock, self._arranged(job.prompts[0], _work([job], precision, kernels)) as arrangement:
            yield arrangement.stages

    def _read_prompts(self, request: Request, steps: int) -> Prompts:
        with self._tokenizer_lock:
            return self.model.read_prompts(request, steps)

    @contextmanager
    def _arranged(self, prompts: Prompts, work: Work, frugally: bool = False) -> Iterator[Arrangement]:
        with torch.no_grad():
            self.model.use_prompt_loras(prompts.loras)
            arrangement = self.card.arrange(self.model, work, frugally)
            with self.card.graphs.streams.working() if work.kernels else nullcontext():
                yield arrangement

    def _run(
        self,
        jobs: Sequence[PreparedRequest],
        work: Work,
        frugally: bool,
        remarks: list[str],
        progress: Progress | None,
    ) -> list[Result]:
        notices, images = self.model.notices + remarks, dict[tuple[PreparedRequest, int], _Rendered]()
        timings = dict.fromkeys(("inputs", "prompt", "denoise", "decode"), 0.0)
        timings["inputs"] = sum(job.milliseconds for job in jobs)
        wanted = [(job, index) for job in jobs for index in range(job.request.count)]

        def render_some(waiting: Wanted) -> None:
            """One batch. The device is arranged for each, since another job may have passed the last."""
            first, index = waiting[0]
            with self._arranged(first.prompts[index], work, frugally) as (stages, at_once, fallbacks):
                stopwatch = Stopwatch(self.model.device)
                notices.extend(fallbacks)
                # A seed's choice of words may change a prompt's length or its LoRAs.
                batch = [
                    (job, i)
                    for job, i in waiting
                    if job.prompts[i].shape == first.prompts[index].shape
                    and (stages.mixes_requests or job is first)
                ][:at_once]
                images.update(zip(batch, _render(stages, batch, stopwatch, progress, notices), strict=True))
                timings.update({stage: timings[stage] + spent for stage, spent in stopwatch.read().items()})

        while waiting := [each for each in wanted if each not in images]:
            render_some(waiting)
        pictures = [[images[job, index] for index in range(job.request.count)] for job in jobs]
        requests = [job.request.replace(precision=work.precision) if remarks else job.request for job in jobs]
        return [
            _result(job, request, rendered, timings, notices)
            for job, request, rendered in zip(jobs, requests, pictures, strict=True)
        ]


def _result(
    job: PreparedRequest,
    request: Request,
    rendered: list[_Rendered],
    timings: dict[str, float],
    notices: list[str],
) -> Result:
    if withheld := tuple(index for index, each in enumerate(rendered) if each.withheld):
        share = f"{len(withheld)} of {len(rendered)} pictures"
        notices = [*notices, f"The safety checker withheld {share}; they are black."]
    images, notices = [each.image for each in rendered], list(dict.fromkeys(notices + job.notices))
    return Result(images, job.control, timings, request, notices, withheld)


def _work(jobs: Sequence[PreparedRequest], precision: Precision, kernels: bool) -> Work:
    job, images = jobs[0], sum(each.request.count for each in jobs)
    places, guided = tuple(sorted(job.first.controls)), job.request.guidance > 1
    return Work(job.size, images, guided, places, job.reads_image, job.adapter, precision, kernels)


def _render(
    stages: Stages, wanted: Wanted, stopwatch: Stopwatch, progress: Progress | None, notices: list[str]
) -> list[_Rendered]:
    jobs = [job for job, _ in wanted]
    if jobs[0].sampling.first == jobs[0].sampling.steps:
        return [_Rendered(job.unchanged()) for job in jobs]
    batch = make_batch(stages, wanted)
    stopwatch.finish("prompt")
    latents = stages.denoise(batch, progress)
    stopwatch.finish("denoise")
    works = decode_images(stages, latents, notices)
    images = [
        _Rendered(job.finish(Image.new("RGB", work.size) if unsafe else work), unsafe)
        for job, work, unsafe in zip(jobs, works, find_unsafe(stages, works), strict=True)
    ]
    stopwatch.finish("decode")
    return images
