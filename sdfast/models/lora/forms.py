"""LoRA, LoHa, LoKr and DoRA, each as an exact product of two matrices: the form of a plain LoRA.

A convolution's weight counts as a matrix with one row for each output channel.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

# What files call a layer's tensors, and the names used here.
ROLES = {
    **dict.fromkeys(("lora_down", "lora_A", "lora.down", "lora_linear_layer.down"), "down"),
    **dict.fromkeys(("lora_up", "lora_B", "lora.up", "lora_linear_layer.up"), "up"),
    "lora_mid": "mid",
    **dict.fromkeys(("diff", "w_norm"), "diff"),  # a whole update to the weight
    **dict.fromkeys(("diff_b", "b_norm"), "diff_b"),  # and to the bias
    **dict.fromkeys(("lora_up.bias", "lora_B.bias", "lora_B.default.bias"), "up_bias"),
    **{name: name for name in ("alpha", "dora_scale", "lora_magnitude_vector")},
    **{f"hada_{name}": f"hada_{name}" for name in ("w1_a", "w1_b", "w2_a", "w2_b", "t1", "t2")},
    **{f"lokr_{name}": f"lokr_{name}" for name in ("w1", "w1_a", "w1_b", "w2", "w2_a", "w2_b", "t2")},
}


class Misfit(Exception):
    """The update was made for a layer of another shape."""


@dataclass(frozen=True)
class Update:
    """What is added to a layer's weight at strength 1: up @ down * alpha / rank."""

    up: Tensor
    down: Tensor
    alpha: float

    @classmethod
    def of(cls, up: Tensor, down: Tensor, scale: float = 1) -> Self:
        return cls(up, down, scale * len(down))

    @classmethod
    def whole(cls, matrix: Tensor) -> Self:
        """Any matrix is its own product with an identity. The shorter side gives the smaller one."""
        identity = torch.eye(min(matrix.shape), device=matrix.device)
        return cls.of(identity, matrix) if len(identity) == len(matrix) else cls.of(matrix, identity)

    @property
    def rank(self) -> int:
        return len(self.down)

    def matrix(self) -> Tensor:
        return self.up.float() @ self.down.float() * (self.alpha / self.rank)


@dataclass(frozen=True)
class Scaling:
    """How a layer's update is scaled. LyCORIS and kohya store only alpha; PEFT's settings give the rank."""

    alpha: float | None = None
    rank: float | None = None
    stabilized: bool = False  # rsLoRA

    def alpha_for(self, rank: float) -> float:
        return rank if self.alpha is None else self.alpha * (math.sqrt(rank) if self.stabilized else 1)

    def factor(self, rank: float | None) -> float:
        """LyCORIS does not scale a LoKr that has no low-rank half."""
        rank = rank or self.rank
        return self.alpha_for(rank) / rank if rank else 1


def split_layer(
    tensors: Mapping[str, Tensor], scaling: Scaling, layer: Any
) -> tuple[Update | None, dict[str, Tensor]]:
    """The update to a layer's matrix, if it has one, and what is added to its vectors, by their names."""
    tensors, weight = dict(tensors), layer.weight.detach()
    vectors = {"bias": "diff_b"} | ({"weight": "diff"} if weight.ndim == 1 else {})
    shifts = {name: tensors.pop(role).float() for name, role in vectors.items() if role in tensors}
    if tensors and weight.ndim == 1:
        raise Misfit
    bias = tensors.pop("up_bias", None)
    update = factorize(tensors, scaling, weight) if tensors or bias is not None or not shifts else None
    if update and bias is not None:
        shifts["bias"] = bias.float() * update.alpha / update.rank
    if any(getattr(getattr(layer, role), "shape", None) != shift.shape for role, shift in shifts.items()):
        raise Misfit
    return update and Update(update.up.to(weight.dtype), update.down.to(weight.dtype), update.alpha), shifts


