"""`sdfast bench conv` and `sdfast bench vit`."""

import json

import pytest
from typer.testing import CliRunner

from sdfast.bench.conv import SHAPES
from sdfast.bench.placements import MODELS, Rates, predict
from sdfast.cli.main import app

FAST = dict.fromkeys(Rates.model_fields, 1e12)


@pytest.fixture
def bench(tmp_path):
    def run(*arguments):
        path = tmp_path / "report.json"
        result = CliRunner().invoke(app, ["bench", *arguments, f"--json={path}"])
        return result, json.loads(path.read_text()) if path.exists() else None

    return run


def flags(rates):
    return [f"--{name.replace('_', '-')}={rate}" for name, rate in rates.items()]


def test_conv_times_each_method_on_each_backend(opencl, bench):
    run, report = bench("conv", "--match=224,224,3,1", "--dtype=fp32", "--rounds=1")
    assert run.exit_code == 0, run.output
    assert list(report["absent"]) == ["cuda"] and "cuda is left out" in run.stdout
    ours, plain = report["tables"]
    (row,), methods = ours["rows"], ours["rows"][0]["methods"]
    assert (ours["device"], plain["backend"], row["flops"]) == (opencl.name, "torch", 2 * 222**2 * 27 * 8)
    assert list(methods) == ["direct", "im2col", "vendor"] and all(m["us"] > 0 for m in methods.values())
    assert (methods["direct"]["scratch_bytes"], methods["im2col"]["scratch_bytes"]) == (0, 222**2 * 28 * 4)
    speed_up = methods["im2col"]["us"] / methods["direct"]["us"]
    assert ours["direct_over_im2col"] == {"llama.cpp": pytest.approx(speed_up)}


def test_conv_fails_on_a_wrong_result(opencl, bench, monkeypatch):
    download = opencl.download
    monkeypatch.setattr(opencl, "download", lambda array: download(array) * 1.01)
    run, _ = bench("conv", "--match=19,19,4", "--backend=opencl", "--rounds=1")
    assert run.exit_code == 1 and "off the vendor's result by 1.0e-02" in run.stderr


def test_the_largest_shape_is_a_product_of_4096_cubed():
    first = SHAPES["llama.cpp"][0]
    assert (first.name, first.flops) == ("19,19,256,16 * 4,4,256,4096", 2 * 4096**3)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["conv", "--match=nothing"], "no shape's group or name has 'nothing'"),
        (["conv", "--backend=metal"], "unknown backend 'metal'"),
        (["conv", "--backend=torch", "--dtype=mixed"], "only the OpenCL kernels take"),
        (["vit", "--link-read=0"], "0 is not a positive number"),
        (["vit", "--link-read=nan"], "nan is not a positive number"),
    ],
)
def test_bad_flags(bench, arguments, message):
    run, report = bench(*arguments)
    assert run.exit_code and message in run.stderr and report is None


def test_vit_times_three_placements_that_agree_with_stock(opencl, bench):
    run, report = bench("vit", "--size=small", "--rounds=1", *flags({"host_compute": 50, "host_memory": 9}))
    assert run.exit_code == 0, run.output
    assert report["rates"]["host_compute"] == 50 and all(rate > 0 for rate in report["rates"].values())
    assert [row["placement"] for row in report["placements"]] == ["cpu", "hybrid", "device"]
    for row in report["placements"]:
        assert list(row["measured_ms"]) == list(row["predicted_ms"]) and row["error"] < 1e-5


def test_the_hybrid_sends_each_projection_before_it_computes_the_next(opencl, bench, monkeypatch):
    import torch

    order = []
    for owner, name in [(torch, "addmm"), (opencl, "upload"), (opencl, "download")]:
        original = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *a, n=name, f=original, **k: order.append(n) or f(*a, **k))
    bench("vit", "--size=small", "--rounds=1", *flags(FAST))
    assert order[:7] == ["addmm", "upload"] * 3 + ["download"]


def test_given_rates_need_no_device(bench, monkeypatch):
    monkeypatch.setenv("PYOPENCL_CTX", "no such device")
    run, report = bench("vit", "--rounds=0", *flags(FAST))
    assert run.exit_code == 0 and "measured" not in run.stdout
    assert len(report["placements"]) == 6 and report["opencl_device"] is None


@pytest.mark.parametrize(
    ("placement", "slow", "amount"),
    [
        ("cpu", "host_compute", 35.1e9),  # ViT-B/16 is known to take 17.6 billion multiply-adds
        ("device", "device_compute", 35.1e9),
        ("hybrid", "device_compute", 12 * 4 * 197**2 * 768),
        ("hybrid", "link_write", 12 * 3 * 197 * 768 * 4),
        ("hybrid", "link_read", 12 * 197 * 768 * 4),
        ("device", "link_read", (12 * (3 + 1 + 1 + 4 + 1) * 197 + 196) * 768 * 4),
    ],
)
def test_the_roofline_follows_the_one_slow_resource(placement, slow, amount):
    stages = predict(MODELS["base"], placement, Rates(**FAST | {slow: 1}))
    assert sum(stages.values()) == pytest.approx(amount / 1e6, rel=2e-3)


def test_the_roofline_hides_two_of_the_hybrids_three_uploads():
    quick, slow = (
        sum(
            predict(
                MODELS["base"], "hybrid", Rates(**FAST | {"host_compute": 1, "link_write": link})
            ).values()
        )
        for link in (1e12, 1)
    )
    assert slow - quick == pytest.approx(12 * 197 * 768 * 4 / 1e6)
