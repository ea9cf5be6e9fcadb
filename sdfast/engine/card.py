"""What an engine keeps on its device, arranged for each job by a memory plan."""

import math
import threading
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from sdfast import memory
from sdfast.backends import BackendChoice
from sdfast.backends.graphs import GraphCache
from sdfast.backends.protocol import Backend
from sdfast.engine.packs import Pack, Packs
from sdfast.engine.takeover import offload, stop_offloading
from sdfast.errors import OutOfMemory
from sdfast.models import Model
from sdfast.models.pipeline import controlnets, networks
from sdfast.models.residence import Residence, check_files, weight_bytes
from sdfast.models.upcast import needs_upcast
from sdfast.networks.coding import IN_STRIPS
from sdfast.precision import Precision
from sdfast.sampling.encoders import ImageEncoder, TextEncoder
from sdfast.sampling.packed import PackedStages
from sdfast.sampling.stages import Stages
from sdfast.sampling.stock import StockStages

OFFLOADED = "Memory is short, so some weights come from host memory each time that they are used."


@dataclass(frozen=True)
class Work:
    """All of a job that decides what it needs on the device."""

    size: tuple[int, int]
    images: int = 1
    guided: bool = True
    places: tuple[int, ...] = (0,)  # of its ControlNets
    reads_image: bool = False
    adapter: Any = None
    precision: Precision = "exact"
    kernels: bool = True


class Arrangement(NamedTuple):
    stages: Stages
    images: int  # in a batch, at most
    notices: list[str]


class _Parts(NamedTuple):
    """What a job runs."""

    denoiser: list[Pack]  # the UNet, and then the ControlNets
    coders: list[Pack]  # the VAE's decoder, and perhaps its encoder
    encoders: list[Any]  # stock modules that can work from host memory too
    stock: list[Any]  # and those that have to be on the device


