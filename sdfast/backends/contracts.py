"""The shapes, types and devices that each operation takes, on any backend.

A kernel given anything else would read the wrong memory and return a plausible picture.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from sdfast.backends.operands import CELL, Activation, Attending, Conv, Epilogue, Linear, Norm, Quantised
from sdfast.errors import SdfastError

ANY = None  # as a size in a shape


class OperandError(SdfastError, ValueError):
    """A call that breaks an operation's contract."""


class Contract:
    """The checks of one call. Its operands share the device and, by default, the type of `like`."""

    def __init__(self, operation: str, like: Tensor) -> None:
        self.operation, self.like = operation, like

    def require(self, condition: object, operand: str, fault: str) -> None:
        if not condition:
            raise OperandError(f"{self.operation}: {operand} {fault}")

    def tensor(
        self, operand: str, x: Tensor | None, shape: Sequence[int | None], dtype: torch.dtype | None = None
    ) -> None:
        if x is None:
            return
        if x.ndim != len(shape) or any(
            size not in (ANY, real) for size, real in zip(shape, x.shape, strict=True)
        ):
            wanted = ", ".join("any" if size is ANY else str(size) for size in shape)
            self.require(False, operand, f"has the shape {list(x.shape)}, not [{wanted}]")
        dtype = dtype or self.like.dtype
        self.require(x.numel(), operand, "is empty")
        self.require(x.dtype == dtype, operand, f"is {x.dtype}, not {dtype}")
        self.require(x.device == self.like.device, operand, f"is on {x.device}, not on {self.like.device}")

    def repeats(self, operand: str, x: Tensor | None, batch: int) -> None:
        if x is not None:
            self.require(
                batch % len(x) == 0, operand, f"has a batch of {len(x)}, which does not divide {batch}"
            )

    @property
    def wide(self) -> torch.dtype:
        return torch.promote_types(self.like.dtype, torch.float32)


def check_product(
    x: Tensor | Quantised, layer: Linear | Conv, epilogue: Epilogue, row_statistics: Tensor | None = None
) -> None:
    is_conv = isinstance(layer, Conv)
    contract = Contract(
        "conv2d" if is_conv else "linear", layer.weight if layer.peaks is None else layer.peaks
    )
    if isinstance(x, Quantised):
        contract.require(layer.int8, "the input", "is quantised, and the weight is not")
        cells = x.shape[0] * _cells(*x.shape[1:-1])
        leading = [cells, CELL + 2, CELL + 2] if is_conv else [x.shape[:-1].numel()]
        contract.tensor("the input", x.values, [*leading, layer.weight.shape[-1]], torch.int8)
        contract.tensor("the input's scales", x.scales, leading[:1], contract.wide)
    else:
        contract.tensor(
            "the input", x, [*[ANY] * (3 if is_conv else max(x.ndim - 1, 1)), layer.weight.shape[-1]]
        )
    if isinstance(layer, Conv) and layer.int8:
        contract.require(
            layer.same_size_3x3 and not layer.upsample, "the weight", "is in INT8, and no plain 3x3 filter"
        )
    contract.tensor("the bias", layer.bias, [len(layer.weight)])
    contract.tensor("the row statistics", row_statistics, [ANY, x.shape[:-1].numel(), 2], contract.wide)
    batch, *inner, outputs = layer.output_shape(x.shape)
    contract.require(all(side > 0 for side in inner), "the input", "is smaller than the filter")

    contract.require(len(epilogue.bypass) <= 2, "the bypass", "has more than two inputs")
    contract.require(
        bool(epilogue.bypass) == (layer.bypass is not None), "the bypass", "needs inputs and a weight"
    )
    for part in epilogue.bypass:
        contract.tensor("the bypass", part, [batch, *inner, ANY])
    contract.tensor("the bypass's weight", layer.bypass, [outputs, sum(x.shape[-1] for x in epilogue.bypass)])
    if epilogue.shift is not None:
        contract.tensor("the shift", epilogue.shift, [1 if len(epilogue.shift) == 1 else batch, outputs])
    contract.tensor("the scale", epilogue.scale, [batch], contract.wide)
    contract.tensor("the residual", epilogue.residual, [ANY, *inner, outputs])
    contract.repeats("the residual", epilogue.residual, batch)


def _cells(*sides: float) -> int:
    return math.prod(math.ceil(side / CELL) for side in sides)


def check_attention(query: Tensor, key: Tensor, value: Tensor, heads: int) -> None:
    contract = Contract("attention", query)
    contract.tensor("the query", query, [ANY, ANY, ANY])
    contract.require(query.shape[2] % heads == 0, "the query", f"does not split into {heads} heads")
    contract.tensor("the key", key, [ANY, ANY, query.shape[2]])
    contract.tensor("the value", value, key.shape)
    contract.repeats("the query", query, len(key))


def check_chain(
    x: Tensor, first: Linear, last: Linear, residual: Tensor | None, attending: Attending | None
) -> None:
    def check(x: Tensor, layer: Linear, residual: Tensor | None = None) -> Tensor:
        """Returns a tensor like the output."""
        check_product(x, layer, Epilogue(residual=residual))
        return x[..., :1].expand(layer.output_shape(x.shape))

    stream = check(x, first, residual)
    if attending:
        queries = check(stream, attending.query)
        check_attention(queries.flatten(1, -2), attending.keys, attending.values, attending.heads)
        check(queries, attending.out, stream)
    check(stream, last)


def check_group_norm(parts: Sequence[Activation], norm: Norm) -> None:
    contract = Contract("group_norm", norm.weight)
    contract.require(len(parts) in (1, 2), "the input", f"has {len(parts)} parts, not one or two")
    contract.tensor("the input", parts[0].tensor, [ANY] * 4)
    images, height, width, _ = parts[0].tensor.shape
    for x, statistics, _ in parts:
        contract.tensor("the input", x, [images, height, width, ANY])
        shape = [images, ANY, x.shape[-1] // 2, 2]
        contract.tensor("the group statistics", statistics, shape, contract.wide)
        # A band is 64 pixels or a cell. After upsampling it is one phase of a cell of the small image.
        counts = height * width / CELL**2, *(n * n * _cells(height / n, width / n) for n in (1, 2))
        contract.require(
            statistics is None or statistics.shape[1] in counts,
            "the group statistics",
            "have another image's bands",
        )
    channels = sum(part.tensor.shape[-1] for part in parts)
    contract.require(
        channels == len(norm.weight), "the input", f"has {channels} channels, not {len(norm.weight)}"
    )
    contract.require(channels % norm.groups == 0, "the input", f"does not split into {norm.groups} groups")
    contract.tensor("the bias", norm.bias, [channels])


def check_layer_norm(x: Tensor, norm: Norm) -> None:
    contract = Contract("layer_norm", norm.weight)
    contract.tensor("the input", x, [*[ANY] * (x.ndim - 1), len(norm.weight)])
    contract.tensor("the bias", norm.bias, norm.weight.shape)


def check_sampler_step(
    prediction: Tensor, guidance: Tensor, terms: Tensor, weights: Tensor, mask: Tensor | None
) -> None:
    contract = Contract("sampler_step", prediction)
    contract.tensor("the terms", terms, [ANY] * 5, contract.wide)
    count, images, *latent = terms.shape
    contract.tensor(
        "the prediction", prediction, [images if len(prediction) == images else 2 * images, *latent]
    )
    contract.tensor("the guidance", guidance, [images], contract.wide)
    contract.tensor("the weights", weights, [count] if mask is None else [2, count], contract.wide)
    contract.tensor("the mask", mask, [images, *latent[:2]], contract.wide)
