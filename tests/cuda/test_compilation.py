"""Every kernel compiles for every supported card, within its registers and shared memory. Needs no GPU."""

import io
import os
import re
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
from cases import CASES, Maker

from sdfast import SdfastError
from sdfast.backends.cuda import compiler
from sdfast.backends.cuda.compiler import compile_variant

# These cases are compiled in every plan, and the others in their first.
EVERY_PLAN = (
    "linear-64",
    "linear-geglu",
    "conv-long-runs",
    *(f"attention-{head}" for head in (40, 80, 160, 512)),
)


def variants(hopper, thorough):
    card = SimpleNamespace(hopper=hopper, multiprocessors=132)
    for case, make in CASES.items():
        call = make(Maker("meta", torch.float16, torch.float16))
        for plan in call.plans(card)[: None if thorough and case in EVERY_PLAN else 1]:
            yield call.variant(card, plan)
    for case in {case.partition("-")[0]: case for case in CASES}.values():
        call = CASES[case](Maker("meta", torch.bfloat16, torch.bfloat16))
        yield call.variant(card, call.plans(card)[0])


@pytest.mark.parametrize("architecture", ["sm_80", "sm_86", "sm_89", "sm_90", "sm_90a", "sm_120"])
def test_kernels_compile_without_spills(architecture):
    def faults(variant):
        log = io.StringIO()
        compile_variant(variant, architecture, log)
        assert "bytes spill stores" in log.getvalue()
        return re.findall(r"[1-9]\d* bytes (?:spill stores|stack frame)|Performance Loss.*", log.getvalue())

    chosen = list(set(variants(architecture == "sm_90a", architecture in ("sm_86", "sm_90a"))))
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        found = dict(zip(chosen, pool.map(faults, chosen), strict=True))
    assert {variant: faults for variant, faults in found.items() if faults} == {}


def test_a_missing_compiler_is_named(monkeypatch):
    monkeypatch.setattr(compiler, "Program", Mock(side_effect=compiler.DynamicLibNotFoundError))
    with pytest.raises(SdfastError, match="pip install nvidia-cuda-nvrtc"):
        compile_variant(next(variants(False, False)), "sm_86")
