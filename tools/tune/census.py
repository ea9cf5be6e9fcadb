"""The kernel calls that a picture makes, found on the meta device with no weights and no GPU."""

from collections import Counter
from functools import cache
from typing import Any, NamedTuple

import torch

from sdfast.backends.cuda.arch import Arch
from sdfast.backends.cuda.backend import CudaBackend
from sdfast.backends.cuda.call import Call
from sdfast.backends.cuda.filters import pack_layer
from sdfast.backends.cuda.gemm import Gemm
from sdfast.backends.graphs import GraphCache
from sdfast.models.random.weights import random_pipeline, random_taesd
from sdfast.networks import vae
from sdfast.networks.controlnet import ControlNet
from sdfast.networks.unet import UNet
from sdfast.readers.pipeline import read
from sdfast.sampling.loop import Denoiser

META = torch.device("meta")


class Picture(NamedTuple):
    architecture: str
    size: tuple[int, int]
    count: int = 1
    steps: int = 20
    guided: bool = True
    tiny_vae: bool = False
    painted: bool = False  # it starts from an image
    tokens: int = 77
    int8_speedup: int = 0  # for fast precision: the card's, which chooses the layers


class _Nowhere:
    """Stands in for the device, and for the planner: any plan gives outputs of the right shapes."""

    arch, launches = Arch("sm_89", 46), False

    def __init__(self, calls: list[Call]) -> None:
        self._calls = calls

    def launch(self, *arguments: Any) -> None:
        pass

    def plan(self, call: Call) -> Any:
        return _plan(call) if isinstance(call, Gemm) else None

    def takes(self, call: Call) -> bool:
        """A fused call counts, and so do its parts, which some cards run instead."""
        self._calls.append(call)
        return False


class _Counting(CudaBackend):
    def __init__(self) -> None:
        self._paired, self.calls = False, list[Call]()
        self.int8_speedup = 2
        self.device = self.planner = _Nowhere(self.calls)  # type: ignore[assignment]

    def pack(self, layer: Any) -> Any:
        return pack_layer(layer)

    def _serve(self, call: Any) -> Any:
        call.paired = self._paired
        self.calls.append(call)
        if isinstance(call, Gemm):
            return call.run(self.device, _plan(call))
        return call.run(self.device, call.plans(self.device.arch)[0])


_PLANS: dict[str, Any] = {}


def _plan(call: Gemm) -> Any:
    if call.shape not in _PLANS:
        _PLANS[call.shape] = call.plans(_Nowhere.arch)[0]
    return _PLANS[call.shape]


_OPS = _Counting()


@cache
def _networks(
    architecture: str, int8_speedup: int
) -> tuple[Any, UNet, ControlNet, dict[bool, tuple[vae.Coder, vae.Coder]]]:
    pipe, tiny = random_pipeline(architecture, META, torch.float16), random_taesd(META, torch.float16, META)

    def pack(module: Any) -> Any:
        reading, _OPS.int8_speedup = read(module), int8_speedup
        return reading.pack(reading.weights(META), _OPS, "fast")

    coders = {
        small: (pack(each.encoder), pack(each.decoder)) for small, each in ((False, pipe.vae), (True, tiny))
    }
    return pipe.unet.config, pack(pipe.unet), pack(pipe.controlnet), coders


def census(picture: Picture) -> dict[str, tuple[Call, int]]:
    """One call of each shape, by its key, and how often the picture makes it."""
    config, unet, controlnet, coders = _networks(picture.architecture, picture.int8_speedup)
    (encoder, decoder), (width, height) = coders[picture.tiny_vae], picture.size
    calls: dict[str, Call] = {}
    counts: Counter[str] = Counter()

    def new(*shape: int, dtype: torch.dtype = torch.float16) -> torch.Tensor:
        return torch.empty(shape, dtype=dtype, device=META)

    def count(times: int) -> None:
        for call in _OPS.calls:
            calls.setdefault(call.key, call)
            counts[call.key] += times
        _OPS.calls.clear()

    texts = picture.count * (1 + picture.guided)
    text, latents = new(texts, picture.tokens, config.cross_attention_dim), new(1, height // 8, width // 8, 4)
    fixed, rows = {}, {}
    for name, network in {"text": unet, "control 0": controlnet}.items():
        time = new(texts if config.addition_embed_type else 1, 4 * config.block_out_channels[0])
        fixed[name] = {"text": text, "keys_values": network.project_text(_OPS, text)}
        rows[name] = {"time": time, "shifts": network.project_time(time)}
    fixed["control 0"]["hint"] = controlnet.embed_hint(_OPS, new(1, height, width, 3)).repeat(
        picture.count, 1, 1, 1
    )
    rows["control 0"]["scales"] = new(len(controlnet.outputs), texts, dtype=torch.float32)
    if picture.painted:
        encoder.forward(_OPS, new(1, height, width, 3))
    count(1)
    denoiser = Denoiser(GraphCache(META), unet, {0: controlnet})
    prediction = denoiser.predict(_OPS, latents.repeat(picture.count, 1, 1, 1), fixed, rows, None)
    terms = new(2, picture.count, *latents.shape[1:], dtype=torch.float32)
    _OPS.sampler_step(prediction, terms.new_empty(picture.count), terms, terms.new_empty(2))
    count(picture.steps)
    decoder.forward(_OPS, latents)
    count(picture.count)
    return {key: (call, counts[key]) for key, call in calls.items()}
