"""A checksum of many tensors in one launch."""

from collections.abc import Sequence

import torch
from torch import Tensor

from sdfast.backends.cuda.device import Device, Launch
from sdfast.backends.cuda.driver import current
from sdfast.backends.cuda.sources import Kernel
from sdfast.backends.protocol import Checksum
from sdfast.backends.pytorch import bytes_of

THREADS = 512
KERNEL = Kernel.of("checksum", THREADS=THREADS)
_CHUNK = 1 << 18  # bytes for each block


def prepare(device: Device, tensors: Sequence[Tensor]) -> Checksum:
    spans = list(map(bytes_of, tensors))
    chunks = [
        (address + start, min(size - start, _CHUNK))
        for address, size in ((span.data_ptr(), len(span)) for span in spans)
        for start in range(0, size, _CHUNK)
    ]
    table = torch.tensor(chunks, device=device.torch)

    def checksum() -> Tensor:
        # Holding the spans keeps the addresses valid.
        sums = spans[0].new_empty(len(table), dtype=torch.int64)
        with current(device.torch):
            device.launch(Launch(KERNEL, [len(table)], THREADS), {"chunks": table, "sums": sums})
        return sums

    return checksum
