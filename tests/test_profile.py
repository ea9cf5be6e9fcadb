import gzip
import json
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import pytest
import torch
from PIL import Image
from typer.testing import CliRunner

from sdfast import Engine, Request
from sdfast.backends.operands import Epilogue, Linear
from sdfast.backends.pytorch import TorchBackend
from sdfast.bench import profile
from sdfast.bench.work import Work, counting
from sdfast.cli.main import app


@pytest.fixture
def sdfast(tiny_model):
    common = ["--model", tiny_model, "--size=64", "--steps=2"]
    return lambda *words: CliRunner().invoke(app, list(map(str, [*words, *common])))


def test_profile_writes_blocks_kernels_plot_and_traces(sdfast, tmp_path):
    run = sdfast("profile", "-o", tmp_path / "new")
    assert run.exit_code == 0, run.output
    saved = json.loads((tmp_path / "new/profile.json").read_text())
    blocks = {block["name"]: block for block in saved["blocks"]}
    assert {"unet.down.1.transformer", "controlnet.steer", "unet.head", "vae.middle.1.attention"} < set(
        blocks
    )
    assert blocks["vae.head"]["flops"] == 2 * 64 * 64 * 3 * 9 * 32
    assert all(block["microseconds"] > 0 for block in blocks.values()) and saved["kernels"]
    assert Image.open(tmp_path / "new/roofline.png").width > 600
    trace = json.loads(gzip.decompress((tmp_path / "new/blocks.trace.json.gz").read_bytes()))
    assert set(blocks) < {event.get("name") for event in trace["traceEvents"]}
    assert trace["model"][0] == "tiny"


@pytest.mark.parametrize(("name", "attentions"), [("unet.down.1.transformer", 2), ("model", 21)])
def test_only_the_chosen_part_runs_under_the_profiler(make_pipe, scribble, monkeypatch, name, attentions):
    calls, seen, attention = [], [], TorchBackend.attention
    monkeypatch.setattr(
        TorchBackend, "attention", lambda *arguments: calls.append(1) or attention(*arguments)
    )

    @contextmanager
    def profiled(engine):
        calls.clear()
        yield
        seen.append(len(calls))

    monkeypatch.setattr(profile, "_profiled", profiled)
    profile.run_for_nsight(Engine(make_pipe()), Request(scribble=scribble, size=32), name)
    assert seen == [attentions]


def test_an_unknown_block_lists_the_known_ones(sdfast):
    run = sdfast("profile", "--only", "unet.nowhere")
    assert run.exit_code == 1 and "unet.down.0.resnet" in run.stderr


def test_work_on_the_vendors_kernels_is_counted_once_and_not_as_ours():
    observers = []
    planner = SimpleNamespace(plan=lambda call: call.plan)
    backend = SimpleNamespace(
        observed=lambda observer: nullcontext(observers.append(observer)), planner=planner
    )
    with counting(backend) as counter:
        observers[0](SimpleNamespace(plan=(1,), flops=1000, bytes_moved=10))
        observers[0](SimpleNamespace(plan=None, flops=48, bytes_moved=104))
        TorchBackend().linear(torch.ones(2, 3), Linear(torch.ones(4, 3)))
    assert counter.total == Work(flops=1048, our_flops=1000, bytes_moved=114)


def test_a_job_from_a_painting_still_has_a_step_to_time(tiny_model):
    ops = pytest.importorskip("sdfast.bench.ops")
    engine = Engine.load(tiny_model, device="cpu", backend="torch")
    conv2d = engine.backend.conv2d

    @contextmanager
    def observed(observer):
        def shown(*args, **kwargs):
            observer(SimpleNamespace(shape="conv2d"))
            return conv2d(*args, **kwargs)

        engine.backend.conv2d = shown
        yield

    engine.backend.observed = observed
    _, counts = ops._record(engine, Request(image=Image.new("RGB", (64, 64), "red"), size=64, denoise=0.5))
    assert counts["step", "conv2d"] and counts["decoder", "conv2d"]


def test_the_bare_product_leaves_out_bias_and_epilogue():
    ops = pytest.importorskip("sdfast.bench.ops")
    x, layer = torch.randn(2, 3), Linear(torch.randn(4, 3), torch.randn(4))
    with ops._Products() as seen:
        TorchBackend().linear(x, layer, Epilogue(residual=torch.randn(2, 4)))
    (product,) = seen.products
    torch.testing.assert_close(product(), x @ layer.weight.T)


def test_sums_weigh_by_calls_and_charge_uncovered_shapes_at_the_vendors_time():
    ops = pytest.importorskip("sdfast.bench.ops")

    def shape(key, calls, **times):
        return ops.Shape(part="step", key=key, calls=calls, flops=0, bytes_moved=1, served_by="", **times)

    shapes = [shape("group_norm a", 3, ours_us=2, vendor_us=5), shape("layer_norm b", 2, vendor_us=7)]
    (norms,) = ops.OpsReport.model_construct(shapes=[*shapes, shape("linear c", 1, error="failed")]).sums
    assert (norms.group, norms.calls, norms.ours_us, norms.vendor_us) == ("norms", 5, 20, 29)


def test_bench_ops_says_what_it_needs(sdfast):
    run = sdfast("bench", "ops", "--device=cpu")
    assert run.exit_code == 1 and "times the CUDA kernels, but the model is on cpu" in run.stderr
    assert "put the flags after `ops`" in sdfast("bench", "--rounds=2", "ops").stderr


@pytest.mark.gpu
def test_bench_ops_times_both_sides_of_every_shape(sdfast, tmp_path):
    run = sdfast("bench", "ops", "--force-kernels", "--json", tmp_path / "ops.json")
    assert run.exit_code == 0, run.output
    sums = {(s["part"], s["group"]): s for s in json.loads((tmp_path / "ops.json").read_text())["sums"]}
    for part in ("step", "decoder"):
        assert 0 < sums[part, "convolutions"]["bare_us"] <= sums[part, "convolutions"]["vendor_us"]
        assert all(sums[part, group]["ours_us"] > 0 for group in ("linears", "attention", "norms"))
