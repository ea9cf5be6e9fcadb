"""An accelerated pipeline has two loops: ours, and diffusers' around the fused forwards."""

from contextlib import contextmanager
from functools import partial
from unittest.mock import patch

import diffusers

from sdfast.adapter.call import OrdinaryCall
from sdfast.adapter.forwards import FusedForward
from sdfast.readers.support import Unsupported


def on_diffusers_loop(pipe):
    """The pipeline's call, as its stock class has it."""
    return partial(getattr(diffusers, type(pipe).__name__).__call__, pipe)


@contextmanager
def stock():
    """Accelerated pipelines run stock code for a while, and keep what they have packed."""
    with (
        patch.object(
            FusedForward, "__call__", lambda forward, *args, **kwargs: forward.run_stock(*args, **kwargs)
        ),
        patch.object(OrdinaryCall, "run", side_effect=Unsupported("the test wants stock's result")),
    ):
        yield
