"""Reads the networks of a diffusers pipeline, and transformers' ViT."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import torch
from diffusers import ControlNetModel, ControlNetUnionModel, UNet2DConditionModel
from diffusers.models.attention_processor import Attention, FusedAttnProcessor2_0
from diffusers.models.autoencoders import vae as stock_vae
from torch import Tensor
from transformers.models.vit.modeling_vit import ViTModel

from sdfast.backends.layout import repeat_batch
from sdfast.backends.protocol import Backend
from sdfast.networks import vae
from sdfast.networks.config import Config, UNetConfig, ViTConfig
from sdfast.networks.controlnet import ControlNet, UnionControlNet
from sdfast.networks.packing import Packer, Weights
from sdfast.networks.rescaling import rescaled
from sdfast.networks.unet import UNet
from sdfast.networks.vit import VisionTransformer
from sdfast.precision import Precision
from sdfast.readers import variants
from sdfast.readers.modules import ModuleWeights, base_of, unmerged_loras, walk
from sdfast.readers.support import Unsupported, require

KINDS: dict[type, Any] = {
    UNet2DConditionModel: UNet,
    ControlNetModel: ControlNet,
    ControlNetUnionModel: UnionControlNet,
    stock_vae.Encoder: vae.Encoder,
    stock_vae.Decoder: vae.Decoder,
    stock_vae.EncoderTiny: vae.TinyEncoder,
    stock_vae.DecoderTiny: vae.TinyDecoder,
    ViTModel: VisionTransformer,
}

_BLOCK = re.compile(r".*?\b(resnets|attentions|(down|up)samplers)\.\d+|(time|add|control_add)_embedding")
_RUN_BY_THE_HOST = re.compile(r"encoder_hid_proj|pooler|.*\.activation_fn")
_SHARED = (".to_out.0", ".proj_in", ".proj_out", ".conv_shortcut", ".net.2")  # read as they lie
_PACKED_SHARE = {"exact": 1.025, "fast": 0.66}


@dataclass
class Reading:
    """What a module is at one moment. Its weights are read only when it is packed."""

    kind: Any
    config: Any
    layers: dict[str, Any]
    rescales: bool = False  # a VAE that overflows half precision
    stock_blocks: dict[str, str] = field(default_factory=dict)  # those that we cannot run, and why

    def weights(self, device: torch.device, lora_scale: float = 1, shares: bool = True) -> Weights:
        return ModuleWeights(self.layers, device, lora_scale, shares)

    def pack(
        self,
        weights: Weights,
        ops: Backend,
        precision: Precision,
        left_out: Collection[str] = (),
        **placement: Any,
    ) -> Any:
        """The blocks that are `left_out` stay stock too. `placement` goes to the `Packer`."""
        hosted = {name: _hosted(name, self.layers[name]) for name in (*self.stock_blocks, *left_out)}
        config, weights = rescaled(self.config, weights) if self.rescales else (self.config, weights)
        if issubclass(self.kind, vae.Coder):  # its rounding would show in the pixels
            precision = "exact"
        return self.kind(config, Packer(weights, ops, precision, hosted=hosted, **placement))

    def packed_bytes(self, precision: Precision) -> int:
        """About how much memory it takes when it shares no tensor."""
        return int(self._weight_bytes * _PACKED_SHARE[precision])

    @cached_property
    def _weight_bytes(self) -> int:
        sizes = {
            name: sum(x.nbytes for x in base_of(layer).parameters(False))
            for name, layer in self.layers.items()
        }
        # An upsampler also has four 2x2 filters, folded from its 3x3 one.
        return sum(size + size * 16 // 9 * (".upsamplers." in name) for name, size in sizes.items())

    @cached_property
    def copied_bytes(self) -> dict[str, int]:
        """About how much memory each block takes when it is packed beside its own weights."""
        sizes: dict[str, int] = {}
        for name, layer in self.layers.items():
            weight, block = getattr(layer, "weight", None), _BLOCK.match(name)
            copied = weight is not None and (unmerged_loras(layer) or not name.endswith(_SHARED))
            if copied and block and not self.rescales and block[0] not in self.stock_blocks:
                sizes[block[0]] = sizes.get(block[0], 0) + weight.nbytes  # type: ignore[union-attr]
        return sizes


def read(module: Any, *, overflows: bool = False, beside: Mapping[str, Any] | None = None) -> Reading:
    """Raises Unsupported if only stock code can run it. `beside` are further layers, by name."""
    require(type(module) in KINDS, f"unknown {type(module).__name__}")
    kind, layers = KINDS[type(module)], {"": module, **dict(walk(module)), **(beside or {})}
    for name, layer in list(layers.items()):
        if isinstance(layer, Attention) and not isinstance(layer.processor, FusedAttnProcessor2_0):
            for spare in ("to_qkv", "to_kv"):  # which `unfuse_qkv_projections` leaves behind
                layers.pop(f"{name}.{spare}", None)
    in_half = next(module.parameters()).dtype == torch.float16
    reading = Reading(
        kind,
        _config(kind, module, layers),
        layers,
        overflows and in_half and kind in (vae.Encoder, vae.Decoder),
    )
    known = variants.TAESD if issubclass(kind, vae.TinyCoder) else variants.DIFFUSION
    for name, layer in layers.items():
        try:
            if name and not _RUN_BY_THE_HOST.match(name):
                variants.check(
                    name, layer, variants.VIT if kind is VisionTransformer else known, reading.config
                )
        except Unsupported as reason:
            if not (block := _BLOCK.match(name)):
                raise
            reading.stock_blocks.setdefault(block[0], str(reason))
    require(not (reading.rescales and reading.stock_blocks), "some of its layers cannot be rescaled")
    return reading


def _config(kind: Any, module: Any, layers: Mapping[str, Any]) -> Any:
    if kind is VisionTransformer:
        activation = module.layers[0].mlp.activation_fn
        return ViTConfig(
            heads=module.config.num_attention_heads, eps=module.config.layer_norm_eps, activation=activation
        )
    heads = {layer.inner_dim: layer.heads for layer in layers.values() if isinstance(layer, Attention)}
    if issubclass(kind, vae.Coder):
        return Config(heads=heads, groups=getattr(layers.get("conv_norm_out"), "num_groups", 1))
    _check_conditioning(module, layers)
    config = module.config
    return UNetConfig(
        heads=heads,
        groups=config.norm_num_groups,
        eps=config.norm_eps,
        lopsided=config.downsample_padding == 0,
        size_width=config.addition_time_embed_dim or 0,
        bgr=config.get("controlnet_conditioning_channel_order") == "bgr",
        union_heads=config.get("num_trans_head", 8),
    )


def _check_conditioning(model: Any, layers: Mapping[str, Any]) -> None:
    config = model.config
    require(model.class_embedding is None, "class labels")
    require(config.addition_embed_type in (None, "text_time"), "conditioning other than text and sizes")
    require(not config.get("global_pool_conditions"), "a ControlNet variant")
    require(not config.get("center_input_sample"), "a centred input")
    require("time_embed_act" not in layers and "mid_block" in layers, "a UNet variant")
    for stage in getattr(model, "up_blocks", ()):
        require(not all(getattr(stage, factor, None) for factor in ("s1", "s2", "b1", "b2")), "FreeU")
    processors = [layer for layer in layers.values() if isinstance(layer, variants.IP_PROCESSORS)]
    if "encoder_hid_proj" not in layers:
        require(not processors, "an IP-Adapter whose tokens are part of the text")
        return
    adapted = config.encoder_hid_dim_type == "ip_image_proj" and "text_encoder_hid_proj" not in layers
    require(adapted, "conditioning other than text and an IP-Adapter's")
    require(all(len(each.to_k_ip) == 1 for each in processors), "several IP-Adapters")
    require(
        len(processors) == sum(name.endswith(".attn2") for name in layers),
        "an IP-Adapter in some layers only",
    )


def _hosted(name: str, block: Any) -> Any:
    """The block as a network calls it."""
    if ".resnets." in name:
        return lambda x, conditioning: block(x, conditioning and conditioning.time)
    if ".attentions." in name:
        return partial(_attend, block)
    return (lambda x, conditioning: block(x)) if ".downsamplers." in name else block


def _attend(block: Any, x: Tensor, conditioning: Any) -> Tensor:
    if conditioning is None:  # in a VAE
        return block(x)
    text = conditioning.text
    return block(repeat_batch(x, len(text)), encoder_hidden_states=text, return_dict=False)[0]
