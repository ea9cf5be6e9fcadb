"""The OpenCL kernels against float64, element by element."""

from itertools import product
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

from sdfast.backends.operands import Conv, Epilogue, Linear, Norm
from sdfast.backends.pytorch import TorchBackend
from sdfast.errors import SdfastError

pytest.importorskip("pyopencl")

from sdfast.backends.opencl import conv
from sdfast.backends.opencl.backend import OpenCLBackend

# The activations' type, and the one that the weights' values fit.
PRECISIONS = {
    "fp32": (torch.float32, torch.float32),
    "fp16": (torch.float16, torch.float16),
    "mixed": (torch.float32, torch.float16),
}


class Maker:
    """Seeded tensors of `dtype`, with the same values whatever that is."""

    def __init__(self, precision, dtype):
        self.activations, self.weights = PRECISIONS[precision]
        self.dtype, self.generator = dtype, torch.Generator().manual_seed(0)

    def __call__(self, *shape, spread=1.0, rounding=None):
        values = torch.randn(shape, generator=self.generator) * spread
        return values.to(rounding or self.activations).to(self.dtype)

    def weight(self, outputs, *inputs):
        return self(outputs, *inputs, spread=torch.Size(inputs).numel() ** -0.5, rounding=self.weights)


def convolution(image, outputs, taps=(3, 3), stride=(1, 1), padding=(1, 1), spread=1.0, **options):
    def run(ops, new):
        layer = Conv(new.weight(outputs, *taps, image[-1]), new(outputs), stride, padding, **options)
        return ops.conv2d(new(*image, spread=spread), ops.pack(layer)).tensor

    return run


def whole_epilogue(outputs, shifts):
    def run(ops, new):
        layer = Conv(
            new.weight(outputs, 3, 3, 12), new(outputs), padding=(1, 1), bypass=new.weight(outputs, 28)
        )
        epilogue = Epilogue(
            bypass=(new(4, 5, 7, 8), new(4, 5, 7, 20)),
            shift=new(shifts, 3 * outputs)[:, outputs : 2 * outputs],
            silu=True,
            scale=new(4).to(torch.promote_types(new.dtype, torch.float32)),
            residual=new(2, 5, 7, outputs),
            relu=True,
        )
        return ops.conv2d(new(4, 5, 7, 12), ops.pack(layer), epilogue).tensor

    return run


def linear(rows, inputs, outputs, geglu=False):
    def run(ops, new):
        layer = Linear(new.weight(outputs * (1 + geglu), inputs), new(outputs * (1 + geglu)), geglu)
        return ops.linear(
            new(2, rows, inputs), ops.pack(layer), Epilogue(residual=new(2, rows, outputs))
        ).tensor

    return run


def attention(batch, heads, queries, keys, head, spread=1.5, query_batch=None):
    def run(ops, new):
        query, key, value = new(batch, max(queries, keys), 3 * heads * head, spread=spread).chunk(3, dim=-1)
        return ops.attention(query[:query_batch, :queries], key[:, :keys], value[:, :keys], heads)

    return run


CONVOLUTIONS = {
    "unet": convolution((2, 8, 8, 320), 320),
    "down": convolution((2, 17, 25, 32), 32, stride=(2, 2)),
    "up": convolution((3, 5, 7, 64), 40, upsample=True),
    "hint": convolution((1, 26, 18, 3), 16),
    "one-channel": convolution((2, 20, 20, 1), 8, (2, 2), padding=(0, 0)),
    "one-pixel": convolution((1, 1, 1, 4), 1),
    "patches": convolution((2, 48, 32, 3), 96, (16, 16), (16, 16), (0, 0)),
    "oblong": convolution((2, 19, 23, 24), 130, (4, 2), (3, 1), (2, 0)),
    "padding-only-corners": convolution((2, 9, 9, 8), 8, (1, 1), (2, 2), (1, 1)),
    "large-values": convolution((1, 6, 6, 640), 24, spread=5000),
    "epilogue": whole_epilogue(48, shifts=4),
    "epilogue-ragged": whole_epilogue(70, shifts=1),
    "linear": linear(77, 768, 320),
    "linear-ragged": linear(131, 101, 70),
    "geglu": linear(64, 320, 1280, geglu=True),
    "geglu-ragged": linear(77, 72, 50, geglu=True),
}
ATTENTIONS = {
    "40": attention(1, 8, 256, 256, 40),
    "40-prompt": attention(6, 2, 130, 77, 40, query_batch=3),
    "40-one-key": attention(1, 2, 3, 1, 40),
    "40-huge-logits": attention(1, 2, 133, 277, 40, spread=10),
    "64": attention(2, 3, 197, 197, 64),
    "160": attention(2, 2, 64, 77, 160),
    "512": attention(1, 1, 70, 100, 512),
    "5": attention(2, 3, 17, 33, 5),
}


