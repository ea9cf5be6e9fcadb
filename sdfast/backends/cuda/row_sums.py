"""Sums that a GEMM leaves beside its output, so that the next one can finish a LayerNorm in its epilogue.

They are float32 [strips of columns, rows, 2]: the sum, and the sum of squares.
"""

import torch
from torch import Tensor


def attach(x: Tensor, strips: int) -> Tensor:
    """Room for the sums. They stay with this very tensor: no view or copy inherits them."""
    return vars(x).setdefault("row_sums", x.new_empty(strips, x.shape[:-1].numel(), 2, dtype=torch.float32))


def of(x: Tensor) -> Tensor | None:
    return vars(x).get("row_sums")
