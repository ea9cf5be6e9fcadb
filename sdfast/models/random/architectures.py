"""The real architectures of both families, and small ones of the same build."""

from dataclasses import dataclass, replace
from typing import Any

from diffusers import AutoencoderKL, ControlNetModel, ControlNetUnionModel, UNet2DConditionModel
from transformers import CLIPTextConfig, CLIPTextModel, CLIPTextModelWithProjection

from sdfast.errors import SdfastError
from sdfast.models.family import SD15, SDXL, Family, mismatch


@dataclass(frozen=True)
class TextSizes:
    width: int
    layers: int
    heads: int
    activation: str = "quick_gelu"


@dataclass(frozen=True)
class Architecture:
    family: Family
    unet_channels: tuple[int, ...]
    depths: tuple[int, ...]  # each level's transformer layers
    heads: int | tuple[int, ...]
    layers_per_block: int
    hint_channels: tuple[int, ...]
    vae_channels: tuple[int, ...]
    texts: tuple[TextSizes, ...]
    vocabulary: int
    latent_size: int
    size_width: int = 0  # of the embedding of each of SDXL's six sizes

    def networks(self) -> dict[str, Any]:
        levels = len(self.vae_channels)
        kinds = zip(
            self.family.text_encoders, (CLIPTextModel, CLIPTextModelWithProjection), self.texts, strict=False
        )
        return {
            "unet": UNet2DConditionModel(
                **self._encoder(), up_block_types=self._stages("Up")[::-1], sample_size=self.latent_size
            ),
            "controlnet": ControlNetModel(
                **self._encoder(), conditioning_embedding_out_channels=self.hint_channels
            ),
            "vae": AutoencoderKL(
                block_out_channels=self.vae_channels,
                down_block_types=("DownEncoderBlock2D",) * levels,
                up_block_types=("UpDecoderBlock2D",) * levels,
                layers_per_block=self.layers_per_block,
                sample_size=8 * self.latent_size,
                scaling_factor=self.family.latent_scale,
                force_upcast=not self.family.heeds_vae_config,  # so it is never upcast
            ),
            **{name: kind(self._text_config(sizes)) for name, kind, sizes in kinds},
        }

    def union(self, modes: int) -> ControlNetUnionModel:
        if not self.size_width:  # it embeds its modes as it does the sizes
            raise SdfastError(f"random:union {mismatch('ControlNet', SDXL.name, self.family)}")
        return ControlNetUnionModel(
            **self._encoder(),
            conditioning_embedding_out_channels=self.hint_channels,
            num_control_type=modes,
            num_trans_channel=self.unet_channels[0],
            num_proj_channel=self.unet_channels[0],
        )

    def _stages(self, direction: str) -> tuple[str, ...]:
        return tuple(f"{'CrossAttn' * bool(depth)}{direction}Block2D" for depth in self.depths)

    def _encoder(self) -> dict[str, Any]:
        """The config that a UNet and its ControlNets share."""
        config = {
            "block_out_channels": self.unet_channels,
            "down_block_types": self._stages("Down"),
            "layers_per_block": self.layers_per_block,
            "attention_head_dim": self.heads,  # misnamed in diffusers: it is the number of heads
            "cross_attention_dim": sum(text.width for text in self.texts),
        }
        if not self.size_width:
            return config
        return config | {
            "transformer_layers_per_block": [max(depth, 1) for depth in self.depths],
            "use_linear_projection": True,
            "addition_embed_type": "text_time",
            "addition_time_embed_dim": self.size_width,
            "projection_class_embeddings_input_dim": self.texts[-1].width + 6 * self.size_width,
        }

    def _text_config(self, sizes: TextSizes) -> CLIPTextConfig:
        return CLIPTextConfig(
            vocab_size=self.vocabulary,
            hidden_size=sizes.width,
            projection_dim=sizes.width,
            intermediate_size=4 * sizes.width,
            num_hidden_layers=sizes.layers,
            num_attention_heads=sizes.heads,
            hidden_act=sizes.activation,
            bos_token_id=0,
            eos_token_id=1,
            pad_token_id=1,
        )


_SD15 = Architecture(
    SD15,
    unet_channels=(320, 640, 1280, 1280),
    depths=(1, 1, 1, 0),
    heads=8,
    layers_per_block=2,
    hint_channels=(16, 32, 96, 256),
    vae_channels=(128, 256, 512, 512),
    texts=(TextSizes(768, 12, 12),),
    vocabulary=49408,
    latent_size=64,
)
_TINY = Architecture(
    SD15,
    unet_channels=(32, 64, 64),
    depths=(1, 1, 0),
    heads=4,
    layers_per_block=1,
    hint_channels=(32, 32, 32, 32),
    vae_channels=(32, 32, 64, 64),
    texts=(TextSizes(32, 2, 4),),
    vocabulary=2048,
    latent_size=8,
)
ARCHITECTURES = {
    "sd15": _SD15,
    "tiny": _TINY,
    "sdxl": replace(
        _SD15,
        family=SDXL,
        unet_channels=(320, 640, 1280),
        depths=(0, 2, 10),
        heads=(5, 10, 20),
        texts=(*_SD15.texts, TextSizes(1280, 32, 20, "gelu")),
        latent_size=128,
        size_width=256,
    ),
    "tiny-sdxl": replace(
        _TINY,
        family=SDXL,
        depths=(0, 1, 2),
        heads=(1, 1, 1),
        texts=(TextSizes(32, 3, 4), TextSizes(64, 3, 4, "gelu")),
        size_width=8,
    ),
}


def find_architecture(name: str) -> Architecture:
    if name not in ARCHITECTURES:
        raise SdfastError(f"the random architectures are {', '.join(ARCHITECTURES)}, not {name!r}")
    return ARCHITECTURES[name]
