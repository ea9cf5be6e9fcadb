"""What differs between families of models: facts and small functions, and no weights."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from sdfast.inputs.prompt import Prompts

# As `blocks.text.encode_text`: from ids on the CPU, a layer and whether to normalise.
TextEncoder = Callable[[Tensor, int, bool], list[Tensor]]


class Text(NamedTuple):
    """Encoded prompts. With guidance, all negative ones come first."""

    tokens: Tensor  # [texts, length, width]
    pooled: Tensor | None = None  # [texts, width]


@dataclass(frozen=True)
class Family:
    name: str
    size: int  # the side that its models were trained at
    latent_scale: float
    text_encoders: tuple[str, ...]  # their names in a pipeline
    # From those encoders, the prompts and the request's clip skip.
    encode_prompts: Callable[[Sequence[TextEncoder], Prompts, int | None], Text]
    # What the UNet and the ControlNets add to their time embedding, for a picture's width and height.
    added_conditioning: Callable[[Text, tuple[int, int]], dict[str, Tensor] | None]


def _encode_sd15(encoders: Sequence[TextEncoder], prompts: Prompts, clip_skip: int | None) -> Text:
    return Text(prompts.tokens.embed(lambda ids: encoders[0](ids, clip_skip or 1, True)[0]))


SD15 = Family("SD 1.5", 512, 0.18215, ("text_encoder",), _encode_sd15, lambda text, size: None)


def family_of(pipe: Any) -> Family:
    return SD15
