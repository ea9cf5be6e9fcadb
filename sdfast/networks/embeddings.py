"""Numbers, such as timesteps and sizes, as vectors. Their rows are few, so all of this stays on PyTorch."""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from sdfast.backends.operands import Linear
from sdfast.networks.packing import Packer


def waves(numbers: Tensor, width: int) -> Tensor:
    """[..., width] in float32: cosines and then sines, with periods of up to 10,000."""
    half = width // 2
    exponents = -math.log(10_000) * torch.arange(half, dtype=torch.float32, device=numbers.device) / half
    angles = numbers[..., None].float() * exponents.exp()
    return torch.cat([angles.cos(), angles.sin()], dim=-1)


def apply(layer: Linear, x: Tensor) -> Tensor:
    return F.linear(x, layer.weight, layer.bias)


def pack_embedding(name: str, packer: Packer) -> Callable[..., Tensor]:
    """Two layers around a SiLU. An LCM's also reads a `condition`, which is its guidance."""
    if name in packer.hosted:
        return packer.hosted[name]
    first, second = (packer.linear(f"{name}.linear_{n}") for n in "12")
    conditioner = packer.linear(f"{name}.cond_proj") if packer.has(f"{name}.cond_proj") else None

    def embed(x: Tensor, condition: Tensor | None = None) -> Tensor:
        if conditioner and condition is not None:
            x = x + apply(conditioner, condition)
        return apply(second, F.silu(apply(first, x)))

    return embed
