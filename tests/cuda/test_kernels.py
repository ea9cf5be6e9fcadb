"""Every plan of every kernel against float64, element by element."""

from dataclasses import replace

import pytest
import torch
from cases import (
    CASES,
    CHAIN_CASES,
    INT8_ATTENTION_CASES,
    INT8_CASES,
    QUANTISING_CASES,
    WGMMA_CASES,
    Maker,
    exact_row_statistics,
    linear,
)

from sdfast.backends.cuda.attention import Attention
from sdfast.backends.cuda.device import Device
from sdfast.backends.cuda.driver import current
from sdfast.backends.cuda.planner import candidates
from sdfast.backends.cuda.tables import standard_kernels
from sdfast.backends.operands import Activation

pytestmark = pytest.mark.gpu


PATHS = ["cuda", "cuda-bf16", "cuda-sm80", "cuda-sm80-bf16", "cuda-sm75"]


@pytest.fixture(scope="module", params=PATHS)
def device(request):
    backend = request.param.removesuffix("-bf16")
    device = Device(
        torch.device("cuda", 0), torch.float16 if backend == request.param else torch.bfloat16, backend
    )
    if device.arch.backend != backend:
        pytest.skip("needs a newer card")
    if not device.arch.wgmma:  # a GeForce has the most plans
        device.arch = replace(device.arch, geforce=True)
    with current(device.torch):
        yield device


@pytest.fixture(autouse=True)
def _poisoned_outputs():
    """In this mode `torch.empty` is full of NaN, so an element that a kernel skips cannot pass."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)


def make(case, device):
    """The call and its float64 twin."""
    calls = [case(Maker("cuda", device.dtype, dtype)) for dtype in (device.dtype, torch.float64)]
    device.wait_for_stream()  # as packing does
    return calls


def as_activation(output):
    return output if isinstance(output, Activation) else Activation(output)


def allowed_error(call, expected, dtype):
    """One unit in the last place, and a share of the typical value where terms are rounded on the way."""
    rounds_terms = isinstance(call, Attention) or "upsample" in call.key or "normalise" in call.key
    # A large mean cancels here, after float32 has rounded it.
    rounds_terms |= "measured" in call.key and call.parts[0].tensor.float().mean() > 10
    typical = expected.square().mean().sqrt() * (2 if "geglu" in call.key else 1)  # a gate magnifies errors
    return torch.finfo(dtype).eps * (expected.abs() + (4 if rounds_terms else 0.1) * typical)


def allowed_with_rounded_terms(call, expected, dtype):
    """Winograd's sums of inputs and of weights are rounded."""
    return torch.finfo(dtype).eps * (expected.abs() + 4 * expected.square().mean().sqrt())


def allowed_with_rounded_queries(call, expected, dtype):
    """Their rounding, and that of the folded weights, goes through the exponential."""
    return torch.finfo(dtype).eps * (expected.abs() + 16 * expected.square().mean().sqrt())


def has_right_statistics(call, plan, output, expected):
    if "group-statistics" in call.key and call.problem.loses_statistics(plan):
        return output.group_statistics is None
    if "group-statistics" in call.key:
        pairs = expected.flatten(1, -2).unflatten(-1, (-1, 2))
        exact = torch.stack([pairs.sum((1, 3)), pairs.square().sum((1, 3))], dim=-1)
        return torch.allclose(output.group_statistics.sum(1).double(), exact, rtol=2e-3, atol=0.5)
    if "row-statistics" in call.key:
        found, exact = output.row_statistics.sum(0), exact_row_statistics(expected, 1)[0]
        return torch.allclose(found.double(), exact, rtol=1e-5, atol=1e-3 * expected.std().item())
    return True