def factorize(tensors: Mapping[str, Tensor], scaling: Scaling, weight: Tensor) -> Update:
    """The update that one layer's tensors stand for. Raises KeyError if one of them is missing."""
    if "diff" in tensors and tensors["diff"].ndim > 1:
        update = Update.whole(tensors["diff"].flatten(1).float())
    elif any(role.startswith("hada") for role in tensors):
        update = _loha(tensors, scaling)
    elif any(role.startswith("lokr") for role in tensors):
        update = _lokr(tensors, scaling)
    else:
        plain = _product(tensors["up"], tensors["down"], tensors.get("mid"))
        update = Update(plain.up, plain.down, scaling.alpha_for(plain.rank))
    if (len(update.up), update.down.shape[1]) != (len(weight), weight.shape[1:].numel()):
        raise Misfit
    if (magnitude := tensors.get("lora_magnitude_vector")) is not None:
        return _dora(update, weight, magnitude, axis=0)
    if (magnitude := tensors.get("dora_scale")) is not None:  # LyCORIS has both kinds, told by their shape
        return _dora(update, weight, magnitude, axis=0 if len(magnitude) == magnitude.numel() else 1)
    return update


def _product(up: Tensor, down: Tensor, core: Tensor | None) -> Update:
    """In a convolution's Tucker form, a core [rank, rank, height, width] stands between the two factors."""
    if core is not None:
        down = torch.einsum("ab...,bi->ai...", core.float(), down.flatten(1).float())
    if min(up.ndim, down.ndim) < 2 or not 0 < len(down) == up.shape[1:].numel():
        raise Misfit
    return Update.of(up.flatten(1), down.flatten(1))


def _half(tensors: Mapping[str, Tensor], form: str, index: int) -> Update:
    """One of the two matrices of a LoHa or a LoKr."""
    if (whole := tensors.get(f"{form}_w{index}")) is not None:
        return Update.whole(whole.flatten(1).float())
    up, down = (tensors[f"{form}_w{index}_{side}"].float() for side in "ab")
    core = tensors.get(f"{form}_t{index}")
    return _product(up if core is None else up.T, down, core)


def _loha(tensors: Mapping[str, Tensor], scaling: Scaling) -> Update:
    """The elementwise product of two low-rank matrices, whose rank is the product of theirs."""
    first, second = _half(tensors, "hada", 1), _half(tensors, "hada", 2)
    scale = scaling.factor(first.rank)
    if first.rank * second.rank >= min(len(first.up), first.down.shape[1]):
        return Update.whole(first.matrix() * second.matrix() * scale)
    up = (first.up[:, :, None] * second.up[:, None]).flatten(1)
    down = (first.down[:, None] * second.down).flatten(0, 1)
    return Update.of(up, down, scale)


def _lokr(tensors: Mapping[str, Tensor], scaling: Scaling) -> Update:
    """The Kronecker product of two matrices: kron(A @ B, C @ D) = kron(A, C) @ kron(B, D)."""
    first, second = _half(tensors, "lokr", 1), _half(tensors, "lokr", 2)
    rank = next((len(tensors[role]) for role in ("lokr_w2_b", "lokr_w1_b") if role in tensors), None)
    up = torch.kron(first.up.contiguous(), second.up.contiguous())
    down = torch.kron(first.down.contiguous(), second.down.contiguous())
    return Update.of(up, down, scaling.factor(rank))


def _dora(update: Update, weight: Tensor, magnitude: Tensor, axis: int) -> Update:
    """The updated weight with each slice along `axis` scaled to its trained length, less the weight."""
    if magnitude.numel() != weight.shape[axis]:
        raise Misfit
    updated = weight.float() + update.matrix().view(weight.shape)
    others = [other for other in range(weight.ndim) if other != axis]
    lengths = torch.linalg.vector_norm(updated, dim=others, keepdim=True).clamp_min(1e-12)
    return Update.whole((updated * (magnitude.reshape(lengths.shape) / lengths) - weight).flatten(1))