def check(device, case, precision, slack=4e-5):
    """The error allowed is the output's rounding, and `slack` times its typical size for the sums'."""
    dtype, ops = PRECISIONS[precision][0], OpenCLBackend(device)
    expected = case(TorchBackend(), Maker(precision, torch.float64))
    output = case(ops, Maker(precision, dtype))
    assert (output.shape, output.dtype) == (expected.shape, dtype)
    allowed = torch.finfo(dtype).eps * expected.abs() + slack * expected.square().mean().sqrt()
    assert ((output - expected).abs() / allowed).max() <= 1
    assert torch.equal(output, case(ops, Maker(precision, dtype)))


@pytest.fixture
def device(opencl, monkeypatch):
    """Its new arrays are full of NaN, so that an element that a kernel skips cannot pass."""
    import pyopencl as cl

    def poisoned(*arguments, empty=opencl.empty):
        array = empty(*arguments)
        cl.enqueue_fill_buffer(opencl.queue, array.buffer, b"\xff", 0, array.nbytes)
        return array

    monkeypatch.setattr(opencl, "empty", poisoned)
    return opencl


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("case", CONVOLUTIONS)
def test_convolutions_and_linears(device, case, precision):
    rounds_a_term = "epilogue" in case and precision == "fp16"  # a bypass is stored on the way
    check(device, CONVOLUTIONS[case], precision, slack=4e-3 if rounds_a_term else 4e-5)


@pytest.mark.parametrize("tile", conv.GPU_TILES, ids=lambda tile: "x".join(map(str, tile[:3])))
@pytest.mark.parametrize("case", ["oblong", "epilogue", "hint", "geglu-ragged"])
def test_each_tile_that_a_gpu_may_choose(device, case, tile, monkeypatch):
    monkeypatch.setattr(conv, "choose_tile", lambda *_: tile)
    check(device, CONVOLUTIONS[case], "mixed")


@pytest.mark.parametrize("most_items", [64, 1024])
def test_a_tile_fits_the_devices_work_groups_and_the_least_local_memory(most_items):
    device = SimpleNamespace(is_cpu=False, most_items=most_items, compute_units=20)
    tiles = {conv.choose_tile(device, *sizes) for sizes in product([4, 2000, 10**5], [4, 99], [8, 128])}
    assert most_items == 64 or tiles == set(conv.GPU_TILES)
    assert all(t.items <= most_items and 4 * t.depth * (t.pixels + 4 + t.outputs) < 2**15 for t in tiles)


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("case", ATTENTIONS)
def test_attention(device, case, precision):
    check(device, ATTENTIONS[case], precision, slack=4e-4 if "huge" in case else 4e-5)


def test_a_linear_layer_behind_a_norm(device):
    torch.manual_seed(0)
    x, weight, norm = torch.randn(9, 32) + 5, torch.randn(24, 32), Norm(*torch.randn(2, 32), 1e-5)
    expected = F.linear(F.layer_norm(x, [32], norm.weight, norm.bias), weight)
    ops = OpenCLBackend(device)
    output = ops.linear(x, ops.pack(Linear(weight).after(norm))).tensor
    torch.testing.assert_close(output, expected, atol=1e-4, rtol=0)


def test_relu_does_not_hide_a_nan(device):
    x, layer = torch.full((1, 1, 1, 4), torch.nan), Conv(torch.ones(4, 1, 1, 4))
    ops = OpenCLBackend(device)
    assert ops.conv2d(x, ops.pack(layer), Epilogue(relu=True)).tensor.isnan().all()


@pytest.mark.parametrize("fits_fp16", [True, False])
def test_weights_are_sent_once_and_as_halves_if_that_is_exact(device, fits_fp16, monkeypatch):
    kept, keep = [], device.keep
    monkeypatch.setattr(device, "keep", lambda tensor: kept.append(tensor.dtype) or keep(tensor))
    layer, ops = Linear(torch.ones(8, 8)), OpenCLBackend(device)
    layer.weight[-1, -1] = 0.5 if fits_fp16 else 0.1
    layer = ops.pack(layer)
    for rows in (1, 2, 3):
        ops.linear(torch.ones(rows, 8), layer)
    assert kept == [torch.float16 if fits_fp16 else torch.float32, torch.float32]  # the weight and the bias


def test_results_outlive_later_operations(device):
    ops, layer = OpenCLBackend(device), Linear(torch.eye(8))
    rows = [ops.linear(torch.full((2, 8), float(value)), ops.pack(layer)).tensor[1] for value in range(5)]
    assert [row[0].item() for row in rows] == [0, 1, 2, 3, 4]


def test_what_does_not_fit_is_refused(device):
    ops = OpenCLBackend(device)
    with pytest.raises(ValueError, match="the input has the shape"):
        ops.conv2d(torch.ones(1, 4, 4, 3), Conv(torch.ones(8, 3, 3, 4)))
    with pytest.raises(SdfastError, match="heads of up to 2048"):
        ops.attention(*torch.ones(3, 1, 1, 2049), 1)
    with pytest.raises(torch.OutOfMemoryError, match="too large"):  # which makes the engine split its batch
        device.empty([2**31], torch.float16)
