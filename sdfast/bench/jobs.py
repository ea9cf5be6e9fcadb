"""The standard jobs and sides, and requests that share no prompt, scribble or noise."""

import random
from collections.abc import Mapping
from itertools import product
from typing import Any, NamedTuple

from PIL import Image, ImageDraw

from sdfast.inputs.request import Request


class StandardJob(NamedTuple):
    settings: dict[str, Any]
    preset: str | None = None


_FRESH = object()  # stands for a new painting in each request
_HEADLINE = {"size": 512, "sampler": "ddim", "steps": 20, "guidance": 9}
_LIVE = {"size": 512, "sampler": "lcm", "steps": 4, "guidance": 1}
# Those that suit every model, and that `all` means.
USUAL_JOBS = {
    "headline": StandardJob(_HEADLINE),
    "8-images": StandardJob(_HEADLINE | {"count": 8}),
    "768x768": StandardJob(_HEADLINE | {"size": 768}),
    "520x776": StandardJob(_HEADLINE | {"size": (520, 776)}),
    "live": StandardJob(_LIVE, preset="live"),
}
JOBS = USUAL_JOBS | {
    # Half of eight steps, so that as many run as in `live`.
    "live-painting": StandardJob(_LIVE | {"image": _FRESH, "steps": 8, "denoise": 0.5}, preset="live"),
    "680x512": StandardJob(_HEADLINE | {"size": (680, 512)}),
    "one-step": StandardJob({"size": 512}, preset="one-step"),
    "repaint": StandardJob(_HEADLINE | {"image": _FRESH, "denoise": 0.5}),
    "reference": StandardJob(_HEADLINE | {"reference": _FRESH}),
    "sdxl": StandardJob({"size": 1024, "sampler": "euler", "steps": 30, "guidance": 5}),
    "sdxl-live": StandardJob({"size": 1024, "steps": 4, "guidance": 1}, preset="live"),
}

# In the order in which they run: the reference first, and the slowest to start last.
SIDES = {
    "stock": "stock diffusers",
    "vendor": "sdfast on vendor operations",
    "kernels": "sdfast, Engine",
    "fast": "sdfast, fast precision",
    "pipe": "sdfast, pipe(...)",
    "sm80": "sdfast, mma.sync path",
    "sm80-fast": "sdfast, mma.sync, fast",
    "sm75": "sdfast, Turing path",
    "sm75-fast": "sdfast, Turing, fast",
    "compile": "torch.compile",
}

_SUBJECTS = ("turtle", "house", "boat", "fox", "tree", "teapot", "castle", "robot", "bird", "bridge", "kite")
_SCENES = (
    "at dawn",
    "in snow",
    "by a lake",
    "in fog",
    "at night",
    "on a hill",
    "in rain",
    "in ink",
    "in oil",
    "at sea",
)
MAX_ROUNDS = len(_SUBJECTS) * len(_SCENES) - 1


def fresh_requests(count: int, settings: Mapping[str, Any], defaults: Mapping[str, Any]) -> list[Request]:
    """The same requests on every call. A prompt among the settings goes before each one's own."""
    chance = random.Random(0)
    painted = [name for name, value in settings.items() if value is _FRESH]
    unused = dict.fromkeys(["scribble", *painted], "unused")
    template = Request(**{"seed": 0, **settings, **unused}).with_defaults(defaults)
    size = (template.size, template.size) if isinstance(template.size, int) else template.size
    return [
        template.replace(
            scribble=_scribble(size, chance),
            prompt=f"{template.prompt} a {subject} {scene}".strip(),
            seed=template.seed + index * template.count,
            **{name: _painting(size, chance) for name in painted},
        )
        for index, (subject, scene) in enumerate(chance.sample(list(product(_SUBJECTS, _SCENES)), count))
    ]


def _scribble(size: tuple[int, int], chance: random.Random) -> Image.Image:
    """Black arcs on white, as a canvas would deliver them."""
    image = Image.new("RGB", size, "white")
    draw = ImageDraw.Draw(image)
    for _ in range(8):
        (left, right), (top, bottom) = (sorted(chance.sample(range(side), 2)) for side in size)
        start = chance.uniform(0, 360)
        draw.arc((left, top, right, bottom), start, start + 240, "black", max(1, min(size) // 100))
    return image


def _painting(size: tuple[int, int], chance: random.Random) -> Image.Image:
    return Image.frombytes("RGB", (4, 4), chance.randbytes(48)).resize(size, Image.Resampling.BICUBIC)
