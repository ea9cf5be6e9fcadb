"""Samplers and schedules with no network: the table of weights beside the scheduler that it stands for."""

import inspect
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from sdfast.inputs.request import SCHEDULES
from sdfast.models.random.weights import SCHEDULE
from sdfast.sampling.noise import Noise, seeded_generator
from sdfast.sampling.schedule import Sampling, make_schedule, make_scheduler

pytestmark = pytest.mark.filterwarnings("ignore:__array__:DeprecationWarning")  # diffusers, with NumPy 2

PAIRS = [(sampler, schedule) for sampler, schedules in SCHEDULES.items() for schedule in schedules]
ZERO_SNR = SCHEDULE | {"prediction_type": "v_prediction", "rescale_betas_zero_snr": True}
SHAPE, MEAN, SPREAD = (4, 24, 24), 0.7, 0.5


def ideal_model(config):
    """The best possible prediction where every latent is normal, with this MEAN and SPREAD."""
    signals = make_scheduler(config, Sampling("euler", 1)).alphas_cumprod

    def predict(latents, timestep):
        signal = signals[round(float(timestep))]
        alpha, sigma, x = signal.sqrt(), (1 - signal).sqrt(), latents.float()
        centred = (x - alpha * MEAN) / (signal * SPREAD**2 + 1 - signal)
        clean, noise = MEAN + alpha * SPREAD**2 * centred, sigma * centred
        return (alpha * noise - sigma * clean if config is ZERO_SNR else noise).to(latents.dtype)

    return predict


def by_scheduler(config, sampling, dtype):
    scheduler, generator, predict = make_scheduler(config, sampling), seeded_generator(5), ideal_model(config)
    scheduler.set_timesteps(sampling.steps)
    options = {"eta": sampling.eta, "generator": generator}
    options = {name: options[name] for name in options.keys() & inspect.signature(scheduler.step).parameters}
    latents = torch.randn(1, *SHAPE, generator=generator, dtype=dtype) * scheduler.init_noise_sigma
    for timestep in scheduler.timesteps:
        prediction = predict(scheduler.scale_model_input(latents, timestep), timestep)
        latents = scheduler.step(prediction, timestep, latents, **options).prev_sample
    return latents.float()


def by_table(config, sampling, dtype):
    schedule, predict = make_schedule(config, sampling), ideal_model(config)
    terms = torch.zeros(schedule.weights.shape[1], *SHAPE)
    with ThreadPoolExecutor(1) as threads:
        later = [schedule.step_noise_dtype or dtype] * (schedule.draws - 1)
        noise = Noise([5], SHAPE, [dtype, *later], threads)
        for draw in range(schedule.draws):
            terms[draw] = noise.take()[0]
    for step, timestep in enumerate(schedule.timesteps):
        latents = torch.tensordot(schedule.weights[step], terms, 1).to(dtype)
        terms[schedule.draws + step] = predict(latents, timestep)
    return torch.tensordot(schedule.weights[-1], terms, 1)


@pytest.mark.parametrize("config", [SCHEDULE, ZERO_SNR], ids=["epsilon", "zero-snr"])
@pytest.mark.parametrize(("sampler", "schedule"), PAIRS)
def test_the_table_gives_the_schedulers_latents_in_half_precision_too(config, sampler, schedule):
    sampling = Sampling(sampler, 7, 0.5, schedule)
    for dtype, tolerance in ((torch.float32, 1e-3), (torch.float16, 0.02)):
        assert (
            by_table(config, sampling, dtype) - by_scheduler(config, sampling, dtype)
        ).abs().max() < tolerance


@pytest.mark.parametrize(("sampler", "schedule"), [pair for pair in PAIRS if pair[0] not in ("lcm", "tcd")])
def test_many_steps_reach_the_data_from_pure_noise(sampler, schedule):
    """At 61, trailing steps are miscounted by diffusers, and Karras's first timestep repeats."""
    sampling = Sampling(sampler, 61, 0.0, schedule)
    assert len(make_schedule(ZERO_SNR, sampling).timesteps) == 61
    latents = by_table(ZERO_SNR, sampling, torch.float32)
    assert abs(latents.mean() - MEAN) < 0.05
    assert 0.75 < latents.std() / SPREAD < 1.1  # first-order samplers that add noise fall short


@pytest.mark.parametrize(
    ("sampler", "schedule"),
    [("dpmpp-2m-karras", "default"), *(p for p in PAIRS if p[1] in ("karras", "exponential"))],
)
def test_with_zero_terminal_snr_only_the_first_step_sees_pure_noise(sampler, schedule):
    scheduler = make_scheduler(ZERO_SNR, Sampling(sampler, 20, schedule=schedule))
    scheduler.set_timesteps(20)
    assert scheduler.timesteps[0] == 999 and scheduler.sigmas[0] > 4000
    assert 10 < scheduler.sigmas[1] < 20 and scheduler.timesteps[1] < 950


@pytest.mark.parametrize("sampler", SCHEDULES)
def test_each_schedule_has_timesteps_of_its_own(sampler):
    found = [
        make_schedule(SCHEDULE, Sampling(sampler, 7, 0.5, name)).timesteps for name in SCHEDULES[sampler]
    ]
    assert len({tuple(steps.tolist()) for steps in found}) == (1 if "karras" in sampler else len(found))


def test_beta_has_the_distributions_quantiles():
    """As `scipy.stats.beta.ppf` gives them. No timestep repeats, up to the most steps."""
    assert make_schedule(SCHEDULE, Sampling("euler", 7, schedule="beta")).timesteps.tolist() == [
        999,
        928,
        782,
        598,
        401,
        217,
        71,
    ]
    assert (
        len(set(make_schedule(SCHEDULE, Sampling("dpmpp-2m", 100, schedule="beta")).timesteps.tolist()))
        == 100
    )


def test_the_first_order_sde_solver_is_euler_a():
    stock = make_scheduler(SCHEDULE, Sampling("euler-a", 7))
    solver = make_scheduler(SCHEDULE, Sampling("euler-a", 7, schedule="karras"))
    for scheduler in (stock, solver):
        scheduler.set_timesteps(7)
    stock.sigmas, latents = solver.sigmas, torch.randn(1, *SHAPE, generator=seeded_generator(1))
    scales = (1 + stock.sigmas**2).sqrt()
    for step in range(7):
        prediction = latents.sin()
        expected = stock.step(
            prediction, stock.timesteps[step], latents * scales[step], seeded_generator(step)
        )
        latents = solver.step(prediction, solver.timesteps[step], latents, seeded_generator(step)).prev_sample
        torch.testing.assert_close(latents * scales[step + 1], expected.prev_sample, atol=1e-3, rtol=1e-4)


def test_only_the_low_32_bits_of_a_seed_count():
    first, second = (torch.randn(32, generator=seeded_generator(seed)) for seed in (7, 2**64 - 2**32 + 7))
    assert torch.equal(first, second)
