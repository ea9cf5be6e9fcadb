"""The time of work on an OpenCL device, by the device's own clock."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import pyopencl as cl
import torch

from sdfast.backends.opencl.conv import Filter, conv2d
from sdfast.backends.opencl.device import Device
from sdfast.backends.operands import Conv

_CACHE_BYTES = 128 << 20  # more than any card's L2, and the largest buffer that every device must allow


def microseconds(device: Device, enqueue: Callable[[], Sequence[Any]], rounds: int) -> list[float]:
    """Each round after a warm-up, with the cache cold: the summed time of `enqueue`'s events."""
    evictor, times = device.empty([_CACHE_BYTES // 4], torch.float32), []
    for _ in range(rounds + 1):
        cl.enqueue_fill_buffer(device.queue, evictor.buffer, np.zeros(1, np.float32), 0, _CACHE_BYTES)
        events = enqueue()
        cl.wait_for_events(events)
        times.append(sum(event.profile.end - event.profile.start for event in events) / 1e3)
    return times[1:]


def measure_rates(device: Device) -> dict[str, float]:
    """GFLOP/s of a large product on our kernel, and GB/s of large copies. Each is the best of three runs."""

    def rate(amount: int, enqueue: Callable[[], Any]) -> float:
        return amount / min(microseconds(device, lambda: [enqueue()], 3)) / 1e3

    side = 512 if device.is_cpu else 4096
    x = device.upload(torch.randn(1, 1, side, side))
    filter = Filter.upload(device, Conv(torch.randn(side, 1, 1, side)))
    host = device.pinned([_CACHE_BYTES // 4], torch.float32).uniform_()
    source, target = (device.empty(host.shape, host.dtype).buffer for _ in range(2))
    copy = partial(cl.enqueue_copy, device.queue)
    return {
        "device_compute": rate(2 * side**3, lambda: conv2d(device, x, filter).event),
        "link_write": rate(host.nbytes, lambda: copy(source, host.numpy())),
        "device_memory": rate(2 * host.nbytes, lambda: copy(target, source, byte_count=host.nbytes)),
        "link_read": rate(host.nbytes, lambda: copy(host.numpy(), source)),
    }
