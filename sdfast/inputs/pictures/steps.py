"""How `denoise` and a mask decide which steps run, and for how many each latent is held to the image."""

import math
from typing import NamedTuple

import numpy as np

from sdfast.inputs.pictures.painting import Painting
from sdfast.inputs.request import MAX_STEPS, Request


class Steps(NamedTuple):
    total: int  # of the whole schedule
    first: int = 0  # those before it are skipped: the image, with noise added, stands in for them
    # For each latent, the steps after which the image takes its place. A fraction mixes the two in the last.
    held: np.ndarray | None = None
    holds: tuple[float, ...] = ()  # the values besides 0 that `held` may have, in order


def plan_steps(request: Request, painting: Painting) -> Steps:
    """A whole painting skips the first steps. Dabs are held through those, while the rest takes shape."""
    denoise, painted = request.denoise * painting.lightest, painting.painted
    count, first, hold = request.steps, 0, 0.0
    if painted is None:
        if 0 < denoise * count < 1:  # one step of a finer schedule has about the right noise
            count = math.ceil(min(1 / denoise, MAX_STEPS))
        first = count - _whole_steps(count, denoise)
    elif painted.any() and denoise < 1:
        count = max(count, 2 + _last_step_is_idle(request))  # the first step sees only noise
        hold = max(round(count - _free_steps(request, count, denoise), 6), 1)
    if painting.levels is None:
        return (
            Steps(count, first, hold * painted, (hold,))
            if painted is not None and hold
            else Steps(count, first)
        )

    # As in differential diffusion, the darker the mask, the later a latent is let go.
    running, levels = count - first, painting.levels
    held = np.where(levels == 1, hold, np.maximum(hold, np.rint(running - levels * (running - hold))))
    if painted is not None:
        held[~painted & (levels > 0)] = 0
    holds = {hold, running}
    if not np.isin(held, [0, *holds]).all():  # every step, so that all soft masks share one schedule
        holds.update(range(math.ceil(hold), running))
    return Steps(count, first, held, tuple(sorted(holds - {0})))


def _whole_steps(count: int, denoise: float) -> int:
    """Rounded down as in diffusers, but not to none."""
    return max(int(count * denoise), math.ceil(denoise))


def _free_steps(request: Request, count: int, denoise: float) -> float:
    """Those at the end in which the model may change the dabs."""
    if request.legacy_pictures:
        return _whole_steps(count, denoise)
    free = count * denoise
    return 1 + free / 2 if 0 < free < 2 and _last_step_is_idle(request) else free


def _last_step_is_idle(request: Request) -> bool:
    """Whether it has next to no noise to remove, at any count of steps. Earlier releases paid no heed."""
    if request.legacy_pictures:
        return False
    if request.schedule == "default":
        return request.sampler in ("ddim", "euler", "euler-a", "dpmpp-2m-karras")
    return request.schedule in ("karras", "exponential")
