"""For a VAE whose activations overflow half precision, as SDXL's own do: weights with which they fit.

Between two GroupNorms everything is linear, and a norm forgets its input's scale but for its eps. So all that
lies between norms can be smaller by a power of two, and the output stays what it was.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from torch import Tensor

from sdfast.networks.config import Config
from sdfast.networks.packing import Weights

SCALE = 2**-6  # room for four million, while a weight of 0.004 is still a normal number

_WRITERS = ("conv_in", "conv1", "conv2", "to_out.0")  # from unscaled values to scaled ones
_CARRIERS = ("conv_shortcut", "samplers.0.conv")  # from scaled values to scaled ones


def rescaled(config: Config, weights: Weights) -> tuple[Config, Weights]:
    """Of an encoder or a decoder that runs every block itself."""
    return replace(config, eps=config.eps * SCALE**2), _Rescaled(weights)


class _Rescaled(Mapping[str, Tensor]):
    def __init__(self, weights: Weights) -> None:
        self._weights = weights

    def __getitem__(self, name: str) -> Tensor:
        layer, _, role = name.rpartition(".")
        scaled = layer.endswith(_WRITERS) or (role == "bias" and layer.endswith(_CARRIERS))
        return self._weights[name] * SCALE if scaled else self._weights[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._weights)

    def __len__(self) -> int:
        return len(self._weights)
