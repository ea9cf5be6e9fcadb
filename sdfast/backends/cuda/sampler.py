"""Guidance and the sampler's update."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from sdfast.backends.cuda.call import VENDOR, Call, ceil_div, dense
from sdfast.backends.cuda.card import Card
from sdfast.backends.cuda.compiler import Variant


class SamplerPlan(NamedTuple):
    threads: int


@dataclass(eq=False)
class SamplerStep(Call):
    x: Tensor  # the prediction
    guidance: Tensor
    terms: Tensor
    weights: Tensor

    @property
    def key(self) -> str:
        return "sampler_step"  # one launch against PyTorch's seven, at any shape

    @property
    def bytes_moved(self) -> int:
        return self.x.nbytes + self.terms.nbytes

    def run_vendor(self) -> Tensor:
        return VENDOR.sampler_step(self.x, self.guidance, self.terms, self.weights)

    def plans(self, card: Card) -> list[SamplerPlan]:
        return [SamplerPlan(128)]

    def variant(self, card: Card, plan: SamplerPlan) -> Variant:
        return self._variant("sampler_step", THREADS=plan.threads)

    def run(self, card: Card, plan: SamplerPlan) -> Tensor:
        output = self.x.new_empty(self.terms.shape[1:])
        halves = dense(self.x).view(-1, output.numel())
        arguments = {
            "unconditional": halves[0],
            "conditional": halves[-1],
            "guidance": self.guidance.contiguous(),
            "terms": self.terms,
            "weights": self.weights.contiguous(),
            "output": output,
            "count": len(self.terms),
            "elements": output.numel(),
            "image_elements": output[0].numel(),
        }
        card.launch(
            self.variant(card, plan), arguments, [ceil_div(output.numel(), plan.threads)], plan.threads
        )
        return output
