"""No size or count compiles, and `sdfast tune` refines the choice among the standard kernels."""

import pytest
from cards import CARDS
from typer.testing import CliRunner

from sdfast import Engine
from sdfast.backends.cuda import tables
from sdfast.backends.cuda.arch import Arch
from sdfast.backends.cuda.chain import Chain
from sdfast.backends.cuda.planner import Planner
from sdfast.backends.cuda.prompt_attention import PromptAttention
from sdfast.cli.main import app
from tools.tune.census import Picture, census

# The kernels were not chosen for any of these.
PICTURES = [
    Picture("sd15", (584, 712), count=5, painted=True, tokens=154),
    Picture("sd15", (640, 448), guided=False, tiny_vae=True, painted=True),
    Picture("sdxl", (1344, 776), painted=True),
]


@pytest.mark.parametrize("picture", PICTURES, ids=lambda picture: "{}x{}".format(*picture.size))
def test_the_standard_kernels_serve_every_call_of_a_new_size(picture):
    calls = [call for call, _ in census(picture).values()]
    for arch in (Arch.of(CARDS["RTX 3070"]), Arch.of(CARDS["H100"])):
        kernels = tables.standard_kernels(arch)
        planner = Planner(arch, kernels, tables.read_table(tables.shipped_table(arch)), force=True)
        made = [
            call for call in calls if not isinstance(call, Chain | PromptAttention) or planner.takes(call)
        ]
        others = [call.key for call in made if call.launch(arch, planner.plan(call)).kernel not in kernels]
        assert len(calls) > 100 and not others


def test_tuning_is_refused_without_the_kernels():
    result = CliRunner().invoke(app, ["tune", "--model", "mini", "--device", "cpu"])
    assert result.exit_code and "only the CUDA kernels can be tuned" in str(result.exception) + result.output


@pytest.mark.gpu
def test_the_next_engine_takes_the_plans_that_tuning_measured(monkeypatch, tmp_path):
    monkeypatch.setattr(tables, "cache_folder", lambda: tmp_path)
    flags = ["--model", "mini", "--backend", "cuda-sm80", "--plans", "2", "--size", "64"]
    assert CliRunner().invoke(app, ["tune", *flags], catch_exceptions=False).exit_code == 0
    (path,) = (tmp_path / "tuned").iterdir()
    table = tables.read_table(path)
    assert len(table) > 20 and all(0 < timing.ours < 1e3 for timing in table.values())
    assert Engine.load("mini", backend="cuda-sm80").backend.planner._table == table
