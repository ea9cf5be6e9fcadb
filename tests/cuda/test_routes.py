"""Which kernel serves which call, on a mock card."""

import pytest
import torch
from cards import CARDS
from cases import Maker, chain, conv
from packing import pack

from sdfast import Engine, Request, SdfastError, backends
from sdfast.backends.cuda import CudaBackend, tables
from sdfast.backends.cuda.arch import Arch
from sdfast.backends.cuda.device import Device
from sdfast.backends.cuda.gemm import Gemm
from sdfast.backends.cuda.planner import candidates
from sdfast.backends.operands import Epilogue, Linear
from sdfast.backends.pytorch import TorchBackend
from sdfast.errors import KernelError

new = Maker("meta", torch.float16, torch.float16)
PRODUCER, CONSUMER = "linear 256 64>64 row-statistics", "linear 256 64>64 normalise"


def backend(**options):
    return CudaBackend(torch.device("meta"), torch.float16, **options)


def tune(ops, lines):
    path = tables.tuned_table(ops.device.arch, ops.device.name)
    path.parent.mkdir()
    path.write_text(lines)


def timing(ops, key, ours, vendor, rank=0):
    plan = Gemm(new(256, 64), ops.pack(Linear(new(64, 64)))).plans(ops.device.arch)[rank]
    return tables.Timing(key, list(plan), ours, vendor)


@pytest.mark.parametrize(
    ("ours", "vendor", "expected"),
    [
        (9, 8, {PRODUCER: "gemm_sm80", CONSUMER: "vendor (faster)"}),
        (7, 8, {PRODUCER: "gemm_sm80", CONSUMER: "gemm_sm80"}),
        (11, 8, {PRODUCER: "vendor (faster)", CONSUMER: None}),
    ],
)
def test_a_layer_norm_is_fused_only_behind_our_kernel(mock, ours, vendor, expected):
    ops = backend()
    tune(ops, tables.format_table({key: timing(ops, key, ours, vendor) for key in expected}))
    ops = backend()
    x = ops.linear(new(256, 64), ops.pack(Linear(new(64, 64))), Epilogue(statistics="rows"))
    ops.linear(x.tensor, ops.pack(Linear(new(64, 64)).after(new.norm(64))), row_statistics=x.row_statistics)
    routes = ops.routes()
    assert {key: routes.get(key) for key in expected} == expected
    assert ("layer_norm 256 64" in routes) == (ours > vendor)


def test_tuning_refines_the_rule_until_the_kernels_change(mock, monkeypatch):
    def plan():
        ops = backend()
        return list(ops.planner.plan(Gemm(new(256, 64), ops.pack(Linear(new(64, 64))))))

    by_rule, tuned = plan(), timing(backend(), "linear 256 64>64", 1, 2, rank=-1)
    tune(backend(), '["cut short", [1\n["linear 256 64>64", 7, null]\n' + tables.format_table({"": tuned}))
    assert plan() == tuned.plan != by_rule
    monkeypatch.setattr(tables, "sources_digest", lambda: "edited")
    assert plan() == by_rule


def test_the_real_run_needs_no_kernel_that_precompiling_did_not_order(make_pipe, mock):
    cpu = Maker("cpu", torch.float16, torch.float16)
    ops = CudaBackend(torch.device("cpu"), torch.float16)
    unet = pack(make_pipe("cpu", torch.float16).unet, ops)
    inputs = cpu(2, 32, 32, 4), cpu(1, 128), cpu(2, 77, 32), []

    unet.forward(ops.precompiling(), *inputs)
    assert len(set(mock.ordered)) > 10 and not mock.driver.cuLaunchKernelEx.called
    ops.wait_for_kernels()
    loaded = mock.driver.cuModuleLoadData.call_count
    unet.forward(ops, *inputs)
    assert mock.driver.cuModuleLoadData.call_count == loaded == len(set(mock.ordered))
    assert mock.driver.cuLaunchKernelEx.call_count >= len(ops.routes()) > 10


@pytest.mark.parametrize(
    ("card", "kinds"),
    [
        ("T4", {"conv2d"}),
        ("A100", {"conv2d"}),
        ("RTX 3070", {"conv2d", "linear", "attention"}),
        ("H100", {"conv2d"}),
    ],
)
def test_fast_precision_rounds_narrow_layers_only_on_a_card_that_gains_most(make_pipe, mock, card, kinds):
    mock.properties, cpu = CARDS[card], Maker("cpu", torch.float16, torch.float16)
    ops = CudaBackend(torch.device("cpu"), torch.float16, force=True)
    unet = pack(make_pipe("cpu", torch.float16).unet, ops, "fast")
    unet.forward(ops, cpu(2, 32, 32, 4), cpu(1, 128), cpu(2, 77, 32), [])
    assert {key.split()[0] for key in ops.routes() if key.endswith("int8")} == kinds
    assert not any(route.startswith("vendor") for key, route in ops.routes().items() if "int8" in key)


@pytest.mark.parametrize(("card", "winograd"), [("RTX 3070", True), ("A100", False), ("T4", False)])
def test_on_mma_sync_only_a_geforce_takes_winograd_and_any_size_takes_halo_tiles(card, winograd):
    arch = Arch.of(CARDS[card])
    call = conv((2, 64, 85, 320), 320, extras="shift statistics")(Maker("meta", torch.float16, torch.float16))
    assert any(plan.halo for plan in call.plans(arch))
    assert candidates(call, arch, tables.standard_kernels(arch))[0].winograd == winograd


