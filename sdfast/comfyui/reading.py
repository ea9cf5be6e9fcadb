"""What ComfyUI's UNets, ControlNets and VAEs are, in the terms of our networks."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from comfy.cldm.cldm import ControlNet as ComfyControlNet
from comfy.ldm.models.autoencoder import AutoencoderKL, AutoencodingEngine
from comfy.ldm.modules.attention import CrossAttention
from comfy.ldm.modules.diffusionmodules.openaimodel import Downsample, UNetModel

from sdfast.comfyui.inspection import check_architecture
from sdfast.networks import vae
from sdfast.networks.config import Config, UNetConfig
from sdfast.networks.controlnet import ControlNet, UnionControlNet
from sdfast.networks.unet import UNet
from sdfast.readers.comfy import block_names, denoiser_names, vae_names
from sdfast.readers.support import Unsupported, require

# Of each skip connection: its channels, and how many times smaller its side is than the latents'.
Skips = tuple[tuple[int, int], ...]

_MODE_WIDTH = 256  # of the waves that stand for each mode of a Union ControlNet


class Part(NamedTuple):
    kind: type
    config: Config
    names: Mapping[str, str]  # from ours to the patcher's


@dataclass(frozen=True)
class Reading:
    """It holds none of the model's layers, so that it does not keep them alive."""

    parts: list[Part]  # one for each network: a VAE has an encoder and a decoder
    parameters: int
    blocks: Mapping[str, str] = field(default_factory=dict)  # our names, by ComfyUI's
    skips: Skips = ()


def read(module: Any, prefix: str = "") -> Reading:
    """`prefix` is the module's place in its patcher's model."""
    if type(module) not in (UNetModel, ComfyControlNet, AutoencoderKL, AutoencodingEngine):
        raise Unsupported(f"it is a {type(module).__name__}, which sdfast has no network for")
    check_architecture(module)
    names, parameters = list(module.state_dict()), sum(each.numel() for each in module.parameters())
    if isinstance(module, AutoencodingEngine):
        encoder, decoder = vae_names(names)
        config = Config(heads={side.mid.attn_1.in_channels: 1 for side in (module.encoder, module.decoder)})
        return Reading([Part(vae.Encoder, config, encoder), Part(vae.Decoder, config, decoder)], parameters)
    attentions: list[Any] = [layer for layer in module.modules() if isinstance(layer, CrossAttention)]
    heads = {(layer.heads * layer.dim_head, layer.heads) for layer in attentions}
    require(len(heads) == len(dict(heads)), "its attentions of one width differ in their heads")
    union = UnionControlNet if "task_embedding" in names else ControlNet
    part = Part(
        UNet if isinstance(module, UNetModel) else union,
        UNetConfig(heads=dict(sorted(heads)), size_width=_MODE_WIDTH),
        {ours: prefix + name for ours, name in denoiser_names(names).items()},
    )
    return Reading([part], parameters, block_names(names), _skips(module))


def _skips(module: Any) -> Skips:
    """And then the middle's output, which a ControlNet also steers."""
    skips, shrink = [], 1
    for first, *_ in module.input_blocks:
        shrink *= 1 + isinstance(first, Downsample)
        skips.append((first.out_channels, shrink))
    return (*skips, skips[-1])