class Card:
    """A model's presets share one, as they share their networks. Its users hold the `lock`."""

    def __init__(self, model: Model, backends: BackendChoice) -> None:
        self.device, self._dtype, self._low_memory = model.device, model.dtype, model.low_memory
        self.backends, self.lock, self.graphs = backends, threading.RLock(), GraphCache(self.device)
        self.packs, self.residence = Packs(self.graphs, pin=model.low_memory), Residence(self.device)
        self._plans, self._own_memory = memory.Plans[memory.Plan](), self.device.type == "cuda"
        self._last: Work | None = None
        self._offloaded: Any = None  # the pipeline that diffusers' offloading is moving

    @property
    def backend(self) -> Backend:
        return self.backends.get(self.device, self._dtype)

    def plan(self, model: Model, work: Work, frugally: bool = False) -> memory.Plan:
        if work.kernels:
            self._stop_offloading()
        if frugally:
            return memory.plan_frugally(*self._weigh(model, work))
        return self._plans.get(
            (id(model), work), self.device, lambda: memory.plan_memory(*self._weigh(model, work))
        )

    def arrange(self, model: Model, work: Work, frugally: bool = False) -> Arrangement:
        """Frees what has to go before it brings or packs anything."""
        plan, parts = self.plan(model, work, frugally), self._parts(model, work)
        if not plan.images:
            raise too_large(work)
        offloads = self._own_memory and plan.denoiser_room < math.inf
        by_diffusers = not work.kernels and (offloads or (self._own_memory and self._low_memory))
        staying = parts.stock + parts.encoders * plan.encoders_stay
        if by_diffusers:
            staying = [each for each in staying if each not in networks(model.pipe)]
        if self._offloaded is not (model.pipe if by_diffusers else None):
            self._stop_offloading()
        if not plan.idle_stays or by_diffusers:
            self.clear(staying, parts.denoiser + parts.coders, graphs=frugally or work != self._last)
        self._last = work
        for network in staying:
            self.residence.bring(network)
        notices = [OFFLOADED] * (offloads and not self._low_memory)
        if work.kernels:
            stages: Stages = self._packed_stages(model, work, parts, plan)
            notices += self.backends.notices(self.device, self._dtype) + [IN_STRIPS] * (plan.vae == "strips")
            notices += [fallback for pack in parts.denoiser + parts.coders for fallback in pack.fallbacks]
            return Arrangement(stages, plan.images, notices)
        if by_diffusers and not self._offloaded:
            self._offloaded = offload(model.pipe, self.device)
        return Arrangement(StockStages(model.pipe, self.device), plan.images, notices)

    def clear(self, networks: Iterable[Any] = (), packs: Iterable[Pack] = (), graphs: bool = True) -> None:
        """Frees the device of all but these stock networks and these packs."""
        leaving = self.residence.present - set(networks)
        dropped = {pack for pack in self.packs.known.values() if pack.network} - set(packs)
        for network in leaving:
            self.packs.drop_encoder(network)
            self.residence.send_home(network)
        for pack in dropped:
            self.packs.drop(pack)
        if graphs:
            self.graphs.clear()
        if self._own_memory and (graphs or leaving or dropped):
            memory.release()

    def _stop_offloading(self) -> None:
        if self._offloaded:
            stop_offloading(self._offloaded, self.residence)
            self._offloaded = None

    def _parts(self, model: Model, work: Work) -> _Parts:
        pipe, adapter = model.pipe, [work.adapter] * bool(work.adapter)
        steering = [controlnets(pipe)[place] for place in work.places]
        denoiser, coders = [], []
        if work.kernels:
            denoiser = [self.packs.read(pipe, pipe.unet, model.shared.adapters.changes["unet"])]
            denoiser += [self.packs.read(pipe, network) for network in steering]
            coders = [
                self.packs.read(pipe, each)
                for each in (pipe.vae.decoder, pipe.vae.encoder)[: 1 + work.reads_image]
            ]
        if work.kernels and not any(pack.fallbacks for pack in denoiser + coders):
            names = (*model.family.text_encoders, "safety_checker")
            return _Parts(
                denoiser,
                coders,
                [each for name in names if (each := getattr(pipe, name, None))] + adapter,
                [],
            )
        added = (
            [each for each in steering if each not in pipe.controlnet.modules()] if any(work.places) else []
        )
        return _Parts(denoiser, coders, [], networks(pipe) + added + adapter)

    def _weigh(self, model: Model, work: Work) -> tuple[memory.Needs, int]:
        """What a job needs, and the bytes that it could have if all else of ours left."""
        parts, pipe, pixels = self._parts(model, work), model.pipe, math.prod(work.size)
        ours = work.kernels and not parts.stock and self.backend.name.startswith("cuda")
        latents = pixels // pipe.vae_scale_factor**2 * (1 + work.guided)
        step = memory.step_bytes(latents, pipe.unet.config.block_out_channels[0], self._dtype)
        coding = memory.vae_bytes(pixels, pipe.vae.config.block_out_channels[0], self._dtype, ours)
        if not work.kernels:  # stock decodes a whole batch at once
            step, coding = max(step, coding * (1 + needs_upcast(pipe))), 0
        needs = memory.Needs(1 if self._low_memory else work.images, step, coding)
        budget = memory.measure(self.device, self.graphs.pool)
        if not self._own_memory:
            return needs, budget.free

        held = {pack: pack.nbytes for pack in self.packs.known.values()}
        held |= {each: weight_bytes(each, self.device) for each in self.residence.present}
        used = {each for part in parts for each in part}
        needs = replace(
            needs,
            denoiser=sum(_size(pack, work.precision) for pack in set(parts.denoiser))
            + sum(map(weight_bytes, parts.stock)),
            vae=sum(_size(pack, "exact") for pack in parts.coders),
            encoders=sum(map(weight_bytes, parts.encoders)),
            idle=sum(size for each, size in held.items() if each not in used) + budget.graphs,
        )
        return needs, budget.free + sum(held.values())

    def _packed_stages(self, model: Model, work: Work, parts: _Parts, plan: memory.Plan) -> PackedStages:
        pipe, packs, ops = model.pipe, self.packs, self.backend
        room = plan.denoiser_room if self._own_memory else math.inf
        recipes: dict[Pack, tuple[Backend, Precision, float]] = dict.fromkeys(
            parts.coders, (ops, "exact", math.inf)
        )
        for pack in dict.fromkeys(parts.denoiser):
            size = _size(pack, work.precision) if room < math.inf else 0
            recipes[pack], room = (
                (ops, work.precision, math.inf if size <= room else room),
                max(room - size, 0),
            )
        for pack, recipe in recipes.items():
            packs.drop_unless_suited(pack, *recipe)
        unet, *steering = (packs.network(pack, *recipes[pack]) for pack in parts.denoiser)
        decoder, encoder, *_ = *(packs.network(pack, *recipes[pack]) for pack in parts.coders), None

        for network in () if plan.encoders_stay else parts.encoders:
            check_files(network)
            self.residence.move_buffers(network)
        changes = model.shared.adapters.changes
        text = {
            name: packs.encoder(TextEncoder, getattr(pipe, name), changes[name])
            for name in model.family.text_encoders
        }
        denoiser = None
        if unet and all(steering):
            images = (
                packs.encoder(ImageEncoder, work.adapter) if work.adapter and not unet.hosts_blocks else None
            )
            denoiser = packs.denoisers.of(unet, dict(zip(work.places, steering, strict=True)), images)
        return PackedStages(pipe, self.device, self.graphs, text, denoiser, encoder, decoder, plan.vae)


def _size(pack: Pack, precision: Precision) -> int:
    return pack.reading.packed_bytes(precision) if pack.reading else 0


def too_large(work: Work) -> OutOfMemory:
    return OutOfMemory(
        f"out of memory at {work.size[0]}x{work.size[1]}: try a smaller size, or close other programs"
    )
