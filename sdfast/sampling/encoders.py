"""The encoders of text and images. They stay stock modules: their time is launches, which a graph removes."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from sdfast.backends.graphs import Recordable
from sdfast.backends.protocol import Backend
from sdfast.backends.pytorch import TorchBackend
from sdfast.backends.transfers import upload
from sdfast.models.parts.ip_adapter import IpAdapter
from sdfast.readers.modules import has_hooks


class Encoder(Recordable):
    """A module as it lies now. If that is in host memory, each weight visits the device for its operation."""

    ops = TorchBackend()

    def __init__(self, module: Any, device: torch.device) -> None:
        self.module, self.device, self.architecture = module, device, id(module)
        # A graph reads these by their addresses, so they must outlive it even if the module moves.
        self._weights = [weight.detach() for weight in module.parameters()]
        self._resident = all(weight.device == device for weight in self._weights)
        self._hooked = any(map(has_hooks, module.modules()))

    @property
    def capturable(self) -> bool:
        return self._resident and not self._hooked

    def fetching(self) -> AbstractContextManager[object]:
        return nullcontext() if self._resident else Fetching(self.device)


class TextEncoder(Encoder):
    def forward(self, ops: Backend, ids: Tensor, layer: int, normalised: bool) -> list[Tensor]:
        with self.fetching():
            return encode_text(self.module, ids, layer, normalised)


class ImageEncoder(Encoder):
    module: IpAdapter

    @property
    def adapter(self) -> IpAdapter:
        return self.module

    def forward(self, ops: Backend, pixels: Tensor) -> Tensor:
        with self.fetching():
            return self.adapter.embed(pixels)


class Fetching(TorchFunctionMode):
    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function.__name__ == "__get__":  # a weight's dtype or shape
            return function(*args)
        return function(
            *map(self._fetch, args), **{name: self._fetch(x) for name, x in (kwargs or {}).items()}
        )

    def _fetch(self, x: Any) -> Any:
        return upload(x.detach(), self._device) if isinstance(x, nn.Parameter) else x


def encode_text(model: Any, ids: Tensor, layer: int, normalised: bool) -> list[Tensor]:
    """The states after a layer (1 is the last), with or without the final norm; and the pooled text."""
    inner, states = getattr(model, "text_model", model), []
    layers = inner.encoder.layers
    # Asking for hidden states would leave transformers' own hooks in the model.
    with layers[-min(layer, len(layers))].register_forward_hook(
        lambda _, inputs, output: states.append(output)
    ):
        output = model(ids)
    pooled = output.get("text_embeds", output.get("pooler_output"))
    return [inner.final_layer_norm(states[0]) if normalised else states[0], pooled]
