"""Turns a diffusers scheduler into a table of weights, so that one kernel serves every sampler.

Without clipping, each of these samplers makes every latent a weighted sum of the noise that it drew and the
predictions so far. Running the stock scheduler on known vectors and solving for the weights yields the
table, so no solver is written twice.
"""

import inspect
import json
from dataclasses import dataclass
from functools import cache, lru_cache, wraps
from typing import Any, Self

import diffusers
import torch
from torch import Tensor

from sdfast.inputs.request import Request
from sdfast.sampling.beta import on_beta_timesteps

SCHEDULERS: dict[str, tuple[str, dict[str, Any]]] = {
    "ddim": ("DDIMScheduler", {}),
    "unipc": ("UniPCMultistepScheduler", {}),
    "dpmpp-2m": ("DPMSolverMultistepScheduler", {"algorithm_type": "dpmsolver++"}),
    "dpmpp-2m-karras": (
        "DPMSolverMultistepScheduler",
        {"algorithm_type": "dpmsolver++", "use_karras_sigmas": True},
    ),
    "dpmpp-2m-sde": ("DPMSolverMultistepScheduler", {"algorithm_type": "sde-dpmsolver++"}),
    "dpmpp-sde": (
        "DPMSolverSinglestepScheduler",
        {"algorithm_type": "sde-dpmsolver++", "lower_order_final": True},
    ),
    "euler": ("EulerDiscreteScheduler", {}),
    "euler-a": ("EulerAncestralDiscreteScheduler", {}),
    "lcm": ("LCMScheduler", {}),
    "tcd": ("TCDScheduler", {}),
}
# Diffusers' Euler a spaces only timesteps. The first-order SDE solver takes the same step, and spaces sigmas.
_EULER_A_BY_SIGMAS = ("DPMSolverMultistepScheduler", {"algorithm_type": "sde-dpmsolver++", "solver_order": 1})
_BY_TIMESTEPS = {f"use_{name}_sigmas": False for name in ("karras", "exponential", "beta")}
_SPACINGS: dict[str, dict[str, Any]] = {
    "default": {},
    "karras": _BY_TIMESTEPS | {"use_karras_sigmas": True},
    "exponential": _BY_TIMESTEPS | {"use_exponential_sigmas": True},
    "trailing": _BY_TIMESTEPS | {"timestep_spacing": "trailing"},
    "beta": _BY_TIMESTEPS,
}
_COMMON = {"clip_sample": False, "thresholding": False, "use_karras_sigmas": False, "solver_order": 2}
# With zero terminal SNR the highest sigma is in the thousands, and steps spaced down from there would mostly
# see pure noise. So only the first step starts there, and the others are spaced down from this.
_USEFUL_SIGMA = 20.0
_PROBE_SHAPE = (1, 32, 32)  # many more values than unknown weights, for a well-conditioned solution


@dataclass(frozen=True)
class Sampling:
    """The settings that decide a schedule. The images of a batch share them."""

    sampler: str
    steps: int
    eta: float = 0.0
    schedule: str = "default"
    first: int = 0  # the steps before this one are skipped: an image, with noise added, stands in for them
    holds: tuple[float, ...] = ()  # the values besides 0 in `ImageSpec.held`, in order

    @property
    def reads_image(self) -> bool:
        return bool(self.first or self.holds)

    @classmethod
    def of(cls, request: Request) -> Self:
        eta = request.eta if request.sampler in ("ddim", "tcd") else 0.0
        return cls(request.sampler, request.steps, eta, request.schedule)


@dataclass(frozen=True, eq=False)
class Schedule:
    """The terms are `draws` noises, the starting one first, then any image, then a prediction per step."""

    timesteps: Tensor  # [steps]
    draws: int
    weights: Tensor  # [steps + 1, terms]: the model's input at each step, and last the finished latents
    step_noise_dtype: torch.dtype | None = None  # of the draws after the first, if not the model's
    held: tuple[Tensor, ...] = ()  # the weights for each of `Sampling.holds`


def noise_schedule(scheduler: Any) -> dict[str, Any]:
    """Its config. Diffusers still lists a value as a default, for others to ignore, after it was changed."""
    config, defaults = dict(scheduler.config), _defaults(type(scheduler).__init__)
    unset = [key for key in config.get("_use_default_values", ()) if config.get(key) == defaults.get(key)]
    return config | {"_use_default_values": sorted(unset)}


@cache
def _defaults(constructor: Any) -> dict[str, Any]:
    return {name: each.default for name, each in inspect.signature(constructor).parameters.items()}


