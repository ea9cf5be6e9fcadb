"""An IP-Adapter and its image encoder. They stay outside the pipeline, which is the same without them."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from accelerate import init_empty_weights
from diffusers.models.attention_processor import Attention, IPAdapterAttnProcessor2_0
from diffusers.models.embeddings import ImageProjection, MultiIPAdapterImageProjection
from safetensors.torch import load_file
from torch import Tensor, nn
from transformers import CLIPVisionConfig, CLIPVisionModelWithProjection
from transformers.utils.constants import OPENAI_CLIP_MEAN, OPENAI_CLIP_STD

from sdfast.backends.transfers import upload
from sdfast.errors import SdfastError
from sdfast.models.parts.networks import NetworkSource
from sdfast.models.pipeline import configured
from sdfast.models.random.weights import fill
from sdfast.models.residence import home_of
from sdfast.models.sources.locations import Repository, locate, reading

_TOKENS = 4
_RANDOM_ENCODERS = {  # width, layers, heads, and the width of the embedding
    "random:vit-h": (1280, 32, 16, 1024),
    "random:tiny": (32, 2, 4, 16),
}


class IpAdapter(nn.Module):
    def __init__(self, unet: Any, encoder: Any, file: Path | None = None) -> None:
        """With no values in its own weights yet. They are to come from `file`, or to be random."""
        self.file = file
        super().__init__()
        self.encoder, width = encoder, unet.config.cross_attention_dim
        self._layers = {
            name: layer
            for name, layer in unet.named_modules()
            if isinstance(layer, Attention) and layer.is_cross_attention
        }
        with init_empty_weights():
            projection = ImageProjection(encoder.config.projection_dim, width, _TOKENS)
            processors = [
                IPAdapterAttnProcessor2_0(each.inner_dim, width, (_TOKENS,)) for each in self._layers.values()
            ]
        self.own_networks = nn.ModuleList([projection, *processors])

    @property
    def projection(self) -> Any:
        return self.own_networks[0]

    @property
    def processors(self) -> dict[Any, Any]:
        """By the UNet's layers that they serve."""
        return dict(zip(self._layers.values(), list(self.own_networks)[1:], strict=True))

    @property
    def weights(self) -> dict[str, Tensor]:
        """The processors', by the names that they have when they are installed."""
        return {
            name: weight
            for place, processor in zip(self._layers, self.processors.values(), strict=True)
            for name, weight in processor.named_parameters(f"{place}.processor")
        }

    def pixels(self, picture: np.ndarray, device: torch.device) -> Tensor:
        """What the encoder reads: as CLIP's processor makes it, but on the device."""
        side, levels = self.encoder.config.image_size, upload(torch.from_numpy(picture), device)
        height, width = (int(side * length / min(picture.shape[:2])) for length in picture.shape[:2])
        small = F.interpolate(
            levels.permute(2, 0, 1)[None].float(), (height, width), mode="bicubic", antialias=True
        )
        top, left = (height - side) // 2, (width - side) // 2
        return small[..., top : top + side, left : left + side].clamp(0, 255).round().contiguous()

    def embed(self, pixels: Tensor) -> Tensor:
        """[1, width]. It uploads nothing, so it can be recorded."""
        channels = zip(pixels.unbind(1), OPENAI_CLIP_MEAN, OPENAI_CLIP_STD, strict=True)
        values = torch.stack([(levels / 255 - mean) / spread for levels, mean, spread in channels], dim=1)
        return self.encoder(values.to(self.encoder.dtype)).image_embeds

    @contextmanager
    def installed(self, unet: Any, strength: float) -> Iterator[None]:
        """For stock code: the UNet as `load_ip_adapter` leaves it, for a while."""
        plain = {layer: layer.processor for layer in self.processors}
        try:
            for layer, processor in self.processors.items():
                processor.scale = [strength]
                layer.set_processor(processor)
            unet.encoder_hid_proj = MultiIPAdapterImageProjection([self.projection])
            with configured(unet, encoder_hid_dim_type="ip_image_proj"):
                yield
        finally:
            del unet.encoder_hid_proj  # or it would stay among the UNet's modules
            unet.encoder_hid_proj = None
            for layer, processor in plain.items():
                layer.set_processor(processor)


def load_ip_adapter(unet: Any, source: str, encoder_source: str, device: torch.device) -> IpAdapter:
    if encoder_source in _RANDOM_ENCODERS:
        return _random_adapter(unet, *_RANDOM_ENCODERS[encoder_source], device)
    file, repository = locate(source), locate(encoder_source)
    if not isinstance(file, Path) or not isinstance(repository, Repository):
        raise SdfastError("ip_adapter should be a .safetensors file, and image_encoder a folder")
    with reading(file):
        weights = load_file(file)
    if "image_proj.proj.weight" not in weights:
        raise SdfastError(
            f"{file.name} is not a plain IP-Adapter: the Plus and FaceID kinds are not supported"
        )
    adapter = IpAdapter(unet, NetworkSource("image_encoder", repository).load(device, unet.dtype), file)
    # The file counts all attention layers, in the UNet's own order, and every other one is a cross-attention.
    names = {
        f"image_proj.{old}.{role}": f"0.{new}.{role}"
        for role in ("weight", "bias")
        for old, new in (("proj", "image_embeds"), ("norm", "norm"))
    }
    for index in range(len(adapter.processors)):
        for layer in ("to_k_ip", "to_v_ip"):
            names[f"ip_adapter.{2 * index + 1}.{layer}.weight"] = f"{index + 1}.{layer}.0.weight"
    state = {
        names.get(key, key): weight.to(home_of(device), unet.dtype, copy=True)
        for key, weight in weights.items()
    }
    try:
        adapter.own_networks.requires_grad_(False).load_state_dict(state, assign=True)
    except RuntimeError:
        raise SdfastError(f"the IP-Adapter {file.name} was made for another model or image encoder") from None
    return adapter


def _random_adapter(
    unet: Any, width: int, layers: int, heads: int, embedding: int, device: torch.device
) -> IpAdapter:
    config = CLIPVisionConfig(
        hidden_size=width,
        intermediate_size=4 * width,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        projection_dim=embedding,
        patch_size=14,
        hidden_act="gelu",
    )
    with init_empty_weights():
        adapter = IpAdapter(unet, CLIPVisionModelWithProjection(config))
    fill([adapter.encoder, adapter.own_networks], device, unet.dtype, home_of(device))
    return adapter
