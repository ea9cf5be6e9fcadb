"""The making of an order's pictures, in two halves: the CPU's, and the worker's, which several may share."""

import time
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Protocol

from sdfast.engine import Engine, Result
from sdfast.errors import OutOfMemory, SdfastError, about
from sdfast.inputs.request import Request
from sdfast.inputs.sketches.scribble import picture_size
from sdfast.models.lora import split_weight
from sdfast.sampling.prepared import PreparedRequest
from sdfast.server import limits
from sdfast.server.failures import Failure, failure_of
from sdfast.server.menu import Files
from sdfast.server.orders import Order
from sdfast.server.pictures import Pictures
from sdfast.server.uploads import Uploads

_SHORT = 64 * 512 * 512  # the most that a job may cost to interrupt another: 8 guided steps at 1024x1024


class Report(Protocol):
    def __call__(self, doing: str, done: int | None = None, total: int | None = None) -> None: ...


# Runs some work, for which other models make room if they must.
WithinMemory = Callable[[Callable[[], Any]], Any]


class Generation:
    prepared: PreparedRequest

    def __init__(self, engine: Engine, order: Order, files: Files, within_memory: WithinMemory) -> None:
        self.engine, self.order, self.files, self.within_memory = engine, order, files, within_memory
        self.uploads = Uploads()
        self.seconds: dict[str, float] = {}  # by stage
        self._created = time.perf_counter()
        self._prepared_with: tuple[str, ...] | None = None

    def read(self) -> Request:
        """The request with its pictures, and its defaults filled in, unless it asks too much."""
        pictures = {name: self.uploads.open(name, content) for name, content in self.order.uploads.items()}
        with self.uploads.explained():
            request = self.order.request(pictures, self.files.controlnets)
            request = request.with_defaults(self.engine.model.defaults)
            width, height = picture_size(request)
        if request.count * width * height > limits.MEGAPIXELS * 10**6:
            raise Failure(
                "too_large",
                f"{request.count} images of {width}x{height} are past the limit of {limits.MEGAPIXELS} "
                "million pixels at a time: ask for fewer or smaller ones",
                ["count", "size"],
            )
        return request

    def prepare(self) -> None:
        began = time.perf_counter()
        request = self.read()
        read = time.perf_counter()
        self._prepare(request)
        self.seconds |= {"read": read - began, "prepare": time.perf_counter() - read}

    @property
    def count(self) -> int:
        return self.prepared.request.count

    @property
    def shape(self) -> Hashable:
        """Generations of one shape can share a batch. The stock pipeline takes one request at a time."""
        return (self.engine, self.files.loras, self.prepared.shape) if self.order.kernels else self

    @property
    def cost(self) -> int:
        """The pixels that pass through the UNet."""
        request, (width, height) = self.prepared.request, self.prepared.size
        return request.count * request.steps * (1 + (request.guidance > 1)) * width * height

    def may_interrupt(self, other: "Generation") -> bool:
        """Whether this is far shorter, and the other can keep its networks meanwhile."""
        if self.cost > min(other.cost / 2, _SHORT) or self.engine.model.low_memory:
            return False
        if self.engine.card is not other.engine.card:
            return True
        if not (self._packed and other._packed):
            return False
        return len(self._weights | other._weights) == 1 or self.engine.card.has_room_to_pack_again

    @property
    def _packed(self) -> bool:
        """Stock code keeps a picture's state in the pipeline."""
        packs = self.engine.card.packs.known.values()
        return self.order.kernels and not any(pack.fallbacks for pack in packs)

    @property
    def _weights(self) -> set[Hashable]:
        """Its images may differ in these, since a seed may choose a prompt's LoRAs."""
        common = self.engine.model.own_loras, self.files.loras, self.prepared.request.precision
        return {(common, prompts.loras) for prompts in self.prepared.prompts}

    def _prepare(self, request: Request) -> None:
        loras = self.engine.model.loras
        with self.uploads.explained():
            self.prepared = self.engine.prepare(request)
        self._prepared_with = loras if loras == self.engine.model.loras else None

    def _with_own_loras(self) -> PreparedRequest:
        """A prompt's notices depend on the LoRAs in place, which were perhaps another visitor's."""
        if self._prepared_with != self.files.loras:
            self._prepare(self.prepared.request)
        return self.prepared


def run_together(generations: Sequence[Generation], report: Report) -> list[Pictures]:
    """One batch, on the worker."""
    began, first = time.perf_counter(), generations[0]
    engine, kernels, loras = first.engine, first.order.kernels, first.files.loras

    def progress(done: int, total: int) -> None:
        report("Generating", done, total)
        # A job that passed may have chosen other LoRAs. Naming ours again applies them at our next batch.
        engine.model.loras = loras

    def run() -> list[Result]:
        use_loras(engine, loras, report)
        report("Generating")
        prepared = [generation._with_own_loras() for generation in generations]
        return engine.run(prepared, kernels, progress)

    with about(*(split_weight(lora)[0] for lora in loras)):
        results = first.within_memory(run)
    backend = engine.backend.name if kernels else None

    def labels(request: Request) -> list[dict[str, str]]:
        ran = {"Backend": backend or "stock"}
        return [engine.model.labels_for(request, index) | ran for index in range(request.count)]

    size, ended = sum(generation.count for generation in generations), time.perf_counter()
    for generation in generations:
        waited = began - generation._created - sum(generation.seconds.values())
        generation.seconds |= {"queue": waited, "batch": ended - began}
    return [
        Pictures(result, labels(result.request), backend, size, generation.seconds)
        for generation, result in zip(generations, results, strict=True)
    ]


def use_loras(engine: Engine, loras: tuple[str, ...], report: Report) -> None:
    """Every job starts with this, on the worker, so none gets the LoRAs of the visitor before."""
    if loras != engine.model.loras:
        report("Changing LoRAs")
        try:
            with about(*(split_weight(lora)[0] for lora in loras)):
                engine.set_loras(loras)
        except OutOfMemory:
            raise
        except SdfastError as error:
            raise failure_of(error, ["loras"]) from None
