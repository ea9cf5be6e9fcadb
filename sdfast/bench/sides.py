"""The sides of `sdfast bench`. Each starts from the stock pipeline and leaves nothing behind."""

import gc
import itertools
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from diffusers import ControlNetUnionModel

from sdfast.adapter.swap import accelerate, restore
from sdfast.adapter.tracker import tracker_of
from sdfast.bench.compare import Side
from sdfast.bench.peer import Peer
from sdfast.engine import Engine, Result
from sdfast.errors import SdfastError
from sdfast.inputs.request import Request
from sdfast.inputs.sketches.scribble import control_map
from sdfast.memory import release
from sdfast.models import Model
from sdfast.models.pipeline import networks
from sdfast.models.residence import Residence
from sdfast.networks.controlnet import SCRIBBLE_MODE
from sdfast.precision import Precision
from sdfast.sampling.noise import seeded_generator
from sdfast.sampling.schedule import Sampling, make_scheduler, noise_schedule
from sdfast.sampling.spec import Progress
from sdfast.stopwatch import Stopwatch


def default_sides(engine: Engine, request: Request) -> list[str]:
    """Those that take this request and differ on this device, short of `fast` and the slow `compile`."""
    kernels = ["kernels"] * (engine.backend.name != "torch")
    on_hopper = engine.backend.name == "cuda"  # elsewhere our kernels are `cuda-sm80` already
    return ["stock", "vendor", *kernels, *["pipe"] * _is_plain(request), *["sm80"] * on_hopper]


def open_side(name: str, model: Model, backend: str | None, force: bool) -> AbstractContextManager[Side]:
    """`backend` and `force` apply to the sides `kernels`, `fast` and `pipe`."""
    release_memory()
    match name:
        case "stock":
            return _stock(name, model)
        case "compile":
            return _compiled(name, model)
        case "vendor":
            return _engine(name, model, "torch", False)
        case "kernels":
            return _engine(name, model, backend, force)
        case "fast":
            return _engine(name, model, backend, force, "fast")
        case "pipe":
            return _accelerated_pipe(name, model, backend, force)
        case "sm80" | "sm75" | "sm80-fast" | "sm75-fast":
            return _engine(name, model, f"cuda-{name[:4]}", True, "fast" if "fast" in name else "exact")
    raise ValueError(f"unknown side {name!r}")


def release_memory() -> None:
    gc.collect()
    release()


@contextmanager
def _stock(name: str, model: Model) -> Iterator[Side]:
    with _opened(Engine(model, backend="torch")) as engine:
        yield Side(name, model, partial(engine.generate, kernels=False))


@contextmanager
def _engine(
    name: str, model: Model, backend: str | None, force: bool, precision: Precision = "exact"
) -> Iterator[Side]:
    with _opened(Engine(model, backend=backend, force=force)) as engine:
        yield Side(name, model, engine.generate, engine.backend, precision=precision)


@contextmanager
def _opened(engine: Engine) -> Iterator[Engine]:
    try:
        yield engine
    finally:
        engine.card.clear()


@contextmanager
def _accelerated_pipe(name: str, model: Model, backend: str | None, force: bool) -> Iterator[Side]:
    pipe, residence = model.pipe, Residence(model.device)
    with ExitStack() as undo:
        for network in networks(pipe):
            undo.callback(residence.send_home, network)
            residence.bring(network)
        undo.callback(restore, accelerate(pipe, backend=backend, force=force))
        yield Side(
            name,
            model,
            partial(_call_pipe, pipe, model.device),
            _accelerator(pipe).backends.get(model.device, model.dtype),
        )


def _accelerator(pipe: Any) -> Any:
    return (tracker := tracker_of(pipe.unet)) and tracker.accelerator


def _call_pipe(pipe: Any, device: torch.device, request: Request, progress: Progress | None) -> Result:
    """A diffusers user's own call, from the prompt's text to PIL images."""
    if not _is_plain(request):
        raise SdfastError("this side takes a scribble alone, with no image, reference or other map")
    stopwatch = Stopwatch(device)

    @contextmanager
    def progress_bar(total: int) -> Iterator[Any]:
        """It marks the stages, since a callback or a hook would make this another kind of call."""
        stopwatch.finish("prompt")
        steps = itertools.count(1)
        yield SimpleNamespace(update=lambda: progress and progress(next(steps), total))
        stopwatch.finish("denoise")

    control = control_map(request)
    union = isinstance(pipe.controlnet, ControlNetUnionModel)
    maps = {"control_image": control, "control_mode": SCRIBBLE_MODE} if union else {"image": control}
    stopwatch.finish("inputs")
    with ExitStack() as undo:
        pipe.progress_bar = progress_bar
        undo.callback(delattr, pipe, "progress_bar")
        undo.callback(setattr, pipe, "scheduler", pipe.scheduler)
        pipe.scheduler = make_scheduler(noise_schedule(pipe.scheduler), Sampling.of(request))
        images = pipe(
            request.full_prompt,
            negative_prompt=request.negative_prompt or None,
            num_images_per_prompt=request.count,
            num_inference_steps=request.steps,
            eta=request.eta,
            guidance_scale=request.guidance,
            generator=[seeded_generator(request.seed + i) for i in range(request.count)],
            controlnet_conditioning_scale=request.strength,
            guess_mode=request.guess_mode,
            control_guidance_start=request.control_start,
            control_guidance_end=request.control_end,
            **maps,
        ).images
    stopwatch.finish("decode")
    return Result(images, control, stopwatch.read(), request, list(_accelerator(pipe).logged))


def _is_plain(request: Request) -> bool:
    return request.image is None and not request.uses_reference and not request.controls


@contextmanager
def _compiled(name: str, model: Model) -> Iterator[Side]:
    from torch._dynamo.utils import counters

    peer = Peer(model)
    counters.clear()

    def generate(request: Request, progress: Progress | None) -> Result:
        result = peer.generate(request, kernels=False, progress=progress)
        if breaks := sum(counters["graph_break"].values()):
            result.notices.append(f"torch.compile broke its graphs {breaks} times")
        return result

    try:
        yield Side(name, peer.model, generate)
    finally:
        torch.compiler.reset()
