"""What stays on the GPU and how much work it takes at once, decided before the work starts.

Waiting for an error would not do: on Windows the driver spills to host memory, slowly, and raises nothing.
"""

import gc
import math
import time
from collections import Counter
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Generic, Literal, NamedTuple, TypeVar

import psutil
import torch

from sdfast.backends.streams import WHOLE_DEVICE

Outcome = TypeVar("Outcome")
# How an image goes through the VAE: as a graph; directly, which takes less memory; directly once the graphs
# have given up theirs; or in strips, which take next to none.
VaeMode = Literal["graph", "direct", "alone", "strips"]

MARGIN = 3 << 26  # bytes, for the libraries' workspaces and the allocator's gaps
_ROOM_STEP = 1 << 26  # so that nearly equal budgets give one plan, and nothing is packed again
_IN_TRANSIT = 3 << 27  # for the offloaded layers that are visiting the GPU
_WORTH_OFFLOADING = 5 << 27  # for the VAE's sake: so many weights cross the bus faster than strips do
_MOST_PLANS = 64
# The peak of working memory, in feature maps at the full size. The VAE's is on our kernels, or on PyTorch's.
_STEP_MAPS = 36
_VAE_MAPS = {True: 6.5, False: 10}


def step_bytes(latents: int, width: int, dtype: torch.dtype) -> int:
    """For a UNet of this first `width`, with a ControlNet. `latents` counts both guidance halves."""
    return _STEP_MAPS * latents * width * dtype.itemsize


def vae_bytes(pixels: int, width: int, dtype: torch.dtype, on_kernels: bool) -> int:
    """For one image through an encoder or a decoder, outside a graph."""
    return int(_VAE_MAPS[on_kernels] * pixels * width * dtype.itemsize)


@dataclass(frozen=True)
class Needs:
    """Of one job. All but `images` are bytes."""

    images: int = 1
    step: int = 1  # working memory for each image
    coding: int = 0  # and for one in the VAE
    denoiser: int = 0  # the weights of the UNet and the ControlNets
    vae: int = 0
    encoders: int = 0  # of text and images: they work least, so they leave first
    idle: int = 0  # what other jobs have left on the GPU: the other side's weights, and graphs


@dataclass(frozen=True)
class Plan:
    images: int  # in a batch. None fits if it is 0
    vae: VaeMode = "graph"
    denoiser_room: float = math.inf  # the bytes of its weights that stay. The others are offloaded
    encoders_stay: bool = True
    idle_stays: bool = True


