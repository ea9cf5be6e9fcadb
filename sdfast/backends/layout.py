"""Between PyTorch's order of an image's dimensions and the operations' own, which has the channels last."""

from collections.abc import Sequence

import torch
from torch import Tensor

from sdfast.backends.operands import Activation


def channels_first(x: Tensor) -> Tensor:
    return x.permute(0, 3, 1, 2)


def channels_last(x: Tensor) -> Tensor:
    return x.permute(0, 2, 3, 1).contiguous()


def repeat_batch(x: Tensor, batch: int) -> Tensor:
    """Both guidance halves are one tensor until the prompt first tells them apart."""
    return x if len(x) >= batch else x.repeat(batch // len(x), *[1] * (x.ndim - 1))


def join(parts: Sequence[Activation]) -> Tensor:
    return parts[0].tensor if len(parts) == 1 else torch.cat([part.tensor for part in parts], dim=-1)
