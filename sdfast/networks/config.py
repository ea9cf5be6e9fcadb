"""What a network needs to know that its tensors' names and shapes do not show."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from torch import Tensor

LAYER_NORM_EPS = 1e-5
TRANSFORMER_EPS = 1e-6  # of the GroupNorm at a transformer's entrance


@dataclass(frozen=True, kw_only=True)
class Config:
    """A VAE's encoder or decoder needs no more than this."""

    heads: Mapping[int, int] = field(default_factory=dict)  # of an attention layer, by its width
    groups: int = 32
    eps: float = 1e-6  # of the GroupNorms
    lopsided: bool = True  # whether downsampling pads only below and to the right


@dataclass(frozen=True, kw_only=True)
class UNetConfig(Config):
    """A ControlNet's too."""

    eps: float = 1e-5
    lopsided: bool = False
    size_width: int = (
        0  # of the waves that stand for each of SDXL's sizes, and for a Union ControlNet's modes
    )
    bgr: bool = False  # the order of a control map's channels
    union_heads: int = 8


@dataclass(frozen=True, kw_only=True)
class ViTConfig:
    heads: int
    eps: float
    activation: Callable[[Tensor], Tensor]
