"""Finds the fused blocks of a running engine, so that each can be named in a trace or run by itself."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

from sdfast.engine import Engine
from sdfast.inputs.request import Request
from sdfast.networks.attention import ImageAttention, Transformer
from sdfast.networks.controlnet import ControlNet
from sdfast.networks.layers import Downsample, OutputHead, ResNet, Upsample

_KINDS = {
    ResNet: "resnet",
    Transformer: "transformer",
    ImageAttention: "attention",
    Downsample: "downsample",
    Upsample: "upsample",
    OutputHead: "head",
}

Run = Callable[[], Any]  # a block, with the inputs that a job gave it


def capture_blocks(engine: Engine, request: Request) -> dict[str, Run]:
    """The blocks of one step and of the decoder, by name and in the order in which they run."""
    blocks: dict[str, Run] = {}

    def keep(name: str, run: Run) -> Any:
        blocks[name] = run
        return run()

    with around_blocks(engine, keep):
        engine.generate(request.replace(steps=1))
    return blocks


@contextmanager
def around_blocks(engine: Engine, wrap: Callable[[str, Run], Any]) -> Iterator[None]:
    """Calls `wrap(name, run)` in place of each block, outside graphs. The engine must have run before.

    Patching the classes for a while keeps the blocks themselves free of profiling code.
    """
    names = _name_blocks(engine)

    def wrapped(method: Callable[..., Any]) -> Callable[..., Any]:
        def call(block: Any, *args: Any, **kwargs: Any) -> Any:
            run = partial(method, block, *args, **kwargs)
            return wrap(names[id(block)], run) if id(block) in names else run()

        return call

    with ExitStack() as undo:
        undo.enter_context(patch.object(engine.backend, "capturable", False))
        for kind, method in [*((kind, "__call__") for kind in _KINDS), (ControlNet, "steer")]:
            undo.enter_context(patch.object(kind, method, wrapped(getattr(kind, method))))
        yield


def _name_blocks(engine: Engine) -> dict[int, str]:
    """Names such as `unet.down.1.transformer`, by each block's id. A network on stock code has none."""
    names, pipe = {}, engine.model.pipe
    for prefix, model in {"unet": pipe.unet, "controlnet": pipe.controlnet, "vae": pipe.vae.decoder}.items():
        network = (pack := engine.card.packs.known.get(model)) and pack.network
        for section, value in vars(network).items() if network else ():
            if type(value) in _KINDS:
                names[id(value)] = f"{prefix}.{section}"
            else:
                for index, block in enumerate(_blocks_in(value)):
                    names[id(block)] = f"{prefix}.{section}.{index}.{_KINDS[type(block)]}"
        if isinstance(network, ControlNet):
            names[id(network)] = f"{prefix}.steer"
    return names


def _blocks_in(value: Any) -> list[Any]:
    if isinstance(value, list | tuple):
        return [block for item in value for block in _blocks_in(item)]
    return [value] if type(value) in _KINDS else []
