"""What differs between families of models: facts and small functions, and no weights."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sdfast.inputs.prompts.tokens import Prompts, Tokens

# As `sampling.encoders.encode_text`: from ids on the CPU, a layer and whether to normalise.
TextEncoder = Callable[[Tensor, int, bool], list[Tensor]]


class Text(NamedTuple):
    """Encoded prompts. With guidance, all negative ones come first."""

    tokens: Tensor  # [texts, length, width]
    pooled: Tensor | None = None  # [texts, width]

    @staticmethod
    def join(texts: Sequence["Text"]) -> "Text":
        """A batch's, from each image's own."""
        parts = [part for part in zip(*texts, strict=True) if part[0] is not None]
        return Text(*(torch.stack(part, dim=1).flatten(0, 1) for part in parts))


@dataclass(frozen=True, eq=False, kw_only=True)
class Family:
    name: str
    key: str  # in configs, and the name of its standard model
    defaults: Mapping[str, Any]  # for requests, where its models differ from `Request`'s own
    size: int  # the side that its models were trained at
    latent_scale: float
    text_encoders: tuple[str, ...]  # their names in a pipeline
    # From those encoders, the prompts and the request's clip skip.
    encode_prompts: Callable[[Sequence[TextEncoder], Prompts, int | None], Text]
    # What the UNet and the ControlNets add to their time embedding, for a picture's width and height.
    added_conditioning: Callable[[Text, tuple[int, int]], dict[str, Tensor] | None]
    pipeline: str  # how the names of diffusers' classes for it begin
    pipeline_options: Mapping[str, Any]  # of their constructors
    heeds_vae_config: bool  # whether those read `force_upcast`, and the latents' means and spreads
    spare_vae: str  # for a checkpoint that has none

    @property
    def tokenizers(self) -> list[str]:
        return [name.replace("text_encoder", "tokenizer") for name in self.text_encoders]


def _encode_sd15(encoders: Sequence[TextEncoder], prompts: Prompts, clip_skip: int | None) -> Text:
    return Text(prompts.tokens.embed(lambda ids: encoders[0](ids, clip_skip or 1, True)[0]))


def _encode_sdxl(encoders: Sequence[TextEncoder], prompts: Prompts, clip_skip: int | None) -> Text:
    """Both encoders' states side by side, and the second one's summary of each text's first chunk."""
    layer, pooled = max(clip_skip or 2, 2), []  # SDXL never reads the last layer

    def embed(encoder: TextEncoder, tokens: Tokens) -> Tensor:
        def states(ids: Tensor) -> Tensor:
            hidden, summaries = encoder(ids, layer, False)
            pooled.append(summaries[:: tokens.ids.shape[1]])
            return hidden

        return tokens.embed(states)

    assert prompts.tokens_2 is not None
    parts = (
        torch.cat(list(map(embed, encoders, (prompts.tokens, prompts.tokens_2))), dim=-1),
        pooled[1].clone(),
    )
    if prompts.zero_negative:
        for part in parts:
            part[0] = 0
    return Text(*parts)


def _pooled_text_and_sizes(text: Text, size: tuple[int, int]) -> dict[str, Tensor]:
    """The original's size, the corner of its crop, and the target's size: an uncropped picture."""
    assert text.pooled is not None
    width, height = size
    sizes = torch.tensor([[height, width, 0, 0, height, width]] * len(text.pooled), dtype=text.pooled.dtype)
    device = text.pooled.device
    return {"text_embeds": text.pooled, "time_ids": sizes.to(device, non_blocking=device.type == "cuda")}


SD15 = Family(
    name="SD 1.5",
    key="sd15",
    defaults={},
    size=512,
    latent_scale=0.18215,
    text_encoders=("text_encoder",),
    encode_prompts=_encode_sd15,
    added_conditioning=lambda text, size: None,
    pipeline="StableDiffusion",
    pipeline_options={"safety_checker": None, "feature_extractor": None, "requires_safety_checker": False},
    heeds_vae_config=False,
    spare_vae="stabilityai/sd-vae-ft-mse",
)
SDXL = Family(
    name="SDXL",
    key="sdxl",
    defaults={"size": 1024, "sampler": "euler", "steps": 30, "guidance": 5.0},
    size=1024,
    latent_scale=0.13025,
    text_encoders=("text_encoder", "text_encoder_2"),
    encode_prompts=_encode_sdxl,
    added_conditioning=_pooled_text_and_sizes,
    pipeline="StableDiffusionXL",
    pipeline_options={"add_watermarker": False},
    heeds_vae_config=True,
    spare_vae="madebyollin/sdxl-vae-fp16-fix",
)
FAMILIES = {family.key: family for family in (SD15, SDXL)}
_BY_TEXT_WIDTH = {768: SD15.name, 1024: "SD 2", 1280: "SDXL refiner", 2048: SDXL.name}


def family_by_text_width(width: object) -> str | None:
    """The name of the family whose cross-attention reads text this wide, be it one that sdfast cannot run."""
    return _BY_TEXT_WIDTH.get(width) if isinstance(width, int) else None


def mismatch(kind: str, its_family: str, family: Family) -> str:
    """What to say of a part, such as a `LoRA`, after its name."""
    return f"is an {its_family} {kind}, but the model is of the {family.name} family"


def family_of(pipe: Any) -> Family:
    return family_of_unet(pipe.unet.config)


def family_of_unet(config: Mapping[str, Any]) -> Family:
    """Or of a ControlNet, which copies a UNet's config."""
    return SDXL if config.get("addition_embed_type") == "text_time" else SD15
