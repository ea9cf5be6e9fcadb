"""A wrong call names its operand, on every backend, and launches nothing. Needs no GPU."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from cards import CARDS
from cases import CASES, Maker
from packing import pack

from sdfast.backends.contracts import OperandError
from sdfast.backends.cuda import CudaBackend
from sdfast.backends.cuda.filters import fold_upsampling
from sdfast.backends.operands import Activation, Conv, Epilogue, Linear, Norm
from sdfast.backends.pytorch import TorchBackend

new = Maker("cpu", torch.float16, torch.float16)
IMAGE, ROWS, TOKENS = new(2, 8, 8, 32), new(16, 32), new(2, 16, 32)
CONV, LINEAR, NORM = Conv(new(64, 3, 3, 32), padding=(1, 1)), Linear(new(64, 32)), new.norm(32, 8)
TERMS, FLOATS = new.floats(3, 2, 4, 4, 4), new.floats(3)


@pytest.fixture
def cuda(mock):
    yield CudaBackend(torch.device("cpu"), torch.float16)
    assert not mock.driver.cuLaunchKernelEx.called


@pytest.fixture(params=["torch", "cuda"])
def ops(request):
    return TorchBackend() if request.param == "torch" else request.getfixturevalue("cuda")


def conv(x=IMAGE, layer=CONV, **epilogue):
    return lambda ops: ops.conv2d(x, ops.pack(layer), Epilogue(**epilogue))


WRONG = [
    (conv(new(2, 8, 8, 24)), r"conv2d: the input has the shape \[2, 8, 8, 24\], not \[any, any, any, 32\]"),
    (conv(IMAGE.bfloat16()), "the input is torch.bfloat16, not torch.float16"),
    (conv(IMAGE.to("meta")), "the input is on meta, not on cpu"),
    (conv(IMAGE[:0]), "the input is empty"),
    (conv(new(2, 1, 8, 32), replace(CONV, padding=(0, 0))), "the input is smaller than the filter"),
    (conv(residual=new(2, 4, 8, 64)), "the residual has the shape"),
    (conv(residual=new(3, 8, 8, 64)), "the residual has a batch of 3"),
    (conv(shift=new(3, 64)), "the shift has the shape"),
    (conv(scale=new(2)), "the scale is torch.float16"),
    (conv(bypass=(IMAGE,)), "the bypass needs inputs and a weight"),
    (conv(layer=replace(CONV, bypass=new(64, 64)), bypass=(IMAGE,)), "the bypass's weight has the shape"),
    (
        lambda ops: ops.linear(ROWS, ops.pack(LINEAR), row_statistics=new.floats(1, 8, 2)),
        "linear: the row statistics",
    ),
    (lambda ops: ops.attention(TOKENS, new(2, 7, 64), new(2, 7, 64), 4), "attention: the key has the shape"),
    (lambda ops: ops.attention(TOKENS, TOKENS, new(2, 7, 32), 4), "the value has the shape"),
    (
        lambda ops: ops.prompt_attention(IMAGE, ops.pack(LINEAR), new(2, 77, 48), new(2, 77, 48), 4),
        "attention: the key has the shape",
    ),
    (lambda ops: ops.chain(IMAGE, ops.pack(LINEAR), ops.pack(LINEAR), ROWS), "the residual has the shape"),
    (lambda ops: ops.attention(TOKENS, TOKENS, TOKENS, 5), "the query does not split into 5 heads"),
    (
        lambda ops: ops.group_norm([Activation(IMAGE)] * 2, NORM),
        "group_norm: the input has 64 channels, not 32",
    ),
    (lambda ops: ops.group_norm([Activation(IMAGE, new.floats(2, 3, 16, 2))], NORM), "the group statistics"),
    (lambda ops: ops.layer_norm(new(4, 64), NORM), "layer_norm: the input has the shape"),
    (
        lambda ops: ops.sampler_step(new(3, 4, 4, 4), FLOATS[:2], TERMS, FLOATS),
        "sampler_step: the prediction",
    ),
    (
        lambda ops: ops.sampler_step(new(2, 4, 4, 4), FLOATS[:2], TERMS, FLOATS[:2]),
        "the weights has the shape",
    ),
]


@pytest.mark.parametrize(("call", "message"), WRONG, ids=[message[:40] for _, message in WRONG])
def test_a_wrong_operand_is_named(ops, call, message):
    with pytest.raises(OperandError, match=message):
        call(ops)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (conv(IMAGE.transpose(1, 2)), "the input is not contiguous"),
        (conv(new(IMAGE.numel() + 1)[1:].view(IMAGE.shape)), "the input has rows that are not aligned"),
        (conv(shift=new(2, 68)[:, :64]), "the shift has rows that are not aligned"),
        (lambda ops: ops.attention(TOKENS, new(2, 32, 16).mT, TOKENS, 4), "the key has rows with a stride"),
        (lambda ops: ops.conv2d(IMAGE, CONV), "the weight has not been packed"),
    ],
)
def test_a_layout_that_the_kernels_cannot_read_is_named(cuda, call, message):
    with pytest.raises(OperandError, match=message):
        call(cuda)


@pytest.mark.parametrize(
    ("operand", "shape", "message"),
    [
        ("latents", (1, 8, 8, 9), r"conv2d: the input has the shape \[1, 8, 8, 9\]"),
        ("text", (1, 77, 1024), r"linear: the input has the shape \[1, 77, 1024\]"),
        ("control", (1, 32, 32, 3), r"conv2d: the residual has the shape \[1, 4, 4, 32\]"),
    ],
)
def test_a_network_refuses_inputs_of_another_shape(make_pipe, ops, operand, shape, message):
    network = pack(make_pipe(dtype=torch.float16).controlnet, ops)
    shapes = {"latents": (1, 8, 8, 4), "time": (1, 128), "text": (1, 77, 32), "control": (1, 64, 64, 3)}
    inputs = {name: new(*each) for name, each in (shapes | {operand: shape}).items()}
    with pytest.raises(OperandError, match=message):
        network.forward(ops.precompiling(), **inputs, scales=new.floats(len(network.outputs), 1))


def test_no_weight_is_written_after_packing_has_waited(make_pipe, mock):
    """By dependent launch a kernel reads its weights before the kernel ahead of it has ended."""
    mock.properties = CARDS["H100"]
    ops, weights = CudaBackend(torch.device("cpu"), torch.float16), set()
    plain_pack, launch = ops.pack, ops.device.launch

    def packing(layer):
        waits, layer = mock.wait_for_stream.call_count, plain_pack(layer)
        assert mock.wait_for_stream.call_count == waits + 1
        weights.update(weight.data_ptr() for weight in layer.packed if weight is not None)
        return layer

    def launching(how, arguments, *maps):
        read = [*arguments.get("weights", ()), arguments.get("weight"), arguments.get("bias")]
        assert {weight.data_ptr() for weight in read if weight is not None} <= weights
        launch(how, arguments, *maps)

    ops.pack, ops.device.launch = packing, launching
    unet = pack(make_pipe(dtype=torch.float16).unet, ops)
    unet.forward(ops, new(1, 8, 8, 4), new(1, 128), new(1, 77, 32), [])
    assert mock.driver.cuLaunchKernelEx.call_count > 100


@pytest.mark.parametrize("case", ["linear-normalised-large-mean", "linear-normalised-large-squares"])
def test_a_folded_layer_norm_is_the_norm_and_the_layer(case):
    folded, apart = (
        CASES[case](Maker("cpu", torch.float16, dtype)) for dtype in (torch.float16, torch.float64)
    )
    x, layer = apart.x, folded.layer
    spread = (x.var(1, correction=0, keepdim=True) + layer.norm.eps).sqrt()
    as_the_kernel_does = x @ layer.weight.double().T / spread + layer.bias
    torch.testing.assert_close(as_the_kernel_does, apart.run_vendor().tensor, atol=4e-3, rtol=0)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_folding_keeps_within_twice_stocks_error_with_an_outlier_in_any_channel(dtype):
    generator = torch.Generator().manual_seed(0)
    weight, scale, shift, rows = (
        torch.randn(shape, generator=generator) for shape in [(64, 320), 320, 320, (320, 8, 320)]
    )
    weight, norm = (weight / 18).to(dtype), Norm((1 + scale / 10).to(dtype), (shift / 20).to(dtype), 1e-5)
    x = (rows + 100 * torch.eye(320)[:, None]).to(dtype).double()  # by the outlier's channel
    normalised = F.layer_norm(x, [320], norm.weight.double(), norm.bias.double())
    exact, stock = (each.double() @ weight.double().T for each in (normalised, normalised.to(dtype)))
    layer = Linear(weight).after(norm)
    ours = (
        x @ layer.weight.double().T / (x.var(-1, correction=0, keepdim=True) + norm.eps).sqrt() + layer.bias
    )
    errors = [(each.to(dtype) - exact).flatten(1).norm(dim=1) for each in (ours, stock)]
    assert (errors[0] / errors[1].mean()).max() < 2


def test_four_folded_filters_are_upsampling_and_a_convolution():
    wide = Maker("cpu", torch.float16, torch.float64)
    x, weight = wide(1, 5, 7, 8), wide(16, 3, 3, 8)
    expected = TorchBackend().conv2d(x, Conv(weight, padding=(1, 1), upsample=True)).tensor
    for phase, taps in enumerate(fold_upsampling(weight)):
        down, right = divmod(phase, 2)
        padded = F.pad(x, (0, 0, 1 - right, right, 1 - down, down))
        torch.testing.assert_close(
            TorchBackend().conv2d(padded, Conv(taps)).tensor,
            expected[:, down::2, right::2],
            atol=1e-5,
            rtol=0,
        )
