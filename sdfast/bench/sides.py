"""The sides of `sdfast bench`. Each starts from the stock pipeline and leaves nothing behind."""

import copy
import dataclasses
import gc
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from diffusers.models.attention_processor import Attention, FusedAttnProcessor2_0

from sdfast.adapter.accelerator import Accelerator
from sdfast.adapter.swap import install, restore
from sdfast.bench.compare import Side
from sdfast.engine import Engine, Result
from sdfast.inputs.request import Request
from sdfast.inputs.scribble import control_map
from sdfast.models import Model
from sdfast.sampling.noise import seeded_generator
from sdfast.sampling.schedule import Sampling, make_scheduler
from sdfast.sampling.spec import Progress
from sdfast.stopwatch import Stopwatch


def default_sides(engine: Engine) -> list[str]:
    """Those that differ on this device, short of the slow `compile`."""
    kernels = ["kernels"] * (engine.backend.name != "torch")
    on_hopper = engine.backend.name == "cuda"  # elsewhere our kernels are `cuda-sm80` already
    return ["stock", "vendor", *kernels, "pipe", *["sm80"] * on_hopper]


def open_side(name: str, model: Model, backend: str | None, force: bool) -> AbstractContextManager[Side]:
    """`backend` and `force` apply to the sides `kernels` and `pipe`."""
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
        case "pipe":
            return _accelerated_pipe(name, model, backend, force)
        case "sm80":
            return _engine(name, model, "cuda-sm80", True)
    raise ValueError(f"unknown side {name!r}")


def release_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def stock_generate(model: Model) -> Callable[..., Result]:
    return partial(Engine(model, backend="torch").generate, kernels=False)


@contextmanager
def _stock(name: str, model: Model) -> Iterator[Side]:
    yield Side(name, model, stock_generate(model))


@contextmanager
def _engine(name: str, model: Model, backend: str | None, force: bool) -> Iterator[Side]:
    engine = Engine(model, backend=backend, force=force)
    try:
        yield Side(name, model, engine.generate, engine.backend)
    finally:
        restore(model.pipe)


@contextmanager
def _accelerated_pipe(name: str, model: Model, backend: str | None, force: bool) -> Iterator[Side]:
    accelerator = Accelerator(backend, force)
    install(model.pipe, accelerator)
    try:
        generate = partial(_call_pipe, model.pipe, accelerator)
        yield Side(name, model, generate, accelerator.backend_for(next(model.pipe.unet.parameters())))
    finally:
        restore(model.pipe)


def _call_pipe(pipe: Any, accelerator: Accelerator, request: Request, progress: Progress | None) -> Result:
    """A diffusers user's own call: the pipeline tokenizes, loops and converts to images by itself."""
    stopwatch = Stopwatch(pipe._execution_device)

    def after_step(pipe: Any, step: int, timestep: Any, tensors: dict[str, Any]) -> dict[str, Any]:
        stopwatch.finish("denoise")
        if progress is not None:
            progress(step + 1, request.steps)
        return tensors

    control = control_map(request)
    stopwatch.finish("inputs")
    with ExitStack() as undo:
        undo.enter_context(pipe.text_encoder.register_forward_hook(lambda *_: stopwatch.finish("prompt")))
        undo.callback(setattr, pipe, "scheduler", pipe.scheduler)
        pipe.scheduler = make_scheduler(pipe.scheduler.config, Sampling.of(request))
        images = pipe(
            request.full_prompt,
            control,
            negative_prompt=request.negative_prompt,
            num_images_per_prompt=request.count,
            num_inference_steps=request.steps,
            eta=request.eta,
            guidance_scale=request.guidance,
            generator=[seeded_generator(request.seed + i) for i in range(request.count)],
            controlnet_conditioning_scale=request.strength,
            guess_mode=request.guess_mode,
            control_guidance_start=request.control_start,
            control_guidance_end=request.control_end,
            callback_on_step_end=after_step,
        ).images
    stopwatch.finish("decode")
    return Result(images, control, stopwatch.read(), request, list(accelerator.fallbacks))


@contextmanager
def _compiled(name: str, model: Model) -> Iterator[Side]:
    from torch._dynamo.utils import counters

    peer = dataclasses.replace(model, pipe=_compile(copy.deepcopy(model.pipe)))
    stock = stock_generate(peer)
    counters.clear()

    def generate(request: Request, progress: Progress | None) -> Result:
        result = stock(request, progress=progress)
        if breaks := sum(counters["graph_break"].values()):
            result.notices.append(f"torch.compile broke its graphs {breaks} times")
        if skips := counters["inductor"]["cudagraph_skips"]:
            result.notices.append(f"torch.compile left {skips} graphs out of CUDA graphs")
        return result

    try:
        # The decoder runs once a picture: the first compiles it, the second records it, the third replays it.
        yield Side(name, peer, generate, warm_ups=3)
    finally:
        torch.compiler.reset()


def _compile(pipe: Any) -> Any:
    """torch.compile at its best: CUDA graphs, channels-last weights, fused QKV and no LoRA layers."""
    if pipe.get_list_adapters():
        pipe.fuse_lora()
        pipe.unload_lora_weights()
    for network in (pipe.unet, pipe.controlnet, pipe.vae):
        network.to(memory_format=torch.channels_last)
        for attention in [module for module in network.modules() if isinstance(module, Attention)]:
            attention.fuse_projections()
            attention.set_processor(FusedAttnProcessor2_0())
    compiled = partial(torch.compile, mode="reduce-overhead", dynamic=False)
    controlnet = compiled(pipe.controlnet.forward)

    def start_step(*args: Any, **kwargs: Any) -> Any:
        torch.compiler.cudagraph_mark_step_begin()  # or the UNet's graph may overwrite the residuals
        return controlnet(*args, **kwargs)

    pipe.controlnet.forward = start_step
    pipe.unet.forward = compiled(pipe.unet.forward)
    pipe.vae.decode = compiled(pipe.vae.decode)
    return pipe
