"""The side `compile`: torch.compile at its best."""

import copy
import dataclasses
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from diffusers.models.attention_processor import Attention, FusedAttnProcessor2_0
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_unflatten

from sdfast.backends import recorder
from sdfast.backends.streams import Streams
from sdfast.engine import Engine
from sdfast.engine.card import Arrangement, Work
from sdfast.models import Model
from sdfast.models.upcast import needs_upcast
from sdfast.sampling.schedule import Sampling
from sdfast.sampling.stock import StockStages


class Peer(Engine):
    """Runs a compiled copy of the pipeline, on diffusers' own loop."""

    def __init__(self, model: Model) -> None:
        super().__init__(dataclasses.replace(model, pipe=copy.deepcopy(model.pipe)), backend="torch")
        self._compiled = _CompiledStages(_fused(self.model.pipe.to(model.device)), model.device)

    @contextmanager
    def _arranged(self, job: Any, work: Work, frugally: bool = False) -> Iterator[Arrangement]:
        with torch.no_grad():
            yield Arrangement(self._compiled, work.images, [])


def _fused(pipe: Any) -> Any:
    """With channels-last weights, fused QKV and no LoRA layers."""
    if pipe.get_list_adapters():
        pipe.fuse_lora()
        pipe.unload_lora_weights()
    for network in (pipe.unet, pipe.controlnet, pipe.vae):
        network.to(memory_format=torch.channels_last)
        for attention in [module for module in network.modules() if isinstance(module, Attention)]:
            attention.fuse_projections()
            attention.set_processor(FusedAttnProcessor2_0())
    return pipe


class _CompiledStages(StockStages):
    def __init__(self, pipe: Any, device: torch.device) -> None:
        super().__init__(pipe, device)
        graphs = recorder.recorder_for(Streams(device))

        def replayed(function: Callable[..., Any]) -> Callable[..., Any]:
            return Replayed(function, graphs, device) if graphs else function

        self._encode_text = replayed(super().encode_text)
        for network in (pipe.controlnet, pipe.unet):
            network.forward = replayed(torch.compile(network.forward, dynamic=False))
        vae = copy.deepcopy(pipe.vae).float() if needs_upcast(pipe) else pipe.vae  # once, for its graph
        self._decode = replayed(torch.compile(vae.decode, dynamic=False))

    def encode_text(self, encoder: str, ids: Tensor, layer: int, normalised: bool) -> list[Tensor]:
        return [x.clone() for x in self._encode_text(encoder, ids, layer, normalised)]

    def scheduler(self, sampling: Sampling) -> Any:
        """Its timesteps stay on the host. Otherwise a step looks one up, and so waits for the device."""
        scheduler = super().scheduler(sampling)
        set_timesteps = scheduler.set_timesteps
        scheduler.set_timesteps = lambda steps, device: set_timesteps(steps)
        return scheduler

    def decode(self, latents: Tensor) -> Tensor:
        return self._decode(latents, return_dict=False)[0]


class _Recording(NamedTuple):
    inputs: list[Any]
    replay: Callable[[], None]
    outputs: Any


class Replayed:
    """A function as one graph for each kind of call. Unlike `reduce-overhead`, a replay checks no guards."""

    def __init__(self, function: Callable[..., Any], graphs: recorder.Recorder, device: torch.device) -> None:
        self._function, self._graphs, self._device = function, graphs, device
        self._recordings: dict[Hashable, _Recording] = {}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        values, layout = tree_flatten((args, kwargs))
        kind = len(args), *kwargs, *(x.shape if isinstance(x, Tensor) else x for x in values)
        if kind not in self._recordings:
            inputs = [x.to(self._device, copy=True) if isinstance(x, Tensor) else x for x in values]
            args, kwargs = tree_unflatten(inputs, layout)
            self._function(*args, **kwargs)  # it compiles
            recorded = self._graphs.record(lambda: self._function(*args, **kwargs))
            self._recordings[kind] = _Recording(inputs, *recorded)
        inputs, replay, outputs = self._recordings[kind]
        for buffer, value in zip(inputs, values, strict=True):
            if isinstance(value, Tensor):
                buffer.copy_(value, non_blocking=True)
        replay()
        return outputs
