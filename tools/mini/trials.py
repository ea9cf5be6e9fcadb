"""Outlines and prompts that training never saw, each with the answer that it calls for."""

import random
from dataclasses import dataclass
from itertools import permutations

import numpy as np
import torch
from PIL import Image

from tools.mini.fields import Fields
from tools.mini.outlines import random_doodles
from tools.mini.subjects import COLOURS, MATERIALS

_FIRST_SEED = 2**31  # not one to train with


@dataclass(frozen=True)
class Trial:
    scribble: Image.Image
    prompt: str
    inside: np.ndarray  # booleans: where the object belongs
    colours: tuple[str, str]  # the object's and the backdrop's


def make_trial(number: int) -> Trial:
    """The same number always gives the same trial."""
    rng = random.Random(_FIRST_SEED + number)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(_FIRST_SEED + number)
        doodle = random_doodles(Fields(1, torch.device("cpu")))
    colour, backdrop = rng.choice(list(permutations(COLOURS, 2)))
    material = rng.choice(("", *MATERIALS[1:]))
    return Trial(
        scribble=Image.fromarray(~doodle.strokes[0].numpy()).convert("L"),
        prompt=f"a {material} {colour} shape on a {backdrop} background",
        inside=doodle.body[0].numpy() > 0.5,
        colours=(colour, backdrop),
    )
