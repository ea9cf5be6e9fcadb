"""Times a Vision Transformer in three placements between the CPU and an OpenCL device."""

import statistics
from collections.abc import Iterator
from typing import Any, Literal

import torch
from pydantic import BaseModel
from torch import Tensor
from transformers import ViTConfig, ViTModel

from sdfast.backends.layout import channels_last
from sdfast.backends.opencl import opencl_backend
from sdfast.backends.protocol import Backend
from sdfast.backends.pytorch import TorchBackend
from sdfast.bench.placements import MODELS, PLACEMENTS, Rates, predict
from sdfast.bench.report import Environment
from sdfast.bench.timing import measure_ceilings
from sdfast.networks.packing import Packer
from sdfast.networks.vit import EncoderLayer, VisionTransformer
from sdfast.readers.pipeline import read
from sdfast.stopwatch import Stopwatch

_CPU = torch.device("cpu")


class Placement(BaseModel):
    model: str
    placement: str
    predicted_ms: dict[str, float]
    measured_ms: dict[str, float] = {}  # each stage's median
    error: float | None = None  # the norm of the difference from stock's output, over that output's norm


class ViTReport(BaseModel):
    format: Literal["sdfast-bench-vit"] = "sdfast-bench-vit"
    version: Literal[1] = 1
    environment: Environment
    opencl_device: str | None  # None if nothing ran on one
    rates: Rates
    given_rates: list[str]
    placements: list[Placement] = []


def complete_rates(given: dict[str, float]) -> Rates:
    """Measures whichever side has a rate that is not given."""
    rates: dict[str, float] = {}
    missing = Rates.model_fields.keys() - given.keys()
    if host := missing & {"host_compute", "host_memory"}:
        compute, memory = measure_ceilings(_CPU, torch.float32)
        rates |= {"host_compute": compute / 1e9, "host_memory": memory / 1e9}
    if missing - host:
        device = opencl_backend().device
        from sdfast.backends.opencl.timing import measure_rates  # needs pyopencl

        rates |= measure_rates(device)
    return Rates(**rates | given)


def placements(name: str, rates: Rates, rounds: int) -> Iterator[Placement]:
    """With no rounds, only the predictions."""
    sizes = MODELS[name]
    rows = [Placement(model=name, placement=p, predicted_ms=predict(sizes, p, rates)) for p in PLACEMENTS]
    if not rounds:
        yield from rows
        return
    torch.manual_seed(0)
    config = ViTConfig(
        image_size=sizes.image,
        num_channels=sizes.channels,
        patch_size=sizes.patch,
        num_hidden_layers=sizes.blocks,
        hidden_size=sizes.width,
        intermediate_size=4 * sizes.width,
        num_attention_heads=sizes.heads,
        initializer_range=sizes.width**-0.5,  # so that attention is far from uniform, and a fault shows
    )
    model = ViTModel(config, add_pooling_layer=False).eval().requires_grad_(False)
    pixels = torch.randn(1, sizes.channels, sizes.image, sizes.image)
    expected = model(pixels).last_hidden_state
    for row in rows:
        reading = read(model)
        weights, ops = (
            reading.weights(_CPU),
            opencl_backend() if row.placement == "device" else TorchBackend(),
        )
        network, positions = reading.pack(weights, ops, "exact"), model.embeddings.position_embeddings
        if row.placement == "hybrid":
            packer = Packer(weights, ops)
            network.layers = [
                _HybridLayer(name, reading.config, packer) for name in packer.numbered("layers")
            ]
        outputs, timings = zip(*(_run(network, pixels, positions) for _ in range(rounds + 1)), strict=True)
        row.measured_ms = {
            stage: statistics.median(each[stage] for each in timings[1:]) for stage in timings[0]
        }
        row.error = ((outputs[-1] - expected).norm() / expected.norm()).item()
        yield row


def _run(network: VisionTransformer, pixels: Tensor, positions: Tensor) -> tuple[Tensor, dict[str, float]]:
    stopwatch = Stopwatch(_CPU)
    ops = network.ops
    x = network.embed(ops, channels_last(pixels), positions)
    stopwatch.finish("embedding")
    for layer in network.layers:
        projected = layer.project(ops, x)
        stopwatch.finish("projections")
        attended = layer.attend(ops, *projected)
        stopwatch.finish("attention")
        x = layer.merge(ops, attended, x)
        stopwatch.finish("output")
        x = layer.mlp(ops, x)
        stopwatch.finish("mlp")
    return ops.layer_norm(x, network.norm), stopwatch.read()


class _HybridLayer(EncoderLayer):
    """Only the scaled dot product is on the device."""

    def __init__(self, name: str, config: Any, packer: Packer) -> None:
        super().__init__(name, config, packer)
        self.opencl = opencl_backend()

    def project(self, ops: Backend, x: Tensor) -> tuple[Any, ...]:
        """An upload returns at once, so each of Q, K and V travels while the next is computed."""
        assert self.qkv.bias is not None
        device, rows, sent = self.opencl.device, ops.layer_norm(x, self.norm1).flatten(0, 1), []
        for weight, bias in zip(self.qkv.weight.chunk(3), self.qkv.bias.chunk(3), strict=True):
            projected = torch.addmm(bias, rows, weight.T, out=device.pinned(rows.shape, rows.dtype))
            sent.append(device.upload(projected.view(x.shape)))
        return tuple(sent)

    def attend(self, ops: Backend, query: Any, key: Any, value: Any) -> Tensor:
        return self.opencl.attend_uploaded(query, key, value, self.heads)
