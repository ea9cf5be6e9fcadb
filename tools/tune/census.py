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
from sdfast.blocks import vae
from sdfast.blocks.controlnet import ControlNet
from sdfast.blocks.packing import Packer
from sdfast.blocks.unet import UNet
from sdfast.models.random.weights import random_pipeline, random_taesd
from sdfast.sampling.conditioners import ControlNetConditioner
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
    fast: bool = False


class _Nowhere:
    """Stands in for the device, and for the planner: any plan gives outputs of the right shapes."""

    arch, launches = Arch("sm_89", 46, fp8=True), False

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
        self._paired, self._headroom, self.calls = False, None, list[Call]()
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
    architecture: str, fast: bool
) -> tuple[UNet, ControlNet, dict[bool, tuple[vae.Coder, vae.Coder]]]:
    pipe, tiny = random_pipeline(architecture, META, torch.float16), random_taesd(META, torch.float16, META)
    full = vae.Encoder(pipe.vae.encoder, Packer(_OPS)), vae.Decoder(pipe.vae.decoder, Packer(_OPS))
    small = vae.TinyEncoder(tiny.encoder, Packer(_OPS)), vae.TinyDecoder(tiny.decoder, Packer(_OPS))
    return (
        UNet(pipe.unet, Packer(_OPS, fast=fast)),
        ControlNet(pipe.controlnet, Packer(_OPS, fast=fast)),
        {False: full, True: small},
    )


def census(picture: Picture) -> dict[str, tuple[Call, int]]:
    """One call of each shape, by its key, and how often the picture makes it."""
    unet, controlnet, coders = _networks(picture.architecture, picture.fast)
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

    config, texts = unet.model.config, picture.count * (1 + picture.guided)
    text, latents = new(texts, picture.tokens, config.cross_attention_dim), new(1, height // 8, width // 8, 4)
    fixed, rows = [], []
    for network in (unet, controlnet):
        time = new(texts if config.addition_embed_type else 1, 4 * config.block_out_channels[0])
        fixed.append([text, network.project_text(_OPS, text)])
        rows.append([torch.cat([network.project_time(time), time], dim=-1)])
    fixed[1].append(controlnet.embed_hint(_OPS, new(1, height, width, 3)).repeat(picture.count, 1, 1, 1))
    rows[1].append(new(len(controlnet.outputs), texts, dtype=torch.float32))
    if picture.painted:
        encoder.forward(_OPS, new(1, height, width, 3))
    count(1)
    denoiser = Denoiser(unet, [ControlNetConditioner(controlnet, 0)], GraphCache(META))
    prediction = denoiser.predict(_OPS, latents.repeat(picture.count, 1, 1, 1), fixed, rows)
    terms = new(2, picture.count, *latents.shape[1:], dtype=torch.float32)
    _OPS.sampler_step(prediction, terms.new_empty(picture.count), terms, terms.new_empty(2))
    count(picture.steps)
    decoder.forward(_OPS, latents)
    count(picture.count)
    return {key: (call, counts[key]) for key, call in calls.items()}
