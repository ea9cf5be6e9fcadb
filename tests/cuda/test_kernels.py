"""Every plan of every kernel against float64, element by element."""

from dataclasses import replace

import pytest
import torch
from cases import (
    CASES,
    FP8_CASES,
    HALF_SUM_CASES,
    WGMMA_CASES,
    Maker,
    exact_group_statistics,
    exact_row_statistics,
    linear,
)

from sdfast.backends.cuda.attention import Attention
from sdfast.backends.cuda.device import Device
from sdfast.backends.cuda.driver import current
from sdfast.backends.cuda.gemm import Gemm
from sdfast.backends.cuda.planner import candidates
from sdfast.backends.cuda.tables import standard_kernels
from sdfast.backends.operands import FP8, Activation

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module", params=["wgmma", "mma.sync"])
def path(request):
    return request.param


@pytest.fixture(scope="module", params=[torch.float16, torch.bfloat16], ids=["fp16", "bf16"])
def device(request, path):
    device = Device(torch.device("cuda", 0), request.param, wgmma=path == "wgmma")
    if device.arch.path != path:
        pytest.skip("needs an H100 or H200")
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


def allowed_with_rounded_queries(call, expected, dtype):
    """Their rounding, and that of the folded weights, goes through the exponential."""
    return torch.finfo(dtype).eps * (expected.abs() + 16 * expected.square().mean().sqrt())


def allowed_in_fast_precision(call, expected, dtype):
    """Tensor cores keep about 14 bits of a sum of FP8 products, and fp16 sums keep 11, at every step."""
    typical = expected.square().mean().sqrt() * (2 if "geglu" in call.key else 1)
    depth = call.layer.weight[0].numel() if isinstance(call, Gemm) else 1
    depth = min(depth, 256) if "half-sums" in call.key else depth
    return (torch.finfo(dtype).eps + 2**-11 * depth**0.5) * expected.abs() + 2**-11 * (
        depth**0.5 + 8
    ) * typical


def has_right_statistics(call, output, expected):
    if "fp8" in call.key or "half-sums" in call.key:  # they are those of the kernel's own sums
        expected = output.tensor.double()
        found = [each for each in (output.group_statistics, output.row_statistics) if each is not None]
        squares = [each[..., 1].double().sum() / expected.square().sum() for each in found]
        return len(found) == ("statistics" in call.key) and all(abs(ratio - 1) < 1e-3 for ratio in squares)
    if "group-statistics" in call.key:
        found, exact = output.group_statistics.sum(1), exact_group_statistics(expected).sum(1)
        return torch.allclose(found.double(), exact, rtol=2e-3, atol=0.5)
    if "row-statistics" in call.key:
        found, exact = output.row_statistics.sum(0), exact_row_statistics(expected, 1)[0]
        return torch.allclose(found.double(), exact, rtol=1e-5, atol=1e-3 * expected.std().item())
    return True


def check_plans(device, case, allowance):
    """Each plan that the planner could choose. bf16 differs only in its conversions, so two will do."""
    call, twin = make(case, device)
    exact = as_activation(twin.run_vendor()).tensor
    expected, dtype = exact.double(), FP8 if exact.dtype == FP8 else device.dtype
    plans = candidates(call, device.arch, standard_kernels(device.arch))
    plans = plans[: None if device.dtype == torch.float16 else 2]
    assert plans
    device.order(call.launch(device.arch, plan).kernel for plan in plans)
    allowed, faults = allowance(call, expected, dtype), {}
    for plan in plans:
        output, again = (as_activation(call.run(device, plan)) for _ in range(2))
        assert (output.tensor.shape, output.tensor.dtype) == (expected.shape, dtype)
        excess = ((output.tensor.double() - expected).abs() / allowed).max().item()
        if not (excess <= 1 and torch.equal(output.tensor.float(), again.tensor.float())):
            faults[tuple(plan)] = round(excess, 2)
        elif not has_right_statistics(call, output, expected):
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


@pytest.mark.parametrize("case", FP8_CASES)
def test_fp8_kernel_matches_float64_on_the_same_rounded_operands(device, case):
    if not device.arch.fp8:
        pytest.skip("needs a card with FP8")
    check_plans(device, FP8_CASES[case], allowed_in_fast_precision)


@pytest.mark.parametrize("case", HALF_SUM_CASES)
def test_sums_in_fp16_stay_near_float64(device, case):
    if device.arch.wgmma or device.dtype != torch.float16:
        pytest.skip("only mma.sync has them, in fp16")
    check_plans(device, HALF_SUM_CASES[case], allowed_in_fast_precision)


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
