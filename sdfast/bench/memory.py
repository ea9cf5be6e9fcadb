"""One side's peak of GPU memory, in a process that other sides have used too."""

import torch

from sdfast.memory import idle_in_graphs
from sdfast.models import Model
from sdfast.models.pipeline import controlnets, networks
from sdfast.models.residence import weight_bytes


class MemoryMeter:
    """Counts a pipeline's weights and all that is allocated from now on, CUDA graphs' pools included.

    With `inherits` it counts a running engine's packed weights and graphs, and not stock's copy beside them.
    """

    def __init__(self, model: Model, inherits: bool = False) -> None:
        self._device, pipe = model.device, model.pipe
        self._foreign, self._idle = 0, [pipe.unet, pipe.vae, *controlnets(pipe)] * inherits
        if self._device.type == "cuda" and not inherits:
            in_use = torch.cuda.memory_allocated(self._device) + self._idle_in_graphs()
            self._foreign = in_use - sum(weight_bytes(each, self._device) for each in networks(pipe))

    def reset_peak(self) -> None:
        if self._device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(self._device)

    def peak(self) -> int | None:
        if self._device.type != "cuda":
            return None
        foreign = self._foreign + sum(weight_bytes(each, self._device) for each in set(self._idle))
        return torch.cuda.max_memory_allocated(self._device) + self._idle_in_graphs() - foreign

    def _idle_in_graphs(self) -> int:
        torch.cuda.empty_cache()  # drops the pools whose graphs are gone
        return idle_in_graphs(self._device).total()
