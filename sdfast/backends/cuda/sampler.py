"""Guidance and the sampler's update."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from sdfast.backends.contracts import check_sampler_step
from sdfast.backends.cuda.arch import Arch
from sdfast.backends.cuda.call import VENDOR, Call, Layout, ceil_div
from sdfast.backends.cuda.device import Device, Launch
from sdfast.backends.cuda.sources import Kernel


class SamplerPlan(NamedTuple):
    threads: int


@dataclass(eq=False)
class SamplerStep(Call):
    prediction: Tensor  # [images or twice as many, height, width, channels]
    guidance: Tensor  # float32, as the rest are: [images]
    terms: Tensor  # [count, images, height, width, channels]
    weights: Tensor  # [count], or with a mask [2, count]
    mask: Tensor | None = None  # [images, height, width]

    def __post_init__(self) -> None:
        check_sampler_step(self.prediction, self.guidance, self.terms, self.weights, self.mask)
        layout, row = Layout("sampler_step", self.prediction), self.weights[(0,) * (self.weights.ndim - 1)]
        operands = {"prediction": self.prediction, "guidance": self.guidance, "terms": self.terms}
        for operand, x in (operands | {"weights": row, "mask": self.mask}).items():
            layout.require(x is None or x.is_contiguous(), f"the {operand}", "is not contiguous")

    @property
    def shape(self) -> str:
        return "sampler_step"  # one launch against PyTorch's seven, at any size

    @property
    def bytes_moved(self) -> int:
        return self.prediction.nbytes + self.terms.nbytes

    def run_vendor(self) -> Tensor:
        return VENDOR.sampler_step(self.prediction, self.guidance, self.terms, self.weights, self.mask)

    def plans(self, arch: Arch) -> list[SamplerPlan]:
        return [SamplerPlan(128)]

    def launch(self, arch: Arch, plan: SamplerPlan) -> Launch:
        blocks = ceil_div(self.terms.shape[1:].numel(), plan.threads)
        return Launch(Kernel.of("sampler_step", THREADS=plan.threads), [blocks], plan.threads)

    def run(self, device: Device, plan: SamplerPlan) -> Tensor:
        output = self.prediction.new_empty(self.terms.shape[1:])
        halves = self.prediction.view(-1, output.numel())
        arguments = {
            "unconditional": halves[0],
            "conditional": halves[-1],
            "guidance": self.guidance,
            "terms": self.terms,
            "weights": [self.weights] if self.mask is None else list(self.weights),
            "mask": self.mask,
            "output": output,
            "count": len(self.terms),
            "elements": output.numel(),
            "image_elements": output.shape[1:].numel(),
            "channels": output.shape[-1],
        }
        device.launch(self.launch(device.arch, plan), arguments)
        return output
