import json
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from recording import TapeRecorder
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode
from typer.testing import CliRunner

from sdfast import Engine, Request, SdfastError
from sdfast.bench import peer, sides
from sdfast.bench.compare import distance
from sdfast.bench.jobs import JOBS, MAX_ROUNDS, fresh_requests
from sdfast.bench.report import Report
from sdfast.bench.work import job_work
from sdfast.cli.main import app
from sdfast.models import Model
from sdfast.models.pipeline import make_pipeline
from sdfast.models.random.weights import random_union

NOTICE = "These are random weights."


@pytest.fixture
def bench(tmp_path):
    config = tmp_path / "models.toml"
    config.write_text(f'[models.tiny]\nbase = "random:tiny"\nnotice = "{NOTICE}"')
    common = ["--config", config, "--model", "tiny", "--size", "64", "--steps", "2", "--rounds", "2"]
    return lambda *flags: CliRunner().invoke(app, ["bench", *map(str, [*common, *flags])])


def test_every_side_draws_stocks_picture_in_every_job(bench, tmp_path):
    run = bench("--jobs", "8-Images, headline", "--device", "cpu", "--json", tmp_path / "out.json")
    assert run.exit_code == 0, run.output
    one, eight = Report.read(tmp_path / "out.json").comparisons
    assert (one.job, eight.settings["count"]) == ("headline (changed)", 8)
    assert eight.flops == pytest.approx(8 * one.flops, rel=0.05)  # the prompt is encoded once
    for comparison in (one, eight):
        assert [m.side for m in comparison.measurements] == ["stock", "vendor", "pipe"]
        assert comparison.notices[0] == NOTICE
        for measurement in comparison.measurements[1:]:
            assert measurement.largest_difference <= 1 and len(measurement.rounds_ms) == 2
            assert list(measurement.stages_ms) == ["inputs", "prompt", "denoise", "decode"]
    assert run.stdout.count(NOTICE) == 2


@pytest.mark.parametrize("union", [False, True])
def test_the_side_pipe_draws_stocks_sdxl_picture(make_sdxl_pipe, scribble, loops, union):
    pipe = make_sdxl_pipe()
    if union:
        network = random_union("tiny-sdxl", "cpu", torch.float32, "cpu")
        pipe = make_pipeline(pipe.components | {"controlnet": network})
    model, request = Model(pipe), Request(scribble=scribble, size=32, steps=2, seed=1, negative_prompt="")
    request = request.with_defaults(model.defaults)
    with sides.open_side("pipe", model, None, False) as side:
        steps = []
        ours = side.generate(request, progress=lambda done, total: steps.append((done, total)))
        assert loops == (["theirs"] * 2 if union else ["ours"]) and steps == [(1, 2), (2, 2)]
        assert list(ours.timings) == ["inputs", "prompt", "denoise", "decode"] and all(ours.timings.values())
        with pytest.raises(SdfastError, match="a scribble alone"):
            side.generate(request.replace(image=scribble), progress=None)
    assert (
        distance(ours.images, Engine(model).generate(request, kernels=False).images)[0] <= 1
        and not ours.notices
    )
    assert "pipe" not in sides.default_sides(Engine(model), request.replace(image=scribble))


def test_the_compiled_peer_is_a_fused_copy_that_replays_graphs(bench, tmp_path, monkeypatch):
    compiled, graphs, tapes = [], TapeRecorder(), []
    monkeypatch.setattr(graphs, "tapes", SimpleNamespace(add=tapes.append))
    monkeypatch.setattr(peer, "recorder", SimpleNamespace(recorder_for=lambda streams: graphs))
    monkeypatch.setattr(torch, "compile", lambda function, **options: compiled.append(function) or function)
    # PyTorch's channels-last GroupNorm is less exact on a CPU, which would hide a fault of the peer's own.
    group_norm = torch.group_norm
    monkeypatch.setattr(torch, "group_norm", lambda x, *others: group_norm(x.contiguous(), *others))
    run = bench("--sides", "stock", "--compile", "--device", "cpu", "--json", tmp_path / "out.json")
    assert run.exit_code == 0, run.output
    assert Report.read(tmp_path / "out.json").comparisons[0].get("compile").largest_difference <= 1
    assert len(tapes) == 3  # the text encoder, all steps and the decoder, once for all rounds
    networks = [function.__self__ for function in compiled[1:]]
    assert {type(n).__name__ for n in networks} == {
        "ControlNetModel",
        "UNet2DConditionModel",
        "AutoencoderKL",
    }
    assert all(any("to_qkv" in name for name in network.state_dict()) for network in networks)