@pytest.mark.parametrize(
    ("images", "dtype", "winograd"),
    [(4, torch.float16, True), (2, torch.float16, False), (4, torch.bfloat16, False)],
)
def test_on_wgmma_winograd_needs_fp16_and_enough_tiles_to_fill_the_gpu(images, dtype, winograd):
    arch = Arch.of(CARDS["H100"])
    call = conv((images, 64, 64, 640), 320, extras="shift statistics")(Maker("meta", dtype, dtype))
    plan = candidates(call, arch, tables.standard_kernels(arch))[0]
    assert (call.launch(arch, plan).kernel.name == "winograd_sm90") == winograd


@pytest.mark.parametrize("card", ["H100", "RTX 3070"])
def test_in_bf16_no_kernel_is_ordered_that_cannot_compile(mock, monkeypatch, card):
    mock.properties, ordered = CARDS[card], {}
    monkeypatch.setattr(
        Device, "order", lambda device, kernels, urgent: ordered.update({device.dtype: set(kernels)})
    )
    for dtype in (torch.float16, torch.bfloat16):
        CudaBackend(torch.device("cpu"), dtype)
    left_out = ordered[torch.float16] - ordered[torch.bfloat16]
    assert left_out and left_out == {k for k in ordered[torch.float16] if "winograd" in repr(k).lower()}


@pytest.mark.parametrize(
    ("name", "dtype", "obstacle"),
    [
        ("Tesla T4", torch.float16, None),
        ("NVIDIA GeForce RTX 2060", torch.float16, None),
        ("Tesla T4", torch.bfloat16, "Tesla T4 has no bfloat16"),
        ("NVIDIA GeForce GTX 1660", torch.float16, "NVIDIA GeForce GTX 1660 has no tensor cores"),
        ("NVIDIA T1000", torch.float16, "NVIDIA T1000 has no tensor cores"),
    ],
)
def test_turing_gets_the_kernels_if_it_has_tensor_cores(monkeypatch, name, dtype, obstacle):
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (7, 5))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: name)
    assert backends.why_no_kernels(torch.device("cuda"), dtype) == obstacle


@pytest.mark.parametrize(
    ("card", "side", "prompts", "keys", "fused"),
    [
        ("H100", 16, 2, 77, True),
        ("H100", 15, 2, 77, False),  # a tile would span two images
        ("H100", 16, 4, 77, False),  # two prompts share each image's queries
        ("H100", 16, 2, 154, False),
        ("RTX 4090", 16, 2, 77, False),
    ],
)
def test_attention_to_a_prompt_is_one_kernel_or_two_of_ours(mock, card, side, prompts, keys, fused):
    mock.properties = CARDS[card]
    ops = backend()
    layer, x, key = (
        Linear(new(320, 320)).after(new.norm(320)),
        new(2, side, side, 320),
        new(prompts, keys, 320),
    )
    attended = ops.prompt_attention(x, ops.pack(layer), key, key, 8, new.floats(1, 2 * side**2, 2))
    assert attended.shape == (prompts, side, side, 320)
    kernels = [route.partition("_")[0] for route in ops.routes().values()]
    assert kernels == (["gemm"] if fused else ["gemm", "attention"])


@pytest.mark.parametrize(
    ("card", "changes", "fused"),
    [
        ("H100", {}, True),
        ("H100", {"image": (3, 5, 7), "prompts": 6}, True),
        ("RTX 4090", {}, True),
        ("RTX 3070", {}, False),  # its multiprocessors would take three turns
        ("H100", {"keys": 154}, False),
        ("H100", {"heads": 5}, False),
        ("H100", {"channels": 640}, False),
    ],
)
def test_a_chain_of_layers_is_one_kernel_or_several_of_ours(mock, card, changes, fused):
    mock.properties = CARDS[card]
    ops, call = backend(), chain(**{"image": (2, 64, 64), "heads": 8} | changes)(new)
    outputs = ops.chain(call.x, call.first, call.last, call.residual, call.attending)
    assert [x.shape for x in outputs] == [x.shape for x in call.run_vendor()]
    kernels = {route.partition("_")[0] for route in ops.routes().values()}
    assert kernels == {"chain"} if fused else kernels <= {"gemm", "attention"}


class Broken(TorchBackend):
    name = "cuda"

    def attention(self, *arguments):
        raise KernelError("the driver reports CUDA_ERROR_INVALID_IMAGE")


def test_kernels_that_cannot_run_give_way_with_a_notice_unless_they_were_asked_for(
    make_pipe, scribble, monkeypatch
):
    monkeypatch.setattr(
        backends, "create_backend", lambda name, *rest: TorchBackend() if name == "torch" else Broken()
    )
    request = Request(scribble=scribble, size=16, steps=1, seed=1)
    engine = Engine(make_pipe())
    result = engine.generate(request)
    assert result.notices == [
        "PyTorch's operations stand in, because the CUDA kernels cannot run: "
        "the driver reports CUDA_ERROR_INVALID_IMAGE"
    ]
    assert engine.backend.name == "torch" and result.images == Engine(make_pipe()).generate(request).images
    with pytest.raises(SdfastError, match="the CUDA kernels cannot run"):
        Engine(make_pipe(), backend="cuda").generate(request)
