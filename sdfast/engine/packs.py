"""The networks that an engine has packed from its pipeline's modules."""

import math
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import torch
from diffusers import AutoencoderKL, AutoencoderTiny

from sdfast import memory
from sdfast.backends.graphs import GraphCache
from sdfast.backends.protocol import Backend
from sdfast.models.residence import check_files, home_of
from sdfast.models.upcast import overflows_in_half
from sdfast.precision import Precision
from sdfast.readers.modules import is_hooked
from sdfast.readers.pipeline import Reading, read
from sdfast.readers.support import Unsupported, require
from sdfast.sampling.encoders import Encoder
from sdfast.sampling.loop import Denoisers


@dataclass(eq=False)
class Pack:
    """One module: how it reads, and what was last made of it."""

    owner: Any  # the pipeline's component that it is, or is in
    version: Hashable  # of its LoRAs
    reading: Reading | None
    fallbacks: list[str]  # what stays on stock code, and why
    network: Any = None
    recipe: tuple[Backend, Precision] | None = None  # what it was packed for
    room: float = math.inf
    nbytes: int = 0  # that it holds on a GPU

    def size(self, precision: Precision) -> int:
        """About how many it would hold with no layer offloaded."""
        return self.reading.packed_bytes(precision) if self.reading else 0


class Packs:
    """Nothing is read or packed twice unless its LoRAs, its precision or its room have changed."""

    def __init__(self, graphs: GraphCache, pin: bool) -> None:
        self._device, self._pin = graphs.streams.device, pin
        self.denoisers = Denoisers(graphs)
        self.known: dict[Any, Pack] = {}
        self._encoders: dict[Any, tuple[Hashable, Any]] = {}

    def read(self, pipe: Any, module: Any, version: Hashable = None) -> Pack:
        if (pack := self.known.get(module)) and pack.version == version:
            return pack
        if pack:
            self.drop(pack)
        owner, name = pipe.vae if module in pipe.vae.children() else module, type(module).__name__
        try:
            require(not is_hooked(module), "it is hooked")
            require(module is not pipe.unet or not module.config.time_cond_proj_dim, "it embeds its guidance")
            reading = read(module) if owner is module else _read_coder(pipe, module)
            fallbacks = [
                f"layers of {name} run on stock code: {why}" for why in reading.stock_blocks.values()
            ]
            self.known[module] = Pack(owner, version, reading, fallbacks)
        except Unsupported as reason:
            self.known[module] = Pack(owner, version, None, [f"{name} runs on stock code: {reason}"])
        return self.known[module]

    def drop_unless_suited(self, pack: Pack, ops: Backend, precision: Precision, room: float) -> None:
        if pack.recipe != (ops, precision) or not memory.worth_keeping(pack.room, room):
            self.drop(pack)

    def network(self, pack: Pack, ops: Backend, precision: Precision, room: float) -> Any:
        """None if the module has to run as it is."""
        if pack.network is None and pack.reading:
            check_files(pack.owner)
            before = self._allocated()
            # A shared tensor would keep the stock side's copy on the GPU after that has left.
            weights = pack.reading.weights(self._device, shares=home_of(self._device) == self._device)
            pack.network = pack.reading.pack(weights, ops, precision, room=room, pin=self._pin)
            pack.recipe, pack.room, pack.nbytes = (ops, precision), room, self._allocated() - before
        return pack.network

    def drop(self, pack: Pack) -> None:
        if pack.network:
            self.denoisers.forget(pack.network)
        pack.network, pack.nbytes = None, 0

    def encoder(self, kind: type[Encoder], module: Any, version: Hashable = None) -> Any:
        """For the module as it lies now."""
        state = version, next(module.parameters()).data_ptr()
        if module not in self._encoders or self._encoders[module][0] != state:
            self.drop_encoder(module)
            self._encoders[module] = state, kind(module, self._device)
        return self._encoders[module][1]

    def drop_encoder(self, module: Any) -> None:
        """It holds the module's weights where they lay."""
        self.denoisers.forget(self._encoders.pop(module, (None, None))[1])

    def _allocated(self) -> int:
        return torch.cuda.memory_allocated(self._device) if self._device.type == "cuda" else 0


def _read_coder(pipe: Any, coder: Any) -> Reading:
    vae, mix = pipe.vae, "quant_conv" if coder is pipe.vae.encoder else "post_quant_conv"
    require(type(vae) in (AutoencoderKL, AutoencoderTiny), f"unknown {type(vae).__name__}")
    require(not vae.use_tiling, "the VAE works in tiles")
    beside = {mix: layer} if (layer := getattr(vae, mix, None)) else {}
    return read(coder, overflows=overflows_in_half(pipe), beside=beside)
