"""Direct convolution against im2col and a matrix product, and against the vendor's, on each backend."""

import math
import statistics
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
from pydantic import BaseModel, computed_field
from torch import Tensor

from sdfast.backends import create_backend
from sdfast.backends.operands import Conv, Linear
from sdfast.backends.protocol import Backend
from sdfast.backends.pytorch import TorchBackend
from sdfast.bench.report import Environment
from sdfast.bench.timing import microseconds
from sdfast.errors import SdfastError

# The activations' type and the weights'.
PRECISIONS = {
    "fp32": (torch.float32, torch.float32),
    "fp16": (torch.float16, torch.float16),
    "bf16": (torch.bfloat16, torch.bfloat16),
    "mixed": (torch.float32, torch.float16),
}


class Shape(NamedTuple):
    """Images and filters are square, and the stride is 1."""

    side: int
    channels: int
    batch: int
    taps: int
    outputs: int
    padding: int = 0

    @property
    def name(self) -> str:
        """The input's W,H,C,N and the filter's KW,KH,C,OC."""
        s = self
        return f"{s.side},{s.side},{s.channels},{s.batch} * {s.taps},{s.taps},{s.channels},{s.outputs}"

    @property
    def flops(self) -> int:
        pixels = self.batch * (self.side + 2 * self.padding - self.taps + 1) ** 2
        return 2 * pixels * self.taps**2 * self.channels * self.outputs


SHAPES = {
    "llama.cpp": [
        Shape(19, 256, 16, 4, 4096),
        Shape(19, 8, 16, 4, 128),
        Shape(19, 8, 16, 4, 130),
        Shape(19, 4, 16, 2, 4),
        Shape(224, 3, 1, 3, 8),
        Shape(224, 1, 1, 2, 8),
        Shape(224, 1, 8, 2, 8),
        Shape(58, 32, 1, 3, 64),
        Shape(58, 32, 8, 3, 64),
        Shape(16, 128, 8, 3, 512),
    ],
    "sd": [  # the UNet's four levels in a guided step, and the last level of the VAE
        Shape(64, 320, 2, 3, 320, 1),
        Shape(32, 640, 2, 3, 640, 1),
        Shape(16, 1280, 2, 3, 1280, 1),
        Shape(8, 1280, 2, 3, 1280, 1),
        Shape(512, 128, 1, 3, 128, 1),
    ],
}


class Timing(BaseModel):
    us: float  # the median
    scratch_bytes: int | None  # None where PyTorch does not tell


class Row(BaseModel):
    group: str
    shape: str
    flops: int
    methods: dict[str, Timing]  # direct, im2col, vendor
    error: float  # the worst method's: the norm of its difference from the vendor's result, over that one's
    error_limit: float


class Table(BaseModel):
    backend: str
    precision: str
    device: str
    vendor_device: str
    rows: list[Row] = []

    @computed_field  # type: ignore[prop-decorator]
    @property
    def direct_over_im2col(self) -> dict[str, float]:
        """The geometric mean of the speed-ups, for each group of shapes."""
        ratios: dict[str, list[float]] = {}
        for row in self.rows:
            if "direct" in row.methods:
                ratios.setdefault(row.group, []).append(row.methods["im2col"].us / row.methods["direct"].us)
        return {group: statistics.geometric_mean(each) for group, each in ratios.items()}


class ConvReport(BaseModel):
    format: Literal["sdfast-bench-conv"] = "sdfast-bench-conv"
    version: Literal[1] = 1
    environment: Environment
    tables: list[Table] = []
    absent: dict[str, str] = {}  # the backends that cannot run, and why


def vendor_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def open_table(name: str, precision: str | None) -> tuple[Backend, Table]:
    """Raises SdfastError if the backend cannot run here, or not in this precision."""
    device = vendor_device()
    precision = precision or ("fp16" if name.startswith("cuda") else "fp32")
    if precision == "mixed" and name != "opencl":
        raise SdfastError("only the OpenCL kernels take fp16 weights with fp32 input")
    backend: Any = create_backend(name, device, PRECISIONS[precision][0], force=True)
    vendors = Environment.of(device).device
    ours = backend.device.name if name == "opencl" else vendors
    return backend, Table(backend=backend.name, precision=precision, device=ours, vendor_device=vendors)


