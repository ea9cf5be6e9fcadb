"""A CLIP text encoder, which keeps its stock modules: its time is launches, and a graph removes those."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from sdfast.backends.reference import Backend
from sdfast.blocks.network import Network
from sdfast.blocks.packing import Packer, has_hooks, require


class TextEncoder(Network):
    def __init__(self, model: Any, packer: Packer) -> None:
        require(not any(map(has_hooks, model.modules())), "it is hooked")
        super().__init__(model, packer)
        self.vocabulary_size = len(model.get_input_embeddings().weight)

    @property
    def capturable(self) -> bool:
        return True  # whatever the backend, whose operations it does not call

    def forward(self, ops: Backend, ids: Tensor, layer: int, normalised: bool) -> list[Tensor]:
        with _Fetching(ops):
            return encode_text(self.model, ids, layer, normalised)


class _Fetching(TorchFunctionMode):
    """Copies a parked matrix to the device for its product, which would read it slowly and several times."""

    def __init__(self, ops: Backend) -> None:
        super().__init__()
        self._ops = ops

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is F.linear and self._ops.is_parked(args[1]):
            args = args[0], args[1].clone(), *args[2:]
        return function(*args, **kwargs or {})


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