def plans_of(call, device):
    """Each that the planner could choose, or the likeliest of those that compile on demand.

    bf16 differs only in its conversions, so two will do.
    """
    standard = standard_kernels(device.arch)
    plans = candidates(call, device.arch, standard)
    assert plans
    if call.launch(device.arch, plans[0]).kernel not in standard:
        plans = plans[:4] + plans[4 :: max(len(plans) // 4, 1)]
    plans = plans[: None if device.dtype == torch.float16 else 2]
    device.order(call.launch(device.arch, plan).kernel for plan in plans)
    return plans


def check_plans(device, case, allowance):
    call, twin = make(case, device)
    expected, dtype = as_activation(twin.run_vendor()).tensor, device.dtype
    plans, faults = plans_of(call, device), {}
    for plan in plans:
        output, again = (as_activation(call.run(device, plan)) for _ in range(2))
        assert (output.tensor.shape, output.tensor.dtype) == (expected.shape, dtype)
        allowed = (allowed_with_rounded_terms if getattr(plan, "winograd", 0) else allowance)(
            call, expected, dtype
        )
        excess = ((output.tensor.double() - expected).abs() / allowed).max().item()
        if not (excess <= 1 and torch.equal(output.tensor.float(), again.tensor.float())):
            faults[tuple(plan)] = round(excess, 2)
        elif not has_right_statistics(call, plan, output, expected):
            faults[tuple(plan)] = "statistics"
    assert not faults, f"{len(faults)} of {len(plans)} plans, with error over allowed: {faults}"


@pytest.mark.parametrize("case", CASES)
def test_kernel_matches_float64_and_repeats_its_bits(device, case):
    check_plans(device, CASES[case], allowed_error)


@pytest.mark.parametrize("case", WGMMA_CASES)
def test_attention_in_the_projections_epilogue_matches_float64(device, case):
    if not device.arch.wgmma:
        pytest.skip("only wgmma has it")
    check_plans(device, WGMMA_CASES[case], allowed_with_rounded_queries)


@pytest.mark.parametrize("case", CHAIN_CASES)
def test_a_chain_of_layers_strays_from_float64_no_more_than_its_parts(device, case):
    call, twin = make(CHAIN_CASES[case], device)
    if not call.plans(device.arch):
        pytest.skip("on this card it would be made in parts")
    for plan in plans_of(call, device):
        outputs = zip(
            *(call.run(device, plan) for _ in range(2)), call.run_vendor(), twin.run_vendor(), strict=True
        )
        for ours, again, in_parts, expected in outputs:
            assert ours.shape == expected.shape and torch.equal(ours, again)
            assert (ours - expected).norm() <= 1.02 * (in_parts - expected).norm(), plan
            assert (ours - expected).abs().max() <= 2 * (in_parts - expected).abs().max(), plan


@pytest.mark.parametrize("case", INT8_CASES)
def test_int8_kernel_matches_float64_on_the_same_integers(device, case):
    check_plans(device, INT8_CASES[case], allowed_error)


@pytest.mark.parametrize("case", QUANTISING_CASES)
def test_quantising_finds_each_scale_and_the_nearest_integers(device, case):
    call, twin = make(QUANTISING_CASES[case], device)
    expected = twin.run_vendor()
    for plan in plans_of(call, device):
        found, again = (call.run(device, plan) for _ in range(2))
        torch.testing.assert_close(found.scales.double(), expected.scales, rtol=3e-3, atol=0)
        wrong = (found.values.int() - expected.values).abs()
        # Only values near a tie may fall the other way: more after a norm, whose output is in fp16.
        assert wrong.max() <= 1 and wrong.float().mean() < (0.03 if call.norm else 1e-3), plan
        assert found.shape == expected.shape and torch.equal(found.values, again.values)


@pytest.mark.parametrize("case", ["rows-320", "cells-8"])
def test_quantising_keeps_an_overflow_visible(device, case):
    call, _ = make(QUANTISING_CASES[case], device)
    (call.parts[0].tensor if "cells" in case else call.x).view(-1)[70] = torch.nan
    scales = call.run(device, call.plans(device.arch)[0]).scales
    assert not scales[0].isfinite() and scales[1:].isfinite().all()


@pytest.mark.parametrize("case", INT8_ATTENTION_CASES)
def test_attention_in_int8_strays_as_its_emulation_does(device, case):
    call, twin = make(INT8_ATTENTION_CASES[case], device)
    if not call.plans(device.arch):
        pytest.skip("only mma.sync has it, and Turing for narrow heads")
    exact, emulated = replace(twin, int8=False).run_vendor(), twin.run_vendor()
    for plan in plans_of(call, device):
        assert (
            (call.run(device, plan) - emulated).norm() < 0.3 * (emulated - exact).norm() < 0.02 * exact.norm()
        )


def test_the_row_statistics_that_one_kernel_leaves_serve_the_next_with_a_large_mean(device):
    first, _ = make(linear(117, 64, 1280, sums=True), device)
    residual = Maker("cuda", device.dtype, device.dtype)(117, 1280, spread=0.1, mean=100)
    first = replace(first, epilogue=replace(first.epilogue, residual=residual))
    second, twin = make(CASES["linear-normalised-large-mean"], device)
    for plan in candidates(first, device.arch, standard_kernels(device.arch))[:6]:
        x = first.run(device, plan)
        second = replace(second, x=x.tensor, row_statistics=x.row_statistics)
        expected = replace(twin, x=x.tensor.double()).run_vendor().tensor
        output = second.run(device, second.plans(device.arch)[0]).tensor
        assert ((output - expected).abs() <= allowed_error(second, expected, device.dtype)).all(), plan