def measure(backend: Backend, precision: str, group: str, shape: Shape, rounds: int) -> Row:
    device, (dtype, weight_dtype) = vendor_device(), PRECISIONS[precision]
    generator = torch.Generator(device).manual_seed(0)
    draw = partial(torch.randn, generator=generator, device=device)
    x = draw(shape.batch, shape.side, shape.side, shape.channels).to(dtype)
    weight = draw(shape.outputs, shape.taps, shape.taps, shape.channels)
    weight = (weight / math.sqrt(weight[0].numel())).to(weight_dtype).to(dtype)
    layer = Conv(weight, padding=(shape.padding, shape.padding))

    with torch.backends.cudnn.flags(enabled=True, benchmark=True, allow_tf32=False):
        expected, vendor = _on_torch(lambda: TorchBackend().conv2d(x, layer).tensor, device, rounds)
    methods, errors = {}, []
    contenders = _opencl if backend.name == "opencl" else _torch
    for method, output, timing in contenders(backend, x, layer, rounds):
        methods[method] = timing
        errors.append((output.to(device).float() - expected).norm() / expected.float().norm())
    return Row(
        group=group,
        shape=shape.name,
        flops=shape.flops,
        methods=methods | {"vendor": vendor},
        error=torch.stack(errors).max().item(),
        error_limit=max(4 * torch.finfo(dtype).eps, 1e-4),
    )


def _torch(backend: Backend, x: Tensor, layer: Conv, rounds: int) -> Iterator[tuple[str, Tensor, Timing]]:
    taps, padding = layer.weight.shape[1], layer.padding[0]
    direct, product = backend.pack(layer), backend.pack(Linear(layer.weight.flatten(1)))

    def im2col() -> Tensor:
        padded = F.pad(x, (0, 0, *[padding] * 4)) if padding else x
        return padded.unfold(1, taps, 1).unfold(2, taps, 1).permute(0, 1, 2, 4, 5, 3).flatten(3).contiguous()

    if backend.name != "torch":
        yield "direct", *_on_torch(lambda: backend.conv2d(x, direct).tensor, x.device, rounds)
    output, timing = _on_torch(lambda: backend.linear(im2col(), product).tensor, x.device, rounds)
    timing.scratch_bytes = timing.scratch_bytes or im2col().nbytes
    yield "im2col", output, timing


def _on_torch(function: Callable[[], Tensor], device: torch.device, rounds: int) -> tuple[Tensor, Timing]:
    us = statistics.median(microseconds(function, device, rounds))
    if device.type != "cuda":
        return function(), Timing(us=us, scratch_bytes=None)
    function()  # a library takes its lasting workspace at its first call on a stream
    torch.cuda.reset_peak_memory_stats()
    output = function()
    return output, Timing(
        us=us, scratch_bytes=torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
    )


def _opencl(backend: Any, x: Tensor, layer: Conv, rounds: int) -> Iterator[tuple[str, Tensor, Timing]]:
    from sdfast.backends.opencl import conv, timing  # they need pyopencl

    device = backend.device
    image, filter = device.upload(x), conv.Filter.upload(device, layer)
    flat = F.pad(layer.weight.flatten(1), (0, -layer.weight[0].numel() % 4))
    product = filter._replace(layer=Conv(flat[:, None, None]))

    def direct() -> list[Any]:
        return [conv.conv2d(device, image, filter)]

    def im2col() -> list[Any]:
        return [matrix := conv.im2col(device, image, layer), conv.conv2d(device, matrix, product)]

    def measured(method: Callable[[], list[Any]]) -> tuple[Tensor, Timing]:
        times = timing.microseconds(device, lambda: [array.event for array in method()], rounds)
        *scratch, output = method()
        scratch_bytes = sum(array.nbytes for array in scratch)
        return device.download(output), Timing(us=statistics.median(times), scratch_bytes=scratch_bytes)

    yield "direct", *measured(direct)
    yield "im2col", *measured(im2col)
