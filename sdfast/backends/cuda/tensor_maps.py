"""Descriptions of tensors for Hopper's TMA. Every box is 64 halves wide, in the 128-byte swizzle."""

import ctypes
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from sdfast.backends.cuda.driver import checked, driver

MAP_BYTES = 128
UNUSED = bytes(MAP_BYTES)
_BOX_WIDTH = 64
_ELEMENT = driver.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT16  # only bits move, so bf16 is the same
_LAYOUT = (
    driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
    driver.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
    driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
    driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
)


def tiles(tensor: Tensor, *box: int) -> bytes:
    """`box` is a tile's extent in each dimension but the last, in PyTorch's order."""
    extents, steps = _words([_BOX_WIDTH, *reversed(box)]), _words([1] * tensor.ndim)
    return _bytes(driver.cuTensorMapEncodeTiled(*_describe(tensor), extents, steps, *_LAYOUT))


def windows(
    image: Tensor, count: int, size: Sequence[int], stride: Sequence[int], padding: Sequence[int]
) -> bytes:
    """`count` consecutive convolution windows of a channels-last image. Pairs are (y, x)."""
    lower = [-padding[1], -padding[0]]
    upper = [padding[1] - size[1] + 1, padding[0] - size[0] + 1]
    steps = _words([1, stride[1], stride[0], 1])
    encoded = driver.cuTensorMapEncodeIm2col(
        *_describe(image), lower, upper, _BOX_WIDTH, count, steps, *_LAYOUT
    )
    descriptor = bytearray(_bytes(encoded))
    # Drivers up to 13.1 set a bit that is wrong for small tensors; CUTLASS clears it in the same cases.
    if image.nbytes < 128 << 10 and checked(driver.cuDriverGetVersion()) <= 13010:
        descriptor[10] &= ~(1 << 5)
    return bytes(descriptor)


def covers_windows(size: Sequence[int], stride: Sequence[int], padding: Sequence[int]) -> bool:
    return max(*size, *padding) < 128 and max(stride) <= 8


def _describe(tensor: Tensor) -> tuple[Any, ...]:
    sizes = [driver.cuuint64_t(size) for size in reversed(tensor.shape)]
    strides = [driver.cuuint64_t(2 * stride) for stride in reversed(tensor.stride()[:-1])]
    return _ELEMENT, tensor.ndim, tensor.data_ptr(), sizes, strides


def _words(values: Sequence[int]) -> list[Any]:
    return [driver.cuuint32_t(value) for value in values]


def _bytes(encoded: tuple[Any, ...]) -> bytes:
    return ctypes.string_at(checked(encoded).getPtr(), MAP_BYTES)