def plan_memory(needs: Needs, budget: int) -> Plan:
    """The fastest way to do a job in so many bytes."""
    spare, small_vae = budget - MARGIN - needs.vae - needs.denoiser, needs.coding <= _WORTH_OFFLOADING
    working = needs.step + needs.coding * small_vae
    if spare < working:
        return _plan_offloading(needs, budget, working + _IN_TRANSIT)
    least = max(working, needs.coding) if needs.coding <= spare else working
    encoders_stay = spare - needs.encoders >= least
    spare -= needs.encoders * encoders_stay
    batches = math.ceil(needs.images / max((spare - needs.coding) // needs.step, 1))
    images = math.ceil(needs.images / batches)
    steps = images * needs.step
    idle_stays = steps + 2 * needs.coding + needs.idle <= spare
    return Plan(images, _vae_mode(needs.coding, steps, spare), math.inf, encoders_stay, idle_stays)


def _plan_offloading(needs: Needs, budget: int, working: int) -> Plan:
    if needs.coding <= working + _WORTH_OFFLOADING:
        working = max(working, needs.coding)
    room = max(budget - MARGIN - needs.vae - working, 0) // _ROOM_STEP * _ROOM_STEP
    vae = _vae_mode(needs.coding, needs.step, budget - MARGIN - needs.vae - room)
    return Plan(
        int(needs.step <= budget),
        "direct" if vae == "graph" else vae,
        room,
        encoders_stay=False,
        idle_stays=False,
    )


def _vae_mode(coding: int, steps: int, spare: int) -> VaeMode:
    """Beside graphs that hold so many bytes for their `steps`."""
    peaks: dict[VaeMode, int] = {"graph": steps + 2 * coding, "direct": steps + coding, "alone": coding}
    return next((mode for mode, peak in peaks.items() if peak <= spare), "strips")


def plan_frugally(needs: Needs, budget: int) -> Plan:
    """For a job that ran out of memory although it had a plan."""
    room = plan_memory(needs, budget - max(budget // 8, _IN_TRANSIT)).denoiser_room
    return Plan(1, "strips", room, encoders_stay=False, idle_stays=False)


def left_out(sizes: Mapping[str, int], room: int) -> frozenset[str]:
    """The blocks that do not fit. Small ones go in first: they are the fine levels, which gain most."""
    ordered = sorted(sizes, key=sizes.__getitem__)
    return frozenset(name for name in ordered if (room := room - sizes[name]) < 0)


class Budget(NamedTuple):
    free: int  # bytes that new tensors could take, once the caller's graphs are gone
    graphs: int  # of which those graphs hold so many


def measure(device: torch.device, pool: Hashable = None) -> Budget:
    """`pool` is that of the caller's graphs. Other devices than CUDA's share the host's memory."""
    if device.type != "cuda":
        return Budget(psutil.virtual_memory().available + psutil.swap_memory().free, 0)
    free, total = torch.cuda.mem_get_info(device)
    allowed = int(total * torch.cuda.get_per_process_memory_fraction(device))
    idle = idle_in_graphs(device)
    own = idle.pop(pool, 0)
    in_use = torch.cuda.memory_allocated(device) + idle.total()
    return Budget(min(free + torch.cuda.memory_reserved(device), allowed) - in_use, own)


def idle_in_graphs(device: torch.device) -> Counter[Hashable]:
    """Bytes by pool. A graph's intermediate tensors are free to the allocator, yet replays write to them."""
    idle = Counter[Hashable]()
    for segment in [] if graphs_allocate(device) else torch.cuda.memory_snapshot():
        if segment["device"] == (device.index or 0) and any(pool := segment["segment_pool_id"]):
            idle[pool] += segment["total_size"] - segment["allocated_size"]
    return idle


def graphs_allocate(device: torch.device) -> bool:
    """Whether graphs take their memory from the driver, and not from a pool of PyTorch's."""
    return device.type == "cuda" and torch.cuda.get_allocator_backend() == "cudaMallocAsync"


def vae_mode(coding: int, budget: Budget) -> VaeMode:
    """For a host that plans nothing else."""
    return _vae_mode(coding, budget.graphs, budget.free - MARGIN)


class Plans(Generic[Outcome]):
    """Measuring takes milliseconds, so each plan is kept for as long as the free memory stays as it was."""

    def __init__(self) -> None:
        self._free: Hashable = None
        self._known: dict[Hashable, Outcome] = {}

    def get(self, job: Hashable, device: torch.device, plan: Callable[[], Outcome]) -> Outcome:
        free = _glance(device)
        if free is None or free != self._free or len(self._known) > _MOST_PLANS:
            self._free, self._known = free, {}
        if job not in self._known:
            self._known[job] = plan()
        return self._known[job]


def _glance(device: torch.device) -> Hashable:
    if device.type != "cuda":
        return None
    reserved = torch.cuda.memory_stats_as_nested_dict(device)["reserved_bytes"]["all"]["current"]
    free = _free_steps(device, reserved, int(time.monotonic()))
    return free, torch.cuda.get_per_process_memory_fraction(device)


@lru_cache(maxsize=16)
def _free_steps(device: torch.device, reserved: int, second: int) -> int:
    """Asking the driver costs a live frame half a millisecond, so other programs' use may be a second old."""
    return torch.cuda.mem_get_info(device)[0] // _ROOM_STEP


def worth_keeping(packed_for: float, room: float) -> bool:
    """Whether weights that were packed for one room suit another. Jobs in turn should not each pack again."""
    return packed_for <= room <= packed_for + 8 * _ROOM_STEP


def release() -> None:
    """Gives the driver back all that no tensor or graph holds."""
    with WHOLE_DEVICE:
        torch.cuda.empty_cache()


def as_last_resort(work: Callable[[], Outcome], make_room: Callable[[], None]) -> Outcome:
    """For a plan that was wrong, as when another program takes memory. `make_room` raises to give up."""
    while True:
        try:
            return work()
        except torch.OutOfMemoryError:
            pass  # the traceback holds tensors until this block ends
        with WHOLE_DEVICE:
            gc.collect()
        make_room()
