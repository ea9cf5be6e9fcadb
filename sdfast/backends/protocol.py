"""The operations that networks are made of. pytorch.py defines their results."""

from collections.abc import Callable, Sequence
from typing import Protocol, Self

from torch import Tensor

from sdfast.backends.operands import (
    PLAIN,
    Activation,
    AnyLayer,
    Attending,
    Conv,
    Epilogue,
    Linear,
    Norm,
    Quantised,
)

Checksum = Callable[[], Tensor]  # reads its tensors again at each call


class Backend(Protocol):
    """Images are [batch, height, width, channels]."""

    name: str
    capturable: bool  # whether its operations can be recorded in a CUDA graph
    int8_speedup: int  # of matrix multiplications, as the device is rated. 1 if it is emulated, 0 if absent

    def linear(
        self, x: Tensor, layer: Linear, epilogue: Epilogue = PLAIN, row_statistics: Tensor | None = None
    ) -> Activation:
        """`row_statistics` are those of `x`, for a layer with a norm."""

    def conv2d(self, x: Tensor | Quantised, layer: Conv, epilogue: Epilogue = PLAIN) -> Activation: ...

    def attention(self, query: Tensor, key: Tensor, value: Tensor, heads: int, int8: bool = False) -> Tensor:
        """Inputs and output are [batch, tokens, heads * head size]; inputs may be slices of one tensor.

        A smaller batch of queries is repeated to match the keys. `int8` allows rounding both.
        """

    def prompt_attention(
        self,
        x: Tensor,
        layer: Linear,
        key: Tensor,
        value: Tensor,
        heads: int,
        row_statistics: Tensor | None = None,
    ) -> Tensor:
        """Attention of the queries that `layer` makes of an image's pixels. The output is an image too."""
        query = self.linear(x, layer, row_statistics=row_statistics).tensor
        return self.attention(query.flatten(1, 2), key, value, heads).unflatten(1, query.shape[1:3])

    def chain(
        self,
        x: Tensor,
        first: Linear,
        last: Linear,
        residual: Tensor | None = None,
        attending: Attending | None = None,
    ) -> tuple[Tensor, Tensor]:
        """A transformer's layers from one write of its residual stream to a wide layer that reads it.

        Returns the stream, to which any cross-attention has added too, and that layer's output.
        """
        stream = self.linear(x, first, Epilogue(residual=residual, statistics="rows"))
        if attending:
            query, out, keys, values, heads = attending
            x = self.prompt_attention(stream.tensor, query, keys, values, heads, stream.row_statistics)
            stream = self.linear(x, out, Epilogue(residual=stream.tensor, statistics="rows"))
        return stream.tensor, self.linear(stream.tensor, last, row_statistics=stream.row_statistics).tensor

    def group_norm(self, parts: Sequence[Activation], norm: Norm, *, silu: bool = False) -> Tensor:
        """Normalises one image, or two joined along their channels."""

    def conv_input(self, parts: Sequence[Activation], norm: Norm, layer: Conv) -> Tensor | Quantised:
        """A GroupNorm and SiLU, in the form that this layer reads."""
        return self.group_norm(parts, norm, silu=True)

    def layer_norm(self, x: Tensor, norm: Norm) -> Tensor: ...

    def sampler_step(
        self, prediction: Tensor, guidance: Tensor, terms: Tensor, weights: Tensor, mask: Tensor | None = None
    ) -> Tensor:
        """Stores the guided prediction as the last of `terms`, and returns their weighted sum.

        `terms` is float32 [count, images, ...], `weights` [count] and `guidance` [images]. `prediction`
        has one entry per image or, with guidance, all unconditional entries and then all conditional ones.

        With a `mask` [images, height, width], `weights` is [2, count]: for where it is 1, and where it is 0.
        """

    def checksum(self, tensors: Sequence[Tensor]) -> Checksum:
        """Of every byte of these tensors, and of its place."""

    # The rest matters only to a backend that compiles kernels, or chooses among them.

    def pack(self, layer: AnyLayer) -> AnyLayer:
        """The layer as this backend's operations take it. Its weights must not change afterwards."""
        return layer

    def paired(self) -> Self:
        """This backend, for calls that share the GPU with like calls on another stream."""
        return self

    def in_order(self) -> Self:
        """This backend, for weights that arrive just before their call: no kernel reads them early."""
        return self

    def precompiling(self) -> Self:
        """This backend, for a run that only shows which kernels it needs. Its results may be rubbish."""
        return self

    def wait_for_kernels(self) -> None:
        """Waits until those that such a run asked for are ready."""
        return

    def settle(self) -> None:
        """Waits for all compiling in the background, which would disturb a timing."""
        return

    def routes(self) -> dict[str, str]:
        """The kernel that served each shape so far."""
        return {}
