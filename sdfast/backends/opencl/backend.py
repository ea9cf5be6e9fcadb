"""Matrix multiplications run on the device, which keeps the weights. PyTorch does the rest, on the host."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from sdfast.backends import contracts
from sdfast.backends.opencl.attention import attention
from sdfast.backends.opencl.conv import Filter, conv2d
from sdfast.backends.opencl.device import Array, Device
from sdfast.backends.operands import PLAIN, Activation, AnyLayer, Conv, Epilogue, Linear, Norm
from sdfast.backends.pytorch import TorchBackend

_ON_HOST = "PyTorch (not covered)"


class OpenCLBackend(TorchBackend):
    name = "opencl"
    capturable = fp8 = False

    def __init__(self, device: Device) -> None:
        self.device = device
        self._routes: dict[str, str] = {}

    def pack(self, layer: AnyLayer) -> AnyLayer:
        if isinstance(layer, Norm):
            return layer
        geglu = isinstance(layer, Linear) and layer.geglu
        conv = layer.as_conv() if isinstance(layer, Linear) else layer
        bypass = None if layer.bypass is None else Filter.upload(self.device, Linear(layer.bypass).as_conv())
        return replace(layer, packed=(Filter.upload(self.device, conv, geglu), bypass))

    def linear(
        self, x: Tensor, layer: Linear, epilogue: Epilogue = PLAIN, row_statistics: Tensor | None = None
    ) -> Activation:
        contracts.check_product(x, layer, epilogue, row_statistics)
        self._note("linear", self.device.name, x, layer.weight)
        if layer.norm:
            x = self.layer_norm(x, layer.norm)
        y = self._convolve(x.reshape(len(x), 1, -1, x.shape[-1]), layer, epilogue, upsample=False)
        return Activation(y.view(*x.shape[:-1], -1))

    def conv2d(self, x: Tensor, layer: Conv, epilogue: Epilogue = PLAIN) -> Activation:
        contracts.check_product(x, layer, epilogue)
        self._note("conv2d", self.device.name, x, layer.weight)
        return Activation(self._convolve(x, layer, epilogue, layer.upsample))

    def attention(self, query: Tensor, key: Tensor, value: Tensor, heads: int) -> Tensor:
        contracts.check_attention(query, key, value, heads)
        self._note("attention", self.device.name, query, key)
        upload = self.device.upload
        return self.attend_uploaded(upload(query), upload(key), upload(value), heads).to(query.device)

    def attend_uploaded(self, query: Array, key: Array, value: Array, heads: int) -> Tensor:
        return self.device.download(attention(self.device, query, key, value, heads))

    def group_norm(self, parts: Sequence[Activation], norm: Norm, *, silu: bool = False) -> Tensor:
        self._note("group_norm", _ON_HOST, *(part.tensor for part in parts))
        return super().group_norm(parts, norm, silu=silu)

    def layer_norm(self, x: Tensor, norm: Norm) -> Tensor:
        self._note("layer_norm", _ON_HOST, x)
        return super().layer_norm(x, norm)

    def routes(self) -> dict[str, str]:
        return dict(self._routes)

    def _convolve(self, x: Tensor, layer: Conv | Linear, epilogue: Epilogue, upsample: bool) -> Tensor:
        device, (filter, bypass) = self.device, layer.packed
        addends = {"shift": epilogue.shift, "scale": epilogue.scale, "residual": epilogue.residual}
        options: dict[str, Any] = {name: device.upload(v) for name, v in addends.items() if v is not None}
        if bypass is not None:
            rows = torch.cat(epilogue.bypass, dim=-1).flatten(0, -2)
            options["bypass"] = conv2d(device, device.upload(rows[None, None]), bypass)
        options |= {"upsample": upsample, "silu": epilogue.silu, "relu": epilogue.relu}
        return device.download(conv2d(device, device.upload(x), filter, **options)).to(x.device)

    def _note(self, operation: str, served_by: str, *tensors: Tensor) -> None:
        self._routes[" ".join([operation, *("x".join(map(str, x.shape)) for x in tensors)])] = served_by
