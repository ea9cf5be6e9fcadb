"""Chooses a few kernels that serve every shape, and the measured ones nearly as fast as all kernels could."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import NamedTuple

from sdfast.backends.cuda.arch import Arch
from sdfast.backends.cuda.call import Call
from sdfast.backends.cuda.planner import candidates
from sdfast.backends.cuda.sources import Kernel
from sdfast.backends.cuda.tables import Timing
from tools.tune.census import Picture, census
from tools.tune.sweep import Sweep

UNMEASURED = 1.15  # the time, against the best, that is assumed for a plan that nobody timed
UNSERVED = 1e9


class Shape(NamedTuple):
    call: Call
    share: float  # of all the pictures' time
    times: dict[Kernel, float]  # against the best


def shapes(pictures: Iterable[tuple[Picture, float]], arch: Arch, log: Mapping[str, Sweep]) -> list[Shape]:
    found: dict[str, Shape] = {}
    for picture, weight in pictures:
        calls = census(picture).values()
        total = sum(count * _estimate(call) for call, count in calls)
        for call, count in calls:
            known = found.get(call.key) or Shape(call, 0, _times(call, arch, log.get(call.key)))
            found[call.key] = known._replace(share=known.share + weight * count * _estimate(call) / total)
    whole = sum(shape.share for shape in found.values())
    return [shape._replace(share=shape.share / whole) for shape in found.values() if shape.times]


def choose_kernels(shapes: list[Shape], smallest_gain: float) -> list[Kernel]:
    """Greedily, and then without those that later ones made needless. In the order of their first use."""

    def best(shape: Shape, without: Kernel | None = None) -> float:
        return min(
            (time for k, time in shape.times.items() if k in chosen and k != without), default=UNSERVED
        )

    users: dict[Kernel, list[Shape]] = {}
    for shape in shapes:
        for kernel in shape.times:
            users.setdefault(kernel, []).append(shape)
    chosen: set[Kernel] = set()

    def gain(kernel: Kernel) -> float:
        return sum(each.share * max(best(each, kernel) - each.times[kernel], 0) for each in users[kernel])

    gains = Counter({kernel: gain(kernel) for kernel in users})
    while (top := gains.most_common(1)[0])[1] > smallest_gain:
        if (now := gain(top[0])) == top[1]:  # gains only shrink, so one that is up to date is the largest
            chosen.add(top[0])
        gains[top[0]] = 0 if top[0] in chosen else now
    for kernel in sorted(chosen, key=gain):
        if gain(kernel) <= smallest_gain:
            chosen.remove(kernel)
    return list(
        dict.fromkeys(min(chosen & set(shape.times), key=shape.times.__getitem__) for shape in shapes)
    )


def winograd_kernels(shapes: list[Shape], arch: Arch) -> list[Kernel]:
    """Hopper's times cannot choose these, which are for a GeForce's slower tensor cores. The rule does."""
    geforce = replace(arch, multiprocessors=46, mma_flops=512, geforce=True)
    firsts = ((shape.call, shape.call.plans(geforce)[0]) for shape in shapes if shape.share > 1e-4)
    return list(
        {call.launch(geforce, plan).kernel: None for call, plan in firsts if getattr(plan, "winograd", 0)}
    )


def make_table(
    calls: Iterable[Call], arch: Arch, log: Mapping[str, Sweep], kernels: list[Kernel]
) -> dict[str, Timing]:
    table, standard = {}, set(kernels)
    for call in calls:
        if sweep := log.get(call.key):
            usable = candidates(call, arch, standard)
            if timed := [(time, plan) for plan, time in sweep.ours if tuple(plan) in usable]:
                time, plan = min(timed)
                table[call.key] = Timing(call.key, list(plan), time, sweep.vendor)
    return table


def _estimate(call: Call) -> float:
    """Microseconds on a large card."""
    return 2 + call.flops / 6e8 + call.bytes_moved / 3e6


def _times(call: Call, arch: Arch, sweep: Sweep | None) -> dict[Kernel, float]:
    """As measured, or else by the planner's ranking."""
    measured = {tuple(plan): time for plan, time in sweep.ours} if sweep else {}
    fastest, times = min(measured.values(), default=1), dict[Kernel, float]()
    for plan in call.plans(arch):
        guess = (UNMEASURED if measured else 1) + 0.03 * len(times)
        time, kernel = measured.get(tuple(plan), guess * fastest) / fastest, call.launch(arch, plan).kernel
        times[kernel] = min(time, times.get(kernel, time))
    return times
