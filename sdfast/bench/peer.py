"""The side `compile`: torch.compile at its best."""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from diffusers.models.attention_processor import Attention, FusedAttnProcessor2_0
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_unflatten

from sdfast.backends import recorder
from sdfast.backends.streams import Streams


def compile_pipeline(pipe: Any) -> Any:
    """With CUDA graphs, channels-last weights, fused QKV and no LoRA layers."""
    if pipe.get_list_adapters():
        pipe.fuse_lora()
        pipe.unload_lora_weights()
    for network in (pipe.unet, pipe.controlnet, pipe.vae):
        network.to(memory_format=torch.channels_last)
        for attention in [module for module in network.modules() if isinstance(module, Attention)]:
            attention.fuse_projections()
            attention.set_processor(FusedAttnProcessor2_0())
    graphs = recorder.recorder_for(Streams(pipe.unet.device))
    for network, method in ((pipe.controlnet, "forward"), (pipe.unet, "forward"), (pipe.vae, "decode")):
        compiled = torch.compile(getattr(network, method), dynamic=False)
        setattr(network, method, Replayed(compiled, graphs) if graphs else compiled)
    return pipe


class _Recording(NamedTuple):
    inputs: list[Any]
    replay: Callable[[], None]
    outputs: Any


class Replayed:
    """A function as one graph for each kind of call. Unlike `reduce-overhead`, a replay checks no guards."""

    def __init__(self, function: Callable[..., Any], graphs: recorder.Recorder) -> None:
        self._function, self._graphs = function, graphs
        self._recordings: dict[Hashable, _Recording] = {}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        values, layout = tree_flatten((args, kwargs))
        kind = len(args), *kwargs, *(x.shape if isinstance(x, Tensor) else x for x in values)
        if kind not in self._recordings:
            inputs = [x.clone() if isinstance(x, Tensor) else x for x in values]
            args, kwargs = tree_unflatten(inputs, layout)
            self._function(*args, **kwargs)  # it compiles
            recorded = self._graphs.record(lambda: self._function(*args, **kwargs))
            self._recordings[kind] = _Recording(inputs, *recorded)
        inputs, replay, outputs = self._recordings[kind]
        for buffer, value in zip(inputs, values, strict=True):
            if isinstance(value, Tensor):
                buffer.copy_(value)
        replay()
        return outputs
