"""Copies between ordinary host memory and a GPU.

The driver stages such a copy on one thread. PyTorch fills a pinned buffer on all of them, and keeps it for
the next copy, so large tensors go through one of those, a piece at a time.
"""

import torch
from torch import Tensor

_STAGED_FROM = 1 << 20  # bytes
_PIECE = 1 << 25


def upload(x: Tensor, device: torch.device) -> Tensor:
    """The tensor itself, if it is there already. A small one does not wait for the GPU's earlier work."""
    if not (x.is_cpu and device.type == "cuda") or x.nbytes < _STAGED_FROM or not x.is_contiguous():
        return x.to(device, non_blocking=device.type == "cuda")
    copy = torch.empty_like(x, device=device)
    for source, target in _pieces(x, copy):
        staged = _staging_like(source).copy_(source)
        torch.cuda.current_stream(device).synchronize()  # so that only two pieces are pinned at a time
        target.copy_(staged, non_blocking=True)
    return copy


def download_into(target: Tensor, x: Tensor) -> None:
    if not (x.is_cuda and target.is_cpu and target.is_contiguous()):
        target.copy_(x)
        return
    for source, piece in _pieces(x.contiguous(), target):
        piece.copy_(_staging_like(source).copy_(source))


def _pieces(source: Tensor, target: Tensor) -> list[tuple[Tensor, Tensor]]:
    return list(zip(*(x.view(-1).split(_PIECE // x.itemsize) for x in (source, target)), strict=True))


def _staging_like(x: Tensor) -> Tensor:
    return torch.empty_like(x, device="cpu", pin_memory=True)
