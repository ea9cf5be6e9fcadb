"""Launches the attention kernel."""

import math

import numpy as np

from sdfast.backends.opencl.device import Array, Device
from sdfast.errors import SdfastError

_SLICE_VECTORS = 10  # of four floats: with as many sums, what a work-item's registers hold
_ITEMS = 128
_LOCAL_FLOATS = 7 << 10  # OpenCL 1.2 promises 32 KB, and a driver may take a little of it
_WIDEST_HEAD = 2048


def attention(device: Device, query: Array, key: Array, value: Array, heads: int) -> Array:
    """`Backend.attention`."""
    (query_batch, queries, width), (batch, keys, _) = query.shape, key.shape
    if key.shape != value.shape or key.shape[2] != width or width % heads:
        raise ValueError(f"{heads} heads cannot attend from {query.shape} to {key.shape} and {value.shape}")
    head = width // heads
    if head > _WIDEST_HEAD:
        raise SdfastError(f"the OpenCL kernel takes heads of up to {_WIDEST_HEAD} columns, not {head}")
    slices = math.ceil(head / (4 * _SLICE_VECTORS))
    slice_vectors = math.ceil(head / (4 * slices))
    group_queries = max(min(_ITEMS, device.most_items) // slices, 1)
    floats_per_key = slices * (8 * slice_vectors + group_queries)
    defines = {
        "ACTIVATION": query.dtype,
        "LANES": 4,
        "HEAD": head,
        "SLICES": slices,
        "SLICE_VECTORS": slice_vectors,
        "QUERIES": group_queries,
        "KEYS": min(_LOCAL_FLOATS // floats_per_key, 32),
    }
    output = device.empty((batch, queries, width), query.dtype)
    event = device.launch(
        ("storage", "attention"),
        defines,
        (math.ceil(queries / group_queries), heads, batch),
        group_queries * slices,
        *(query, key, value, output),
        *np.array([queries, keys, query_batch], np.int32),
        np.float32(head**-0.5),
    )
    return output._replace(event=event)
