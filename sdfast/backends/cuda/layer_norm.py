"""LayerNorm by itself, where the products around it cannot take it in."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from sdfast.backends.contracts import check_layer_norm
from sdfast.backends.cuda.arch import Arch
from sdfast.backends.cuda.call import VENDOR, Call, Layout, ceil_div
from sdfast.backends.cuda.device import Device, Launch
from sdfast.backends.cuda.sources import Kernel
from sdfast.backends.operands import Norm


class LayerNormPlan(NamedTuple):
    threads: int
    lanes: int  # that share a row


@dataclass(eq=False)
class LayerNorm(Call):
    x: Tensor  # [..., channels]
    norm: Norm

    def __post_init__(self) -> None:
        check_layer_norm(self.x, self.norm)
        layout = Layout("layer_norm", self.x)
        layout.dense("the input", self.x)
        layout.packed(self.norm)

    @property
    def shape(self) -> str:
        return f"layer_norm {self.x.shape[:-1].numel()} {self.x.shape[-1]}"

    @property
    def bytes_moved(self) -> int:
        return 2 * self.x.nbytes

    def run_vendor(self) -> Tensor:
        return VENDOR.layer_norm(self.x, self.norm)

    def plans(self, arch: Arch) -> list[LayerNormPlan]:
        channels = self.x.shape[-1]
        if channels % 8 or channels > 2048:  # a row must fit a warp's registers
            return []
        return [LayerNormPlan(128, next((lanes for lanes in (4, 8, 16) if 5 * 8 * lanes >= channels), 32))]

    def launch(self, arch: Arch, plan: LayerNormPlan) -> Launch:
        shape = {"CHANNELS": self.x.shape[-1], "LANES": plan.lanes, "THREADS": plan.threads}
        kernel = Kernel.of("layer_norm", **shape)
        return Launch(kernel, [ceil_div(self.x.shape[:-1].numel(), plan.threads // plan.lanes)], plan.threads)

    def run(self, device: Device, plan: LayerNormPlan) -> Tensor:
        weight, bias = self.norm.packed
        output = self.x.new_empty(self.x.shape)
        arguments = {"input": self.x, "weight": weight, "bias": bias, "output": output}
        arguments |= {"rows": self.x.shape[:-1].numel(), "eps": self.norm.eps}
        device.launch(self.launch(device.arch, plan), arguments)
        return output
