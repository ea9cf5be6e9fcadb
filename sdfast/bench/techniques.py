"""The two ways between stock and sdfast. Each keeps diffusers' loop, and changes how its networks run."""

from collections.abc import Callable
from contextlib import ExitStack
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

from diffusers import ControlNetUnionModel

from sdfast.adapter.forwards import ControlNetForward, UNetForward, UnionForward
from sdfast.backends.graphs import GraphCache
from sdfast.bench.peer import Replayed
from sdfast.engine import Engine, Result
from sdfast.errors import SdfastError
from sdfast.inputs.request import Request
from sdfast.models.pipeline import controlnets
from sdfast.sampling.spec import Progress


class Technique:
    """Stock's pipeline, with another `forward` for the UNet and the ControlNets while it makes a picture."""

    def __init__(self, engine: Engine) -> None:
        self.engine, self.graphs = engine, GraphCache(engine.model.device)
        self.networks = [engine.model.pipe.unet, *controlnets(engine.model.pipe)]
        self._forwards = {network: self._forward(network) for network in self.networks}

    def generate(self, request: Request, progress: Progress | None = None) -> Result:
        with ExitStack() as undo:
            for network, forward in self._forwards.items():
                undo.enter_context(patch.object(network, "forward", forward))
            return self.engine.generate(request, kernels=False, progress=progress)

    def _forward(self, network: Any) -> Callable[..., Any]:
        raise NotImplementedError


class WithGraphs(Technique):
    """Stock's own operations, recorded once and then replayed."""

    def __init__(self, engine: Engine) -> None:
        super().__init__(engine)
        # A graph reads weights by their addresses, so keep that memory even if the engine moves the networks.
        self._weights = [x for network in self.networks for x in network.state_dict().values()]

    def _forward(self, network: Any) -> Callable[..., Any]:
        if self.graphs.recorder is None:
            raise SdfastError("CUDA graphs need an NVIDIA GPU")
        return Replayed(network.forward, self.graphs.recorder, self.engine.model.device)


class WithKernels(Technique):
    """The engine's packed networks, called as `accelerate` calls its own, so that none is packed twice."""

    def _forward(self, network: Any) -> Callable[..., Any]:
        def packed(*_: object) -> Any:
            if not ((pack := self.engine.card.packs.known.get(network)) and pack.network):
                raise SdfastError(f"{type(network).__name__} is not packed")
            return pack.network

        def refuse(reason: str) -> None:
            raise SdfastError(reason)  # the time would be stock's

        accelerator = SimpleNamespace(
            graphs=lambda device: self.graphs, guarded=lambda run: run(), log=refuse
        )
        tracker: Any = SimpleNamespace(module=network, network=packed, accelerator=accelerator, snapshot=None)
        if network is self.networks[0]:
            return UNetForward(tracker)
        return (UnionForward if isinstance(network, ControlNetUnionModel) else ControlNetForward)(tracker)
