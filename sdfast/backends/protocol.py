"""The operations that networks are made of. pytorch.py defines their results."""

from collections.abc import Callable, Sequence
from typing import Protocol, Self

from torch import Tensor

from sdfast.backends.operands import PLAIN, Activation, AnyLayer, Conv, Epilogue, Linear, Norm

Checksum = Callable[[], Tensor]  # reads its tensors again at each call


class Backend(Protocol):
    """Images are [batch, height, width, channels]."""

    name: str
    capturable: bool  # whether its operations can be recorded in a CUDA graph
    fp8: bool  # these two are what fast precision comes to here
    half_sums: bool

    def linear(
        self, x: Tensor, layer: Linear, epilogue: Epilogue = PLAIN, row_statistics: Tensor | None = None
    ) -> Activation:
        """`row_statistics` are those of `x`, for a layer with a norm."""

    def conv2d(self, x: Tensor, layer: Conv, epilogue: Epilogue = PLAIN) -> Activation: ...

    def attention(self, query: Tensor, key: Tensor, value: Tensor, heads: int) -> Tensor:
        """Inputs and output are [batch, tokens, heads * head size]; inputs may be slices of one tensor.

        A smaller batch of queries is repeated to match the keys.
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

    def group_norm(self, parts: Sequence[Activation], norm: Norm, *, silu: bool = False) -> Tensor:
        """Normalises one image, or two joined along their channels."""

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
