"""What a picture shows, as three labels, and the embedding that stands for them."""

import torch
import torch.nn.functional as F
from torch import Tensor

COLOURS = {
    "red": (222, 48, 48),
    "green": (58, 172, 74),
    "blue": (48, 104, 224),
    "yellow": (250, 216, 56),
    "orange": (248, 138, 32),
    "purple": (142, 66, 198),
    "white": (242, 240, 236),
    "black": (34, 34, 40),
    "pink": (248, 146, 186),
    "brown": (142, 90, 52),
    "teal": (32, 172, 176),
}
MATERIALS = ("matte", "striped", "dotted", "glossy", "wooden")
UNSAID = -1  # a label that the prompt leaves open
TOKENS, TEXT_WIDTH = 77, 64
_WHITE, _BLACK, _BROWN = map(list(COLOURS).index, ("white", "black", "brown"))
_MATTE, _WOODEN = map(MATERIALS.index, ("matte", "wooden"))
_LOUDNESS = 4.0  # gives a token about the norm that freshly initialised layers expect


def random_subjects(count: int, device: torch.device) -> Tensor:
    """[count, 3]: the object's colour, the backdrop's colour and the material."""

    def pick(weights: list[float]) -> Tensor:
        return torch.tensor(weights, device=device).multinomial(count, replacement=True)

    dice = torch.rand(2, count, device=device)
    material = pick([2.0 if name == "matte" else 1.0 for name in MATERIALS])
    colour = pick([1.0] * len(COLOURS)).masked_fill((material == _WOODEN) & (dice[0] < 0.3), _BROWN)
    backdrop = pick([3.0 if name == "white" else 1.0 for name in COLOURS])
    camouflaged = (backdrop == colour) & (dice[1] < 0.75)  # kept rare: it should happen only when asked for
    backdrop = torch.where(
        camouflaged, (colour + 1 + pick([1.0] * (len(COLOURS) - 1))) % len(COLOURS), backdrop
    )
    return torch.stack([colour, backdrop, material], dim=1)


def leave_unsaid(subjects: Tensor) -> Tensor:
    """Drops labels as prompts do: mostly the plain choices, which thereby become the defaults."""
    colour, backdrop, material = subjects.unbind(1)
    vivid = (colour != _WHITE) & (colour != _BLACK)
    chances = [
        torch.where(material == _WOODEN, 0.5 * (colour == _BROWN), 0.12 * vivid),
        0.03 + 0.5 * (backdrop == _WHITE),
        0.8 * (material == _MATTE),
    ]
    dice = torch.rand(len(subjects), 4, device=subjects.device)
    everything = dice[:, 3:] < 0.08  # the unconditional half of guidance
    return subjects.masked_fill((dice[:, :3] < torch.stack(chances, dim=1)) | everything, UNSAID)


def embed(subjects: Tensor, ends: Tensor, tokens: int = TOKENS) -> Tensor:
    """[count, tokens, width]: zero before each prompt's end token, and its one-hot labels from there on.

    The text encoder learns to write this and the denoiser to read it, so the two train side by side and
    neither has to discover which colour belongs to what. Only the end token has seen the whole prompt.
    """
    slots = torch.arange(len(COLOURS), device=subjects.device)
    code = (subjects[..., None] == slots).flatten(1) * _LOUDNESS
    ended = torch.arange(tokens, device=subjects.device) >= ends[:, None]
    return F.pad(code, (0, TEXT_WIDTH - code.shape[1]))[:, None] * ended[..., None]
