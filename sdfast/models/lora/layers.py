"""Adding, removing and scaling the adapters of one of PEFT's layers."""

from collections.abc import Mapping, Sequence
from typing import Any

from peft import LoraConfig
from peft.tuners import lora
from torch import nn

from sdfast.models.lora.forms import Update


class Builder:
    """Adds one adapter to layers.

    PEFT's constructor takes about a millisecond, so it makes one blank for each shape, to be copied.
    """

    def __init__(self, name: str) -> None:
        self._name = name
        self._blanks: dict[str, Any] = {}

    def add(self, layer: Any, update: Update) -> Any:
        """The layer with the adapter: a new one around a plain layer, or else the same."""
        name, base = self._name, layer.get_base_layer() if isinstance(layer, lora.LoraLayer) else layer
        new = _copy(self._blank(base))
        new.base_layer, new.r[name], new.lora_alpha[name] = base, update.rank, update.alpha
        down, up = new.lora_A[name], new.lora_B[name]
        if isinstance(base, nn.Conv2d):
            down.out_channels = up.in_channels = update.rank
        else:
            down.out_features = up.in_features = update.rank
        for factor, values in ((down, update.down), (up, update.up)):
            factor.weight = nn.Parameter(values.reshape(len(values), -1, *factor.weight.shape[2:]), False)
        if layer is base:
            return new
        for table in (*new.adapter_layer_names, *new.other_param_names):
            getattr(layer, table).update(getattr(new, table))
        return layer

    def _blank(self, base: nn.Module) -> Any:
        shape = repr(base)
        if shape not in self._blanks:
            kind = lora.Conv2d if isinstance(base, nn.Conv2d) else lora.Linear
            blank = self._blanks[shape] = kind(base, self._name, config=LoraConfig(), r=1).eval()
            blank.base_layer = None
        return self._blanks[shape]


def without_adapters(layer: Any, names: Sequence[str]) -> Any:
    """The layer less these adapters: the model's own layer, if no other is left."""
    if len(names) == len(layer.lora_A):
        return layer.get_base_layer()
    if names:
        layer.set_adapter([name for name in layer.active_adapters if name not in names], inference_mode=True)
    for name in names:
        layer.delete_adapter(name)
    return layer


def activate(layer: Any, strengths: Mapping[str, float]) -> None:
    """Switch on and scale those of these adapters that the layer has. Its others stay as they are."""
    own = [name for name in strengths if name in layer.lora_A]
    active = [name for name in layer.active_adapters if name in layer.lora_A and name not in strengths] + own
    if active != layer.active_adapters:
        layer.set_adapter(active, inference_mode=True)
    for name in own:
        layer.set_scale(name, strengths[name])


def _copy(module: Any) -> Any:
    """A copy of a module and those in it, which shares only their tensors. `deepcopy` is far slower."""
    copy = object.__new__(type(module))
    vars(copy).update(
        {k: v.copy() if isinstance(v, (dict, list, set)) else v for k, v in vars(module).items()}
    )
    copy._modules.update({name: _copy(child) for name, child in module._modules.items() if child is not None})
    return copy
