"""Turns a diffusers scheduler into a table of weights, so that one kernel serves every sampler.

Without clipping, each of these samplers makes every latent a weighted sum of the noise that it drew and the
predictions so far. Running the stock scheduler on known vectors and solving for the weights yields the
table, so no solver is written twice.
"""

import inspect
import json
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Self

import diffusers
import torch
from torch import Tensor

from sdfast.inputs.request import Request

SCHEDULERS: dict[str, tuple[str, dict[str, Any]]] = {
    "ddim": ("DDIMScheduler", {}),
    "unipc": ("UniPCMultistepScheduler", {}),
    "dpmpp-2m": ("DPMSolverMultistepScheduler", {"algorithm_type": "dpmsolver++"}),
    "dpmpp-2m-karras": (
        "DPMSolverMultistepScheduler",
        {"algorithm_type": "dpmsolver++", "use_karras_sigmas": True},
    ),
    "euler": ("EulerDiscreteScheduler", {}),
    "euler-a": ("EulerAncestralDiscreteScheduler", {}),
    "lcm": ("LCMScheduler", {}),
}
_COMMON = {"clip_sample": False, "thresholding": False, "use_karras_sigmas": False, "solver_order": 2}
_PROBE_SHAPE = (1, 1, 32, 32)  # many more values than unknown weights, for a well-conditioned solution


@dataclass(frozen=True)
class Sampling:
    """The settings that decide a schedule. The images of a batch share them."""

    sampler: str
    steps: int
    eta: float = 0.0

    @classmethod
    def of(cls, request: Request) -> Self:
        return cls(request.sampler, request.steps, request.eta if request.sampler == "ddim" else 0.0)


@dataclass(frozen=True, eq=False)
class Schedule:
    """The terms are `draws` noises, the starting one first, and then one prediction per step."""

    timesteps: Tensor  # [steps]
    draws: int
    weights: Tensor  # [steps + 1, terms]: the model's input at each step, and last the finished latents


def make_scheduler(config: dict[str, Any], sampling: Sampling) -> Any:
    """The stock scheduler for a sampler, on the noise schedule that a model's `config` gives."""
    name, options = SCHEDULERS[sampling.sampler]
    if sampling.sampler == "lcm":  # it refuses more steps than the model was distilled from
        options = {
            "original_inference_steps": max(sampling.steps, config.get("original_inference_steps", 50))
        }
    unset = config.get("_use_default_values", ())
    settings = {key: value for key, value in config.items() if key not in unset} | _COMMON | options
    kind = getattr(diffusers, name)
    accepted = inspect.signature(kind.__init__).parameters
    return kind(**{key: value for key, value in settings.items() if key in accepted})


def make_schedule(config: dict[str, Any], sampling: Sampling) -> Schedule:
    return _solve(json.dumps(config, default=list), sampling)


@lru_cache(maxsize=64)
def _solve(config: str, sampling: Sampling) -> Schedule:
    scheduler = make_scheduler(json.loads(config), sampling)
    scheduler.set_timesteps(sampling.steps)
    generator = torch.Generator().manual_seed(0)
    accepted = inspect.signature(scheduler.step).parameters
    options = {
        name: value
        for name, value in {"eta": sampling.eta, "generator": generator}.items()
        if name in accepted
    }

    noises, predictions, inputs = [torch.randn(_PROBE_SHAPE, generator=generator)], [], []
    latents = noises[0] * scheduler.init_noise_sigma
    for timestep in scheduler.timesteps:
        inputs.append(scheduler.scale_model_input(latents, timestep))
        predictions.append(torch.randn(_PROBE_SHAPE, generator=generator))
        before = generator.get_state()
        latents = scheduler.step(predictions[-1], timestep, latents, **options).prev_sample
        if not torch.equal(generator.get_state(), before):
            noises.append(torch.randn(_PROBE_SHAPE, generator=torch.Generator().set_state(before)))

    terms, sums = (torch.cat(rows).flatten(1).double() for rows in (noises + predictions, [*inputs, latents]))
    weights = torch.linalg.solve(terms @ terms.T, terms @ sums.T).T
    return Schedule(scheduler.timesteps, len(noises), weights.float().contiguous())
