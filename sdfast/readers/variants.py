"""Tells the modules that our networks reproduce from those that do something else.

Subclasses, hooks and patched forwards all change what a module does, so only exact types pass.
"""

import re
from typing import Any

from diffusers.models import activations, attention, embeddings
from diffusers.models import attention_processor as processors
from diffusers.models.controlnets import controlnet, controlnet_union
from diffusers.models.downsampling import Downsample2D
from diffusers.models.resnet import ResnetBlock2D
from diffusers.models.transformers.transformer_2d import Transformer2DModel
from diffusers.models.unets import unet_2d_blocks as stages
from diffusers.models.upsampling import Upsample2D
from peft.tuners.lora import LoraLayer
from torch import nn
from transformers.models.vit import modeling_vit as vit

from sdfast.networks.config import LAYER_NORM_EPS, TRANSFORMER_EPS
from sdfast.readers.modules import base_of, is_hooked, unmerged_loras
from sdfast.readers.support import require

IP_PROCESSORS = (processors.IPAdapterAttnProcessor, processors.IPAdapterAttnProcessor2_0)
# These differ only in how they compute the same softmax attention.
_PLAIN_PROCESSORS = (
    processors.AttnProcessor,
    processors.AttnProcessor2_0,
    processors.FusedAttnProcessor2_0,
    processors.SlicedAttnProcessor,
    processors.XFormersAttnProcessor,
)
_ANYWHERE = {nn.ModuleList, nn.Sequential, nn.Linear, nn.Conv2d, nn.Dropout, nn.LayerNorm}
DIFFUSION = _ANYWHERE | {
    *(nn.SiLU, nn.GroupNorm, ResnetBlock2D, Downsample2D, Upsample2D, processors.Attention, *IP_PROCESSORS),
    *(Transformer2DModel, attention.BasicTransformerBlock, attention.FeedForward, activations.GEGLU),
    *(stages.DownBlock2D, stages.CrossAttnDownBlock2D, stages.UpBlock2D, stages.CrossAttnUpBlock2D),
    *(
        stages.UNetMidBlock2DCrossAttn,
        stages.UNetMidBlock2D,
        stages.DownEncoderBlock2D,
        stages.UpDecoderBlock2D,
    ),
    *(embeddings.Timesteps, embeddings.TimestepEmbedding, controlnet.ControlNetConditioningEmbedding),
    *(
        controlnet_union.ResidualAttentionBlock,
        controlnet_union.ResidualAttentionMlp,
        controlnet_union.QuickGELU,
    ),
    *(nn.MultiheadAttention, nn.modules.linear.NonDynamicallyQuantizableLinear),
}
TAESD = _ANYWHERE | {stages.AutoencoderTinyBlock, nn.Upsample, nn.ReLU, nn.Identity}
VIT = _ANYWHERE | {vit.ViTEmbeddings, vit.ViTPatchEmbeddings, vit.ViTLayer, vit.ViTAttention, vit.ViTMLP}

_RESAMPLING = re.compile(r"downsamplers|cond_embedding\.blocks|^layers\.\d+$|patch_embeddings")


def check(name: str, layer: Any, known: set[type], config: Any) -> None:
    """Raises Unsupported for one module, whatever is inside it."""
    module = base_of(layer)
    kind = type(module).__name__
    require(type(module) in known, f"unknown {kind}")
    require(not any(map(is_hooked, {layer, module})), f"hooked {kind}")
    if isinstance(layer, LoraLayer):
        require(not (layer.merged and layer.disable_adapters), "a LoRA that is both fused and disabled")
        plain = not any(lora in layer.lora_variant or layer.lora_bias[lora] for lora in unmerged_loras(layer))
        require(plain, "a LoRA variant")
    if isinstance(module, nn.Conv2d):
        plain = module.groups == 1 and module.dilation == (1, 1) and module.padding_mode == "zeros"
        require(plain, "a grouped, dilated or wrapping convolution")
    if isinstance(module, processors.Attention):
        processor = type(module.processor)
        usual = _PLAIN_PROCESSORS + IP_PROCESSORS * module.is_cross_attention
        require(processor in usual, f"unknown attention processor {processor.__name__}")
    require(_is_plain(name, module, config), f"a variant of {kind}")


def _is_plain(name: str, m: Any, config: Any) -> bool:
    match m:
        case nn.Conv2d():
            same_size = (*m.stride, *m.padding) == (1, 1, *(side // 2 for side in m.kernel_size))
            return same_size or bool(_RESAMPLING.search(name))
        case nn.GroupNorm():
            eps = TRANSFORMER_EPS if name.endswith(".norm") else config.eps
            return m.affine and (m.num_groups, m.eps) == (config.groups, eps)
        case nn.LayerNorm():
            return m.bias is not None and m.eps == (config.eps if "layernorm" in name else LAYER_NORM_EPS)
        case nn.Dropout():
            return not (m.training and m.p)
        case nn.Upsample():
            return (m.mode, m.scale_factor) == ("nearest", 2)
        case ResnetBlock2D():
            adds_time = m.time_embedding_norm == "default" or m.time_emb_proj is None
            return adds_time and not (m.up or m.down or m.skip_time_act) and m.output_scale_factor == 1
        case Downsample2D():
            return m.use_conv and m.norm is None and m.padding == (0 if config.lopsided else 1)
        case Upsample2D():
            return m.use_conv and m.interpolate and not m.use_conv_transpose and m.norm is None
        case processors.Attention():
            extras = any((m.spatial_norm, m.norm_q, m.norm_k, m.norm_cross, m.rescale_output_factor != 1))
            standalone = "transformer_blocks" not in name
            wrapped = (m.group_norm is not None, m.residual_connection) == (standalone, standalone)
            return m.scale_qk and wrapped and not extras and m.heads == config.heads[m.inner_dim]
        case attention.BasicTransformerBlock():
            plain = m.norm_type == "layer_norm" and m.pos_embed is None and not m.only_cross_attention
            return plain and m.attn2 is not None and m.attn2.is_cross_attention
        case Transformer2DModel():
            return m.is_input_continuous
        case embeddings.Timesteps():
            return (m.flip_sin_to_cos, m.downscale_freq_shift, m.scale, m.num_channels % 2) == (True, 0, 1, 0)
        case embeddings.TimestepEmbedding():
            return m.post_act is None
        case stages.AutoencoderTinyBlock():
            return isinstance(m.skip, nn.Identity)
    return True
