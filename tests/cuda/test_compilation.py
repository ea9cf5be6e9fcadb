"""Each case's kernel compiles for every supported card, within its registers and shared memory. No GPU."""

import io
import os
import re
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import pytest
import torch
from cards import CARDS
from cases import CASES, CHAIN_CASES, INT8_ATTENTION_CASES, INT8_CASES, QUANTISING_CASES, WGMMA_CASES, Maker

from sdfast import SdfastError
from sdfast.backends.cuda import compiler
from sdfast.backends.cuda.arch import Arch
from sdfast.backends.cuda.compiler import Build, Compilers
from sdfast.backends.cuda.planner import candidates
from sdfast.backends.cuda.sources import Kernel
from sdfast.backends.cuda.tables import standard_kernels

# The most shared memory that one block may have, from the CUDA programming guide.
BLOCK_LIMITS = {
    "T4": 64 << 10,
    "A100": 163 << 10,
    "RTX 3070": 99 << 10,
    "RTX 4090": 99 << 10,
    "H100": 227 << 10,
    "RTX 5060": 99 << 10,
}
MOST_SPILLED_BYTES = 16  # the widest mma.sync tiles take all 255 registers, and win all the same
MOST_SPILLED_IN_INT8 = 160  # as do wgmma's ping-pong tiles, with their scales
# These cards take the RTX 3070's kernels, so a share of them shows that their targets compile too.
LIKE_THE_3070 = ("A100", "RTX 4090", "RTX 5060")
SAMPLER = Build(Kernel.of("sampler_step", THREADS=128), Arch("sm_86", 46))


def launches(arch):
    fast = INT8_CASES | QUANTISING_CASES | INT8_ATTENTION_CASES
    for make in (*CASES.values(), *WGMMA_CASES.values(), *CHAIN_CASES.values(), *fast.values()):
        call = make(Maker("meta", torch.float16, torch.float16))
        for plan in candidates(call, arch, standard_kernels(arch))[:1]:
            yield call.launch(arch, plan)


@pytest.mark.parametrize("card", CARDS)
def test_kernels_compile_and_fit_a_blocks_registers_and_shared_memory(card):
    arch = Arch.of(CARDS[card])

    def faults(launch):
        log = io.StringIO()
        Build(launch.kernel, arch).compile(log)
        report = log.getvalue()
        spilled = max(map(int, re.findall(r"(\d+) bytes (?:spill stores|stack frame)", report)))
        shared = launch.shared_bytes + max(map(int, re.findall(r"(\d+) bytes smem", report)), default=0)
        registers = launch.threads * max(map(int, re.findall(r"Used (\d+) registers", report)))
        constants = dict(launch.kernel.constants)
        allowed = (
            MOST_SPILLED_IN_INT8
            if constants.get("INT8") and constants.get("PING_PONG")
            else MOST_SPILLED_BYTES
        )
        return (
            re.findall("Performance Loss.*", report)
            + [f"{spilled} bytes spilled"] * (spilled > allowed)
            + [f"{shared} bytes"] * (shared > BLOCK_LIMITS[card])
            + [f"{registers} registers"] * (registers > 1 << 16)
        )

    chosen = {launch.kernel: launch for launch in launches(arch)}
    if card in LIKE_THE_3070:
        chosen = dict(list(chosen.items())[LIKE_THE_3070.index(card) :: 6])
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        found = dict(zip(chosen, pool.map(faults, chosen.values()), strict=True))
    assert {kernel: faults for kernel, faults in found.items() if faults} == {}


def test_a_missing_compiler_is_named(monkeypatch, tmp_path):
    monkeypatch.setenv("SDFAST_CACHE", str(tmp_path))
    monkeypatch.setattr(compiler, "Program", Mock(side_effect=compiler.DynamicLibNotFoundError))
    with pytest.raises(SdfastError, match="pip install nvidia-cuda-nvrtc"):
        Compilers(1).order(SAMPLER).result()


@pytest.mark.parametrize(
    "damage", [lambda data: b"", lambda data: data[:99], lambda data: data[:99] + b"?" + data[100:]]
)
def test_a_damaged_cache_costs_one_recompile(monkeypatch, tmp_path, damage):
    monkeypatch.setenv("SDFAST_CACHE", str(tmp_path))
    monkeypatch.setattr(compiler, "Program", program := Mock(wraps=compiler.Program))
    cubin = SAMPLER.cubin()
    (file,) = (path for path in tmp_path.rglob("*") if path.is_file())
    file.write_bytes(damage(file.read_bytes()))
    assert SAMPLER.cubin() == SAMPLER.cubin() == cubin and program.call_count == 2


@pytest.mark.parametrize("fault", ["no folder", "full"])
def test_a_cache_that_cannot_be_written_is_done_without(monkeypatch, tmp_path, fault):
    (tmp_path / "no folder").touch()
    monkeypatch.setenv("SDFAST_CACHE", str(tmp_path / fault))
    monkeypatch.setattr(os, "fsync", Mock(side_effect=OSError(28, "No space left on device")))
    assert SAMPLER.cubin().startswith(b"\x7fELF")
