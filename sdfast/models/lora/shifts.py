"""Updates to norms and biases, which PEFT's layers cannot hold.

A layer gets a new parameter in place of its own, which is kept aside unchanged, so nothing drifts.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, nn

Shifts = Mapping[str, Tensor]  # what is added to a layer's `weight` and `bias` at strength 1

_OWN = "_unshifted"


def shift(layer: nn.Module, shifts: Sequence[tuple[Shifts, float]]) -> None:
    """Gives the layer its own parameters plus these, each at its strength."""
    for role, own in vars(layer).pop(_OWN, {}).items():
        own.data = own.data.to(getattr(layer, role).device)  # the layer may have moved since
        setattr(layer, role, own)
    for role in {role for each, _ in shifts for role in each}:
        own = vars(layer).setdefault(_OWN, {})[role] = getattr(layer, role)
        terms = (strength * each[role].to(own.device) for each, strength in shifts if role in each)
        setattr(layer, role, nn.Parameter(sum(terms, own.float()).to(own.dtype), requires_grad=False))


def own_parameter(layer: Any, role: str) -> Tensor:
    """As it was loaded, whichever LoRAs apply."""
    layer = getattr(layer, "base_layer", layer)
    return vars(layer).get(_OWN, {}).get(role, getattr(layer, role))
