"""What an engine keeps on its device, arranged for each job by a memory plan."""

import math
import threading
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, NamedTuple

from sdfast import memory
from sdfast.backends import BackendChoice
from sdfast.backends.graphs import GraphCache
from sdfast.backends.protocol import Backend
from sdfast.engine.packs import Pack, Packs
from sdfast.engine.takeover import offload, stop_offloading
from sdfast.engine.work import Parts, Work, working_memory
from sdfast.errors import OutOfMemory
from sdfast.models import Model
from sdfast.models.pipeline import networks
from sdfast.models.residence import Residence, check_files, weight_bytes
from sdfast.networks.coding import IN_STRIPS
from sdfast.precision import Precision
from sdfast.sampling.encoders import ImageEncoder, TextEncoder
from sdfast.sampling.packed import PackedStages
from sdfast.sampling.stages import Stages
from sdfast.sampling.stock import StockStages

OFFLOADED = "Memory is short, so some weights come from host memory each time that they are used."


class Arrangement(NamedTuple):
    stages: Stages
    images: int  # in a batch, at most
    notices: list[str]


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
        plan, parts = self.plan(model, work, frugally), Parts.of(model, work, self.packs)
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

    @property
    def has_room_to_pack_again(self) -> bool:
        """Beside a job that keeps its networks. The new ones get as much again to work in."""
        free, graphs = memory.measure(self.device, self.graphs.pool)
        return free - graphs >= 2 * sum(pack.size("exact") for pack in self.packs.known.values())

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

    def _weigh(self, model: Model, work: Work) -> tuple[memory.Needs, int]:
        """What a job needs, and the bytes that it could have if all else of ours left."""
        parts, budget = Parts.of(model, work, self.packs), memory.measure(self.device, self.graphs.pool)
        needs = working_memory(model, work, not parts.stock and self.backend.name.startswith("cuda"))
        if not self._own_memory:
            return needs, budget.free
        held = {pack: pack.nbytes for pack in self.packs.known.values()}
        held |= {each: weight_bytes(each, self.device) for each in self.residence.present}
        used = {each for part in parts for each in part}
        idle = budget.graphs + sum(size for each, size in held.items() if each not in used)
        return replace(needs, idle=idle, **parts.weights(work.precision)), budget.free + sum(held.values())

    def _packed_stages(self, model: Model, work: Work, parts: Parts, plan: memory.Plan) -> PackedStages:
        pipe, packs = model.pipe, self.packs
        recipes: dict[Pack, tuple[Precision, float]] = dict.fromkeys(parts.coders, ("exact", math.inf))
        room = plan.denoiser_room if self._own_memory else math.inf
        for pack in dict.fromkeys(parts.denoiser):  # the UNet has the first claim
            size = pack.size(work.precision)
            recipes[pack] = work.precision, math.inf if size <= room else room
            room = max(room - size, 0)
        for pack, recipe in recipes.items():
            packs.drop_unless_suited(pack, self.backend, *recipe)
        packed: dict[Pack, Any] = {
            pack: packs.network(pack, self.backend, *recipe) for pack, recipe in recipes.items()
        }
        unet, *steering = (packed[pack] for pack in parts.denoiser)
        decoder, encoder, *_ = *map(packed.get, parts.coders), None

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


def too_large(work: Work) -> OutOfMemory:
    return OutOfMemory(
        f"out of memory at {work.size[0]}x{work.size[1]}: try a smaller size, or close other programs"
    )
