"""Every plan of every kernel against float64, element by element."""

from dataclasses import replace

import pytest
import torch
from cases import CASES, Maker, exact_moments, exact_row_sums, linear

from sdfast.backends.cuda import moments, row_sums
from sdfast.backends.cuda.attention import Attention
from sdfast.backends.cuda.card import Card

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module", params=["hopper", "sm80"])
def card(request):
    card = Card(torch.device("cuda", 0), hopper=request.param == "hopper")
    if request.param == "hopper" and not card.hopper:
        pytest.skip("needs an H100 or H200")
    with card.current():
        yield card


@pytest.fixture(autouse=True)
def _poisoned_outputs():
    """In this mode `torch.empty` is full of NaN, so an element that a kernel skips cannot pass."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)


def allowed_error(call, expected, dtype):
    """One unit in the last place, and a share of the typical value where terms are rounded on the way."""
    rounds_terms = isinstance(call, Attention) or "upsample" in call.key
    # A large mean cancels in these, after float32 has rounded it.
    rounds_terms |= ("normalise" in call.key or "moments" in call.key) and call.x.float().mean() > 10
    typical = expected.square().mean().sqrt()
    return torch.finfo(dtype).eps * (expected.abs() + (4 if rounds_terms else 0.1) * typical)


def has_right_moments(output, expected):
    found, exact = moments.of(output).sum(1), exact_moments(expected).sum(1)
    return torch.allclose(found.double(), exact, rtol=2e-3, atol=0.5)


def has_right_row_sums(output, expected):
    found, exact = row_sums.of(output).sum(0), exact_row_sums(expected, 1)[0]
    return torch.allclose(found.double(), exact, rtol=1e-5, atol=1e-3 * expected.std().item())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=["fp16", "bf16"])
@pytest.mark.parametrize("case", CASES)
def test_kernel_matches_float64_and_repeats_its_bits(card, case, dtype):
    call = CASES[case](Maker("cuda", dtype, dtype))
    expected = CASES[case](Maker("cuda", dtype, torch.float64)).run_vendor()
    plans = call.plans(card)[: None if dtype == torch.float16 else 2]
    if case == "attention-512" and not card.hopper:
        pytest.skip("the vendor's kernel serves heads this wide")
    assert plans
    card.load(call.variant(card, plan) for plan in plans)
    allowed, faults = allowed_error(call, expected, dtype), {}
    for plan in plans:
        output = call.run(card, plan)
        assert output.shape == expected.shape
        excess = ((output - expected).abs() / allowed).max().item()
        if not (excess <= 1 and torch.equal(output, call.run(card, plan))):
            faults[tuple(plan)] = round(excess, 2)
        elif getattr(call, "leaves_moments", False) and not has_right_moments(output, expected):
            faults[tuple(plan)] = "moments"
        elif getattr(call, "leaves_row_sums", False) and not has_right_row_sums(output, expected):
            faults[tuple(plan)] = "row sums"
    assert not faults, f"{len(faults)} of {len(plans)} plans, with error over allowed: {faults}"


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=["fp16", "bf16"])
def test_the_row_sums_that_one_kernel_leaves_serve_the_next_with_a_large_mean(card, dtype):
    new = Maker("cuda", dtype, dtype)
    first = replace(linear(117, 64, 1280, sums=True)(new), residual=new(117, 1280, spread=0.1, mean=100))
    second, exact = (
        CASES["linear-normalised-large-mean"](Maker("cuda", dtype, wide)) for wide in (dtype, torch.float64)
    )
    for plan in first.plans(card)[:6]:
        second.x = first.run(card, plan)
        expected = replace(exact, x=second.x.double()).run_vendor()
        output = second.run(card, second.plans(card)[0])
        assert ((output - expected).abs() <= allowed_error(second, expected, dtype)).all(), plan
