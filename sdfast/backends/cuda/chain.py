"""A transformer's row-local layers, in one kernel."""

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

from torch import Tensor

from sdfast.backends.contracts import check_chain
from sdfast.backends.cuda import tensor_maps
from sdfast.backends.cuda.arch import Arch
from sdfast.backends.cuda.attention_plans import PROMPT_TILE
from sdfast.backends.cuda.call import VENDOR, Call, Layout, ceil_div
from sdfast.backends.cuda.device import Device, Launch
from sdfast.backends.cuda.filters import in_order, reordered, with_copied_weights
from sdfast.backends.cuda.gemm_sm90 import PANEL
from sdfast.backends.cuda.sources import Kernel
from sdfast.backends.operands import Attending, Linear

_CHANNELS = 320  # wider rows take larger clusters, too few of which fit on the GPU at once
_COLUMNS = 160  # of a block
_CLUSTER = _CHANNELS // _COLUMNS
_STAGE_BYTES = 128 * _COLUMNS + 16


class ChainPlan(NamedTuple):
    rows: int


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
        self.channels = len(self.first.weight)

    @property
    def shape(self) -> str:
        widths = self.x.shape[-1], self.channels, len(self.last.weight)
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
        return read + self.weight_bytes + 2 * self.images * self.tokens * (self.channels + self._outputs)

    def with_copied_weights(self) -> Self:
        first, last, *others = map(with_copied_weights, self.layers)
        attending = self.attending and self.attending._replace(query=others[0], out=others[1])
        return replace(self, first=first, last=last, attending=attending)

    def run_vendor(self) -> tuple[Tensor, Tensor]:
        return VENDOR.chain(self.x, self.first, self.last, self.residual, self.attending)

    def plans(self, arch: Arch) -> list[ChainPlan]:
        if not arch.wgmma:
            return [ChainPlan(32), ChainPlan(64)] * (self._is_covered() and self._head in (0, 40))

        def turns(plan: ChainPlan) -> int:
            blocks = _CLUSTER * ceil_div(self.tokens, plan.rows) * self.images
            return ceil_div(blocks * (1 + self.paired), arch.multiprocessors)

        # Without attention it saves only one launch, which counts for nothing beside many turns.
        pays = self.attending or turns(ChainPlan(128)) <= 1 + self.paired
        if not (arch.wgmma and pays and self._is_covered()):
            return []
        return sorted(map(ChainPlan, (128, 64)), key=lambda plan: turns(plan) * (plan.rows + 48))

    def launch(self, arch: Arch, plan: ChainPlan) -> Launch:
        if not arch.wgmma:
            tiles = len(self.last.weight) // self.channels
            kernel = Kernel.of("chain_sm80", PARTS=plan.rows // 32, CHANNELS=self.channels, LAST_TILES=tiles, ATTENDS=int(bool(self.prompt)))
            return Launch(kernel, (ceil_div(self.tokens, 64), self.images), 256)
        others = plan.rows * (2 * self.channels + 8 * _CLUSTER) + plan.rows // 4
        stages = (arch.room(1) - others) // _STAGE_BYTES
        constants = {"CHANNELS": self.channels, "TILE_M": plan.rows, "TILE_N": _COLUMNS, "STAGES": stages}
        constants |= {"WGMMA_WIDTH": _COLUMNS, "LAST_TILES": len(self.last.weight) // self.channels}
        if self.attending:
            constants |= {"HEAD": self._head, "WGMMA_WIDTH_KEYS": PROMPT_TILE, "WGMMA_WIDTH_PANEL": PANEL}
        grid, threads = (
            (_CLUSTER, ceil_div(self.tokens, plan.rows), self.images),
            {64: 160, 128: 384}[plan.rows],
        )
        return Launch(
            Kernel.of("chain_sm90", **constants), grid, threads, others + stages * _STAGE_BYTES, _CLUSTER
        )

    def run(self, device: Device, plan: ChainPlan) -> tuple[Tensor, Tensor]:
        stream, output = (
            self.x.new_empty(self.images, *self.x.shape[1:-1], width)
            for width in (self.channels, self._outputs)
        )
        arguments: dict[str, Any] = {"residual": self.residual, "stream": stream, "output": output}
        arguments |= {"tokens": self.tokens, "input_images": len(self.x)}
        arguments |= {"biases": [layer.packed.bias for layer in self.layers]}
        arguments |= {"eps": [layer.norm.eps if layer.norm else 0 for layer in self.layers]}
        if self.prompt:
            arguments |= {"keys": self.prompt[0].shape[1], "logit_scale": math.log2(math.e) / self._head**0.5}
        if not device.arch.wgmma:
            arguments |= {"input": self.x, "weights": [layer.packed.weight for layer in self.layers], "prompt": self.prompt}
            arguments |= {"batch_strides": [x.stride(0) for x in self.prompt], "token_strides": [x.stride(1) for x in self.prompt]}
            device.launch(self.launch(device.arch, plan), arguments)
            return stream, output
        device.launch(self.launch(device.arch, plan), arguments, self._maps() if device.launches else b"")
        return stream, output

    def _maps(self) -> bytes:
        """The kernel's `struct Maps`."""
        maps = [tensor_maps.tiles(self.x.view(-1, self.channels), 64)]
        for layer in self.layers:
            weight = layer.packed.weight.view(-1, self.channels)
            attends = self.attending and layer is self.attending.query
            blocks = in_order(weight) if attends else reordered(weight, layer.geglu)
            maps.append(tensor_maps.tiles(blocks, _COLUMNS // 32, 4, 4, 2))
        maps += [tensor_maps.tiles(each[:, None], 1, 1, PROMPT_TILE) for each in self.prompt]
        return b"".join(maps).ljust(7 * tensor_maps.MAP_BYTES, b"\0")

    def _is_covered(self) -> bool:
        """The kernel has the two chains of a transformer with one block: before and after self-attention."""
        square, tiles = (self.channels, self.channels), len(self.last.weight) / self.channels
        if self.channels != _CHANNELS or self.first.weight.shape != square or not tiles.is_integer():
            return False
        if any(layer.int8 for layer in self.layers) or self.first.norm or not self.last.norm:
            return False
        if not self.attending:
            return self.residual is None and not self.last.geglu
        query, out, keys, *_ = self.attending
        whole_heads = self._head % PANEL == _COLUMNS % self._head == 0
        usual = query.weight.shape == square and bool(query.norm) and not out.norm and self.last.geglu
        alike = self.residual is not None and self.residual.shape == self.x.shape
        return whole_heads and usual and alike and 64 < keys.shape[1] <= PROMPT_TILE

    @property
    def _head(self) -> int:
        return self.channels // self.attending.heads if self.attending else 0

    @property
    def _outputs(self) -> int:
        return self.last.output_shape(self.x.shape)[-1]
