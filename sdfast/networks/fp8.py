"""Fast precision: rounds to FP8 the products whose input a norm bounds, with scales from the weights alone.

A floating-point format needs no close fit: e4m3 is equally precise from 448 down to 1/64. So one scale serves
a whole tensor, and a bound that no input can pass is near enough to spare a calibration set.
"""

import math
from dataclasses import replace

import torch
from torch import Tensor

from sdfast.backends.operands import FP8_MAX, Conv, Linear, Norm, SomeMatMul, to_fp8

_VECTOR = 16  # channels that the kernels move at once


def convolution(norm: Norm, conv: Conv) -> tuple[Norm, Conv]:
    """Behind a GroupNorm and SiLU, which only bends values of about 1: they need no scale."""
    if conv.weight.shape[-1] % _VECTOR:
        return norm, conv
    return replace(norm, fp8=True), _rounded(conv, conv.weight.float())


def normalised(layer: Linear) -> Linear:
    """A layer from `Linear.after`."""
    if layer.weight.shape[1] % _VECTOR:
        return layer
    return _behind_norm(layer, layer.weight.float())


def feed_forward(expand: Linear, contract: Linear) -> tuple[Linear, Linear]:
    """A GEGLU from `Linear.after`, and the layer that reads it. Each channel between them fills the range."""
    if expand.weight.shape[1] % _VECTOR or contract.weight.shape[1] % _VECTOR:
        return expand, contract
    weight, bias = expand.weight.float(), expand.bias_or_zeros
    bounds = _geglu_bounds(weight, bias.float())
    gains = FP8_MAX / bounds.clamp(bounds.median().clamp(1))  # a dead channel's would crowd out the others
    rows = torch.cat([gains, torch.ones_like(gains)])
    expand = replace(expand, bias=(bias * rows).to(bias.dtype))
    return _behind_norm(expand, weight * rows[:, None]), _rounded(contract, contract.weight / gains)


def _geglu_bounds(weight: Tensor, bias: Tensor) -> Tensor:
    """Of each value times its gate, for any row that a norm can give: its length is the root of its width."""
    (values, gates), (value_bias, gate_bias) = (weight * weight.shape[1] ** 0.5).chunk(2), bias.abs().chunk(2)
    value, gate = values.norm(dim=1), gates.norm(dim=1)
    both = (value * gate + (values * gates).sum(1).abs()) / 2  # the row lies between the two directions
    return both + value * gate_bias + gate * value_bias + value_bias * gate_bias


def _behind_norm(layer: Linear, weight: Tensor) -> Linear:
    """No normalised value passes the root of the row's width."""
    assert layer.norm is not None
    gain = 2 ** math.floor(math.log2(FP8_MAX / weight.shape[1] ** 0.5))
    norm = replace(layer.norm, weight=layer.norm.weight * gain, fp8=True)
    return _rounded(replace(layer, norm=norm), weight / gain)


def _rounded(layer: SomeMatMul, weight: Tensor) -> SomeMatMul:
    """The layer with `weight` in FP8. A bypass shares its unit, and must stay within half precision."""
    largest = weight.abs().max() / FP8_MAX
    if layer.bypass is not None:
        largest = largest.maximum(layer.bypass.abs().max().float() / 2**15)
    unit = 1.0 if largest.is_meta else math.ldexp(1, math.frexp(largest)[1])
    bypass = None if layer.bypass is None else (layer.bypass.float() / unit).to(layer.dtype)
    return replace(layer, weight=to_fp8(weight / unit), bias=layer.bias_or_zeros, bypass=bypass, unit=unit)
