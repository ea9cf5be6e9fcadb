"""An IP-Adapter's layers: they make the keys and values that each cross-attention reads beside the text's."""

import torch.nn.functional as F
from torch import Tensor

from sdfast.backends.graphs import Recordable
from sdfast.backends.protocol import Backend
from sdfast.networks.packing import Weights
from sdfast.networks.unet import UNet


class ImagePromptProjection(Recordable):
    """It stays on PyTorch: its rows are few, so its weights need not be packed."""

    def __init__(self, unet: UNet, weights: Weights) -> None:
        self.ops, self._width = unet.ops, unet.keys_values_width
        self._layers = []
        for each in unet.cross_attentions:
            to_key, to_value = (weights[f"{each.name}.processor.to_{part}_ip.0.weight"] for part in "kv")
            self._layers.append((each.keys_values, to_key, to_value))

    def forward(self, ops: Backend, tokens: Tensor, scales: Tensor) -> Tensor:
        """`Conditioning.image_prompt`. `scales` is [cross-attentions or 1, texts or 1]."""
        joint = tokens.new_zeros(*tokens.shape[:2], self._width)
        for (place, to_key, to_value), scale in zip(
            self._layers, scales.expand(len(self._layers), -1), strict=True
        ):
            key, value = joint[..., place].chunk(2, dim=-1)
            key.copy_(F.linear(tokens, to_key))
            value.copy_(F.linear(tokens, to_value) * scale[:, None, None])
        return joint