def make_scheduler(config: dict[str, Any], sampling: Sampling) -> Any:
    """The stock scheduler for a sampler, on the noise schedule that a model's `config` gives."""
    name, options = SCHEDULERS[sampling.sampler]
    if sampling.sampler == "euler-a" and sampling.schedule in ("karras", "exponential", "beta"):
        name, options = _EULER_A_BY_SIGMAS
    if sampling.sampler in ("lcm", "tcd"):  # they refuse more steps than the model was distilled from
        options = {
            "original_inference_steps": max(sampling.steps, config.get("original_inference_steps", 50))
        }
    unset = config.get("_use_default_values", ())
    settings = {key: value for key, value in config.items() if key not in unset} | _COMMON | options
    settings |= _SPACINGS[sampling.schedule]
    kind = getattr(diffusers, name)
    kind = _with_exact_steps(on_beta_timesteps(kind) if sampling.schedule == "beta" else kind)
    accepted = inspect.signature(kind.__init__).parameters
    if settings.get("rescale_betas_zero_snr") and "rescale_betas_zero_snr" not in accepted:
        settings["trained_betas"] = _zero_snr_betas(config)
    scheduler = kind(**{key: value for key, value in settings.items() if key in accepted})
    by_sigmas = any(scheduler.config.get(f"use_{name}_sigmas") for name in ("karras", "exponential"))
    if by_sigmas and settings.get("rescale_betas_zero_snr"):
        scheduler.register_to_config(sigma_max=_USEFUL_SIGMA, starts_at_terminal_sigma=True)
    return scheduler


@cache
def _with_exact_steps(kind: Any) -> Any:
    """Mends two miscounts of diffusers' schedulers, which end in noise or an IndexError."""

    @wraps(kind.set_timesteps)
    def set_timesteps(self: Any, *arguments: Any, **options: Any) -> None:
        kind.set_timesteps(self, *arguments, **options)
        if self.timesteps[-1] < 0:  # a rounding error gives 61 trailing steps a 62nd
            self.timesteps = self.timesteps[:-1]
            self.num_inference_steps = len(self.timesteps)
            if hasattr(self, "sigmas"):
                self.sigmas = torch.cat([self.sigmas[:-2], self.sigmas[-1:]])
        if self.config.get("starts_at_terminal_sigma"):
            signal = self.alphas_cumprod[-1]
            self.timesteps[0], self.sigmas[0] = len(self.alphas_cumprod) - 1, ((1 - signal) / signal).sqrt()
        if hasattr(self, "set_begin_index"):  # or a first timestep that repeats is taken for the second
            self.set_begin_index(0)

    return type(kind.__name__, (kind,), {"set_timesteps": set_timesteps})


def _zero_snr_betas(config: dict[str, Any]) -> list[float]:
    """The rescaled betas, as the multistep solver has them: ending just short of an infinite sigma."""
    signal = make_scheduler(config, Sampling("dpmpp-2m", 1)).alphas_cumprod.double()
    return (1 - signal / torch.cat([signal.new_ones(1), signal[:-1]])).tolist()


def make_schedule(config: dict[str, Any], sampling: Sampling) -> Schedule:
    return _solve(json.dumps(config, default=list), sampling)


@lru_cache(maxsize=64)
def _solve(config: str, sampling: Sampling) -> Schedule:
    """Steps as the pipelines do, on a batch: latents that are free, and then some for each of the holds."""
    holds = torch.tensor([0.0, *sampling.holds]).view(-1, 1, 1, 1)
    scheduler, shape = make_scheduler(json.loads(config), sampling), (len(holds), *_PROBE_SHAPE)
    scheduler.set_timesteps(sampling.steps)
    timesteps = scheduler.timesteps[sampling.first :]
    if hasattr(scheduler, "set_begin_index"):
        scheduler.set_begin_index(sampling.first)
    generator = torch.Generator().manual_seed(0)
    accepted = inspect.signature(scheduler.step).parameters
    options = {
        name: value
        for name, value in {"eta": sampling.eta, "generator": generator}.items()
        if name in accepted
    }

    noises, predictions, inputs = [torch.randn(shape, generator=generator)], [], []
    images = [torch.randn(shape, generator=generator)] if sampling.reads_image else []

    def image_before(step: int) -> Tensor:
        if step == len(timesteps):
            return images[0]
        return scheduler.add_noise(images[0], noises[0], timesteps[step : step + 1])

    latents = image_before(0) if sampling.first else noises[0] * scheduler.init_noise_sigma
    for step, timestep in enumerate(timesteps):
        inputs.append(scheduler.scale_model_input(latents, timestep))
        predictions.append(torch.randn(shape, generator=generator))
        before = generator.get_state()
        latents = scheduler.step(predictions[-1], timestep, latents, **options).prev_sample
        if not torch.equal(generator.get_state(), before):
            noises.append(torch.randn(shape, generator=torch.Generator().set_state(before)))
        if sampling.holds:
            latents = latents.lerp(image_before(step + 1), (holds - step).clamp(0, 1))

    terms, sums = (
        torch.stack(rows, dim=1).flatten(2).double()
        for rows in (noises + images + predictions, [*inputs, latents])
    )
    free, *held = torch.linalg.solve(terms @ terms.mT, terms @ sums.mT).mT.float().contiguous()
    dtype = torch.float32 if isinstance(scheduler, diffusers.DPMSolverMultistepScheduler) else None
    return Schedule(timesteps, len(noises), free, dtype, tuple(held))