def test_fast_precision_adds_a_side_and_changes_no_other(bench, tmp_path):
    run = bench("--precision=Fast", "--sides=stock,vendor", "--device=cpu", "--json", tmp_path / "out.json")
    assert run.exit_code == 0 and "sdfast, fast precision" in run.stdout, run.output
    _, exact, fast = Report.read(tmp_path / "out.json").comparisons[0].measurements
    assert fast.side == "fast" and exact.largest_difference <= 1 < fast.largest_difference


def test_a_failing_side_costs_only_its_own_row(bench, tmp_path):
    run = bench("--sides", "sm80,stock,pipe", "--device", "cpu", "--json", tmp_path / "out.json")
    assert run.exit_code == 1 and "failed: sm80" in run.stderr
    stock, pipe, sm80 = json.loads((tmp_path / "out.json").read_text())["comparisons"][0]["measurements"]
    assert stock["median_ms"] > 0 and pipe["median_ms"] > 0
    assert sm80["median_ms"] is None and "not on an NVIDIA GPU" in sm80["error"]


def test_an_interrupted_run_keeps_the_sides_before(bench, tmp_path, monkeypatch):
    def interrupt(*arguments, **options):
        raise KeyboardInterrupt

    monkeypatch.setattr(sides, "_call_pipe", interrupt)
    assert bench("--sides", "stock,pipe", "--json", tmp_path / "out.json").exit_code == 130
    assert [m.side for m in Report.read(tmp_path / "out.json").comparisons[0].measurements] == ["stock"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--jobs", "headlines"], "no job 'headlines'"),
        (["--sides", ""], "no side ''"),
        (["--compile-jobs", "live"], "no job 'live' to run"),
        (["--guidance", "99"], "guidance should be from 0 to 30"),
        (["--json", "."], "it is a folder"),
    ],
)
def test_bad_flags_are_refused_before_loading(flags, message):
    run = CliRunner().invoke(app, ["bench", "--model", "nowhere", *flags])
    assert run.exit_code == 1 and message in run.stderr


@pytest.mark.parametrize(("job", "field"), [("repaint", "image"), ("reference", "reference")])
def test_no_two_rounds_share_a_painting(job, field):
    requests = fresh_requests(5, JOBS[job].settings | {"size": 64}, {})
    assert len({getattr(request, field).tobytes() for request in requests}) == 5


def test_no_two_rounds_share_a_prompt_or_a_scribble():
    requests = fresh_requests(MAX_ROUNDS + 1, {"size": "64x48", "count": 2}, {})
    assert len({r.prompt for r in requests}) == len({r.scribble.tobytes() for r in requests}) == len(requests)
    assert [r.seed for r in requests[:3]] == [0, 2, 4] and requests[0].scribble.size == (64, 48)


@pytest.mark.parametrize(("job", "steps"), [("headline", 1), ("headline", 3), ("repaint", 4)])
def test_flops_match_pytorchs_count_of_the_whole_job(make_pipe, job, steps):
    generate = partial(Engine(make_pipe()).generate, kernels=False)
    (request,) = fresh_requests(1, JOBS[job].settings | {"size": 32, "steps": steps}, {})
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        generate(request)
    assert job_work(generate, request).flops == counter.get_total_flops()


@pytest.mark.gpu
def test_on_a_gpu_every_side_has_its_own_memory_and_ours_a_share(bench, tmp_path):
    run = bench("--force-kernels", "--json", tmp_path / "out.json")
    assert run.exit_code == 0, run.output
    (comparison,) = Report.read(tmp_path / "out.json").comparisons
    assert all(0 < m.peak_memory_bytes < 1 << 30 for m in comparison.measurements)
    assert 0.5 < comparison.get("kernels").share_on_our_kernels <= 1
