"""What the packed networks of one pipeline share, and the packed model that they make together."""

import gc
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from sdfast.adapter.forwards import FusedForward
from sdfast.adapter.tracker import tracker_of
from sdfast.backends import create_backend, why_no_kernels
from sdfast.backends.graphs import GraphCache
from sdfast.backends.reference import Backend
from sdfast.backends.streams import WHOLE_DEVICE
from sdfast.blocks.packing import Unsupported, has_hooks, require
from sdfast.errors import KernelError
from sdfast.inputs.request import Precision
from sdfast.models.family import family_of
from sdfast.models.pipeline import controlnets
from sdfast.sampling.conditioners import ControlNetConditioner
from sdfast.sampling.loop import Denoiser
from sdfast.sampling.packed import PackedModel

logger = logging.getLogger("sdfast")


class Edited(Exception):
    """The pipeline is no longer what a picture was started on."""


class Accelerator:
    def __init__(
        self, backend: str | None = None, force: bool = False, precision: Precision = "exact"
    ) -> None:
        self.backend_name, self.force, self.precision = backend, force, precision
        self.fallbacks: list[str] = []  # everything so far that ran on other code than ours, and why
        self._headroom = 0
        self._backends: dict[tuple[torch.device, torch.dtype], Backend] = {}
        self._graphs: dict[tuple[torch.device, type | None], GraphCache] = {}
        self._model: PackedModel | None = None
        self._denoiser: tuple[list[Any], Denoiser] | None = None  # with the networks that it is made of

    def __reduce__(self) -> tuple[Any, ...]:
        """A copied pipeline starts with empty caches."""
        return Accelerator, (self.backend_name, self.force, self.precision)

    @property
    def recipe(self) -> tuple[object, ...]:
        """Whatever was packed under another one has to be packed again."""
        return self.backend_name, self._headroom

    @contextmanager
    def working_in(self, precision: Precision) -> Iterator[None]:
        """The denoiser is packed again when it is next used in another precision, and no sooner."""
        before, self.precision = self.precision, precision
        try:
            yield
        finally:
            self.precision = before

    def leave_free(self, ops: Backend, headroom: int) -> None:
        """The low-memory mode. Its headroom only grows, so that two sizes in turn do not pack each time."""
        self._headroom = max(self._headroom, headroom)
        ops.leave_free(self._headroom)

    def backend_for(self, weight: Tensor) -> Backend:
        place = (weight.device, weight.dtype)
        if place not in self._backends:
            try:
                self._backends[place] = create_backend(self.backend_name, *place, self.force)
            except KernelError as error:
                self.do_without_kernels(error)
                return self.backend_for(weight)
            if self.backend_name is None and weight.is_cuda and (obstacle := why_no_kernels(*place)):
                self.report(f"PyTorch's operations stand in for the CUDA kernels: {obstacle}")
        return self._backends[place]

    def graphs_for(self, device: torch.device, user: type | None = None) -> GraphCache:
        """A `user` has its own, which can run beside the others."""
        if (device, user) not in self._graphs:
            self._graphs[device, user] = GraphCache(device)
        return self._graphs[device, user]

    def do_without_kernels(self, error: KernelError) -> None:
        """Moves to PyTorch's operations, unless the kernels were asked for by name."""
        if self.backend_name or self.force:
            raise error
        self.backend_name, self._backends = "torch", {}
        self.report(f"PyTorch's operations stand in, because {error}")

    def report(self, fallback: str) -> None:
        if fallback not in self.fallbacks:
            self.fallbacks.append(fallback)
            logger.warning(fallback)

    def packed_model(self, pipe: Any, trusting: bool = False) -> PackedModel:
        """The model that an installed pipeline makes now: the last one again, unless it has been edited.

        Looking for edits takes milliseconds. With `trusting`, that is left to a later `verify`, for which the
        GPU need not wait.
        """
        denoiser = self._denoiser_of(pipe, trusting)  # it has the first claim on the card
        family = family_of(pipe)
        text = {name: self._optional(getattr(pipe, name), trusting) for name in family.text_encoders}
        coders = (self._optional(coder, trusting) for coder in (pipe.vae.encoder, pipe.vae.decoder))
        model = PackedModel(family, text, denoiser, *coders)
        if model != self._model:
            self._model = model
        return self._model

    def verify(self, pipe: Any) -> None:
        """Raises Edited if a trusted model is out of date."""
        text = (getattr(pipe, name) for name in family_of(pipe).text_encoders)
        trackers = map(tracker_of, (pipe.unet, *controlnets(pipe), *text, pipe.vae.encoder, pipe.vae.decoder))
        answers = {tracker: tracker.look_for_edits() for tracker in trackers if tracker}  # before any wait
        if edited := [tracker for tracker, answer in answers.items() if answer]:
            for tracker in edited:
                tracker.drop()
            raise Edited

    def make_room(self, pipe: Any = None) -> None:
        """Frees the graphs' memory and, given the pipeline, that of its text encoders, which work least."""
        with WHOLE_DEVICE:
            for graphs in self._graphs.values():
                graphs.clear()
            for name in family_of(pipe).text_encoders if pipe else ():
                if tracker := tracker_of(getattr(pipe, name)):
                    tracker.park()
            gc.collect()
            torch.cuda.empty_cache()

    def forget(self, network: object) -> None:
        """Lets go of all that is built on a packed network, so that its weights and graphs are freed."""
        self._model = None
        if self._denoiser and network in self._denoiser[0]:
            self._denoiser = None

    def _denoiser_of(self, pipe: Any, trusting: bool) -> Denoiser | None:
        try:
            networks = [self._network(module, trusting) for module in (pipe.unet, *controlnets(pipe))]
            if self._denoiser is None or self._denoiser[0] != networks:
                unet, *others = networks
                conditioners = [ControlNetConditioner(network, place) for place, network in enumerate(others)]
                self._denoiser = networks, Denoiser(unet, conditioners, self.graphs_for(unet.device))
            return self._denoiser[1]
        except Unsupported as reason:
            if trusting:  # the reason may be gone
                return self._denoiser_of(pipe, False)
            self.report(f"the denoising loop runs on stock code: {reason}")
            return None

    def _optional(self, module: Any, trusting: bool) -> Any:
        try:
            return None if module is None else self._network(module, trusting)
        except Unsupported:
            return None  # its own forward reports whatever it cannot accelerate

    def _network(self, module: Any, trusting: bool) -> Any:
        tracker, name = tracker_of(module), type(module).__name__
        require(tracker, f"{name} is not accelerated")
        assert tracker is not None
        require(tracker.accelerator is self, f"{name} was accelerated with another pipeline")
        network = tracker.network(trusting=trusting)
        wrapped = not isinstance(vars(module).get("forward"), FusedForward | None)
        require(not (wrapped or has_hooks(module)), f"{name} is hooked")
        return network
