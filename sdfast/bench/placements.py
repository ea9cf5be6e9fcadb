"""Where a Vision Transformer's stages can run, and the time that the roofline predicts for each."""

from typing import NamedTuple

from pydantic import BaseModel

PLACEMENTS = ("cpu", "hybrid", "device")
_FLOAT_BYTES = 4


class Sizes(NamedTuple):
    image: int
    channels: int
    patch: int
    blocks: int
    width: int
    heads: int

    @property
    def tokens(self) -> int:
        return (self.image // self.patch) ** 2 + 1


MODELS = {"base": Sizes(224, 3, 16, 12, 768, 12), "small": Sizes(28, 1, 7, 8, 8, 2)}


class Rates(BaseModel):
    """Compute is in GFLOP/s and the others in GB/s. The host reads from the device, and writes to it."""

    host_compute: float
    host_memory: float
    device_compute: float
    device_memory: float
    link_read: float
    link_write: float


class _Product(NamedTuple):
    """Its FLOPs, and how many values it reads, holds as weights and writes."""

    flops: int
    inputs: int
    weights: int
    outputs: int


def predict(sizes: Sizes, placement: str, rates: Rates) -> dict[str, float]:
    """Milliseconds by stage for one image: the products and the transfers, with no latency and no norms."""

    def ms(count: float, rate: float) -> float:
        return count / rate / 1e6

    def roofline(product: _Product, compute: float, memory: float) -> float:
        return max(ms(product.flops, compute), ms(_FLOAT_BYTES * sum(product[1:]), memory))

    def send(values: int) -> float:
        return ms(_FLOAT_BYTES * values, rates.link_write)

    def on_host(product: _Product) -> float:
        return roofline(product, rates.host_compute, rates.host_memory)

    def on_device(product: _Product) -> float:
        fetch = ms(_FLOAT_BYTES * product.outputs, rates.link_read)
        return send(product.inputs) + roofline(product, rates.device_compute, rates.device_memory) + fetch

    def linear(inputs: int, outputs: int, residual: bool = False, rows: int = sizes.tokens) -> _Product:
        return _Product(
            2 * rows * inputs * outputs,
            rows * (inputs + residual * outputs),
            inputs * outputs,
            rows * outputs,
        )

    width, activation = sizes.width, sizes.tokens * sizes.width
    attention = _Product(4 * sizes.tokens * activation, 3 * activation, 0, activation)
    cost = on_device if placement == "device" else on_host
    block = {
        "projections": cost(linear(width, 3 * width)),
        "attention": cost(attention),
        "output": cost(linear(width, width, residual=True)),
        "mlp": cost(linear(width, 4 * width)) + cost(linear(4 * width, width, residual=True)),
    }
    # Q and K travel while the next is computed; only V's trip has nothing to hide it.
    if placement == "hybrid":
        one = on_host(linear(width, width))
        block["projections"] = one + 2 * max(one, send(activation))
        block["attention"] = on_device(attention) - 2 * send(activation)
    embedding = cost(linear(sizes.channels * sizes.patch**2, width, rows=sizes.tokens - 1))
    return {"embedding": embedding} | {stage: sizes.blocks * each for stage, each in block.items()}
