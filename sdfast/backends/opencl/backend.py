"""Products run on the device, which keeps the weights. Activations return to PyTorch, which does the rest."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from sdfast.backends.opencl.attention import attention
from sdfast.backends.opencl.conv import Filter, conv2d
from sdfast.backends.opencl.device import Array, Device
from sdfast.backends.reference import Backend
from sdfast.backends.weights import Bypass, Conv, Linear, Norm

_ON_HOST = "PyTorch (not covered)"


class OpenCLBackend(Backend):
    name = "opencl"
    capturable = False

    def __init__(self, device: Device) -> None:
        self.device = device
        self._routes: dict[str, str] = {}

    def linear(self, x: Tensor, layer: Linear, *, geglu: bool = False, **epilogue: Any) -> Tensor:
        self._note("linear", self.device.name, x, layer.weight)
        if layer.norm:
            x = self.layer_norm(x, layer.norm)
        filter = self._filter(layer, "gated" if geglu else "own", _one_tap(layer.weight, layer.bias))
        y = self._convolve(x.reshape(1, 1, -1, x.shape[-1]), layer, filter, **epilogue)
        return y.view(*x.shape[:-1], -1)

    def conv2d(self, x: Tensor, layer: Conv, **epilogue: Any) -> Tensor:
        self._note("conv2d", self.device.name, x, layer.weight)
        return self._convolve(x, layer, self._filter(layer, "own", layer), **epilogue)

    def attention(self, query: Tensor, key: Tensor, value: Tensor, heads: int) -> Tensor:
        self._note("attention", self.device.name, query, key)
        upload = self.device.upload
        return self.attend_uploaded(upload(query), upload(key), upload(value), heads).to(query.device)

    def attend_uploaded(self, query: Array, key: Array, value: Array, heads: int) -> Tensor:
        return self.device.download(attention(self.device, query, key, value, heads))

    def group_norm(self, parts: Sequence[Tensor], norm: Norm, *, silu: bool = False) -> Tensor:
        self._note("group_norm", _ON_HOST, *parts)
        return super().group_norm(parts, norm, silu=silu)

    def layer_norm(self, x: Tensor, norm: Norm) -> Tensor:
        self._note("layer_norm", _ON_HOST, x)
        return super().layer_norm(x, norm)

    def routes(self) -> dict[str, str]:
        return dict(self._routes)

    def _convolve(
        self, x: Tensor, layer: Conv | Linear, filter: Filter, bypass: Bypass | None = None, **options: Any
    ) -> Tensor:
        device = self.device
        image = device.upload(x)
        options = {name: device.upload(v) if isinstance(v, Tensor) else v for name, v in options.items()}
        if bypass is not None:
            options["bypass"] = self._multiply_out(bypass, layer)
        return device.download(conv2d(device, image, filter, **options)).to(x.device)

    def _multiply_out(self, bypass: Bypass, layer: Conv | Linear) -> Array:
        product = None
        weights = bypass.weight.split([x.shape[-1] for x in bypass.inputs], dim=1)
        for index, (x, weight) in enumerate(zip(bypass.inputs, weights, strict=True)):
            filter = self._filter(layer, f"bypass {index}", _one_tap(weight))
            rows = self.device.upload(x.reshape(1, 1, -1, x.shape[-1]))
            product = conv2d(self.device, rows, filter, bypass=product)
        assert product is not None
        return product

    def _filter(self, owner: Conv | Linear, role: str, layer: Conv) -> Filter:
        """Uploaded at its first use, and freed with the layer that owns it."""
        key = f"opencl {id(self.device)} {role}"
        if key not in owner.derived:
            owner.derived[key] = Filter.upload(self.device, layer, geglu=role == "gated")
        return owner.derived[key]

    def _note(self, operation: str, served_by: str, *tensors: Tensor) -> None:
        self._routes[" ".join([operation, *("x".join(map(str, x.shape)) for x in tensors)])] = served_by


def _one_tap(weight: Tensor, bias: Tensor | None = None) -> Conv:
    return Conv(weight[:, None, None], bias)
