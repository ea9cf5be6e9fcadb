"""A transformer's row-local layers, in one kernel."""

import math
from dataclasses import dataclass, replace
from typing import Self

from torch import Tensor

from sdfast.backends.contracts import check_chain
from sdfast.backends.cuda.arch import Arch
from sdfast.backends.cuda.attention_plans import PROMPT_TILE
from sdfast.backends.cuda.call import VENDOR, Call, Layout
from sdfast.backends.cuda.chain_plans import CHANNELS, HEAD, ChainPlan, MmaPlan, Problem, WgmmaPlan
from sdfast.backends.cuda.device import Device, Launch
from sdfast.backends.cuda.filters import with_copied_weights
from sdfast.backends.operands import Attending, Linear


@dataclass(eq=False)
class Chain(Call):
    """The fields are `Backend.chain`'s arguments."""

    x: Tensor
    first: Linear
    last: Linear
    residual: Tensor | None = None
    attending: Attending | None = None

    def __post_init__(self) -> None:
        check_chain(self.x, self.first, self.last, self.residual, self.attending)
        layout = Layout("chain", self.x)
        layout.dense("the input", self.x)
        layout.dense("the residual", self.residual)
        self.layers, self.prompt = [self.first, self.last], list[Tensor]()
        if attending := self.attending:
            self.layers += [attending.query, attending.out]
            self.prompt += [attending.keys, attending.values]
        for layer in self.layers:
            layout.packed(layer)
        for each in self.prompt:
            layout.rows("the prompt", each)
        self.images, self.tokens = len((self.prompt or [self.x])[0]), self.x.shape[1:-1].numel()
        self.widths = [layer.output_shape(self.x.shape)[-1] for layer in (self.first, self.last)]
        self.problem = Problem(self.images, self.tokens, len(self.last.weight) // CHANNELS, bool(self.prompt))

    @property
    def shape(self) -> str:
        widths = self.x.shape[-1], len(self.first.weight), len(self.last.weight)
        words = [f"chain {self.images}x{self.tokens} " + ">".join(map(str, widths))]
        if self.attending:
            words.append(f"attend {self.attending.heads}x{self.attending.keys.shape[1]}")
        features = {
            "geglu": self.last.geglu,
            "residual": self.residual is not None,
            "repeated": any(len(x) < self.images for x in (self.x, self.residual) if x is not None),
            "int8": any(layer.int8 for layer in self.layers),
        }
        return " ".join(words + [name for name, present in features.items() if present])

    @property
    def flops(self) -> int:
        weights = self.images * sum(layer.weight.numel() for layer in self.layers)
        return 2 * self.tokens * (weights + sum(each.numel() for each in self.prompt))

    @property
    def weight_bytes(self) -> int:
        return sum(layer.nbytes for layer in self.layers)

    @property
    def bytes_moved(self) -> int:
        read = sum(x.nbytes for x in (self.x, self.residual, *self.prompt) if x is not None)
        return read + self.weight_bytes + 2 * self.images * self.tokens * sum(self.widths)

    def with_copied_weights(self) -> Self:
        first, last, *others = map(with_copied_weights, self.layers)
        attending = self.attending and self.attending._replace(query=others[0], out=others[1])
        return replace(self, first=first, last=last, attending=attending)

    def run_vendor(self) -> tuple[Tensor, Tensor]:
        return VENDOR.chain(self.x, self.first, self.last, self.residual, self.attending)

    def plans(self, arch: Arch) -> list[ChainPlan]:
        kind = WgmmaPlan if arch.wgmma else MmaPlan
        return [*kind.candidates(self.problem, arch, self.paired)] if self._is_covered() else []

    def launch(self, arch: Arch, plan: ChainPlan) -> Launch:
        return plan.launch(self.problem, arch)

    def run(self, device: Device, plan: ChainPlan) -> tuple[Tensor, Tensor]:
        stream, output = (self.x.new_empty(self.images, *self.x.shape[1:-1], width) for width in self.widths)
        arguments, maps = plan.extras(self.x, self.layers, self.prompt) if device.launches else ({}, b"")
        arguments |= {"residual": self.residual, "stream": stream, "output": output}
        arguments |= {"tokens": self.tokens, "input_images": len(self.x)}
        arguments |= {"biases": [layer.packed.bias for layer in self.layers]}
        arguments |= {"eps": [layer.norm.eps if layer.norm else 0 for layer in self.layers]}
        if self.prompt:
            arguments |= {"keys": self.prompt[0].shape[1], "logit_scale": math.log2(math.e) / HEAD**0.5}
        device.launch(self.launch(device.arch, plan), arguments, maps)
        return stream, output

    def _is_covered(self) -> bool:
        """The kernels have two chains of a transformer with one block: before and after self-attention."""
        layers = [(*layer.weight.shape, bool(layer.norm), layer.geglu, layer.int8) for layer in self.layers]

        def wanted(tiles: int = 1, normalised: bool = False, geglu: bool = False) -> tuple[int, ...]:
            return tiles * CHANNELS, CHANNELS, normalised, geglu, False

        if not self.attending:
            return layers == [wanted(), wanted(3, True)] and self.residual is None
        return (
            layers == [wanted(), wanted(8, True, True), wanted(1, True), wanted()]
            and self.residual is not None
            and self.residual.shape == self.x.shape
            and self.attending.heads * HEAD == CHANNELS
            and 64 < self.attending.keys.shape[1] <= PROMPT_TILE
        )
