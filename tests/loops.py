"""An accelerated pipeline has two loops: ours, and diffusers' around the fused forwards."""

from functools import partial

import diffusers


def on_diffusers_loop(pipe):
    """The pipeline's call, as its stock class has it."""
    return partial(getattr(diffusers, type(pipe).__name__).__call__, pipe)
