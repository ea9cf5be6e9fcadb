"""Keeps the GPU busy: while it makes one batch, threads read the next ones and write the last."""

import math
import os
import re
import threading
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from itertools import groupby
from pathlib import Path
from typing import Any

from sdfast.batch.manifest import Record, describe
from sdfast.batch.output import Output
from sdfast.batch.plan import Picture
from sdfast.engine import Engine, PreparedRequest, Result
from sdfast.errors import SdfastError
from sdfast.inputs.parameters.png import picture_texts
from sdfast.inputs.parameters.saving import save_picture
from sdfast.models.sources.hashes import file_hash

_THREADS = min(4, os.cpu_count() or 1)  # for reading, and as many for writing
_USUAL_BATCH = 8
_OUT_OF_MEMORY = "DefaultCPUAllocator|bad_alloc|Insufficient memory"

Batch = list[tuple[Picture, PreparedRequest]]


class Runner:
    """`report` hears of each picture once it is saved or has failed, from one thread at a time."""

    def __init__(
        self,
        engine: Engine,
        output: Output,
        report: Callable[[Picture, Record], None],
        kernels: bool = True,
        batch_size: int | None = None,
    ) -> None:
        self._engine, self._output, self._report = engine, output, report
        self._kernels, self._batch_size = kernels, batch_size
        self._reporting = threading.Lock()
        self._on_gpu = engine.model.device.type == "cuda"
        self._pads = self._on_gpu and kernels and not engine.model.low_memory
        self._full_shape: Hashable = None
        self._fitting: dict[Hashable, int] = {}

    def batch_size(self, job: PreparedRequest) -> int:
        """By default as many as fit in memory, up to eight. A CPU batches only small pictures."""
        if job.shape not in self._fitting:
            wanted = (
                _USUAL_BATCH if self._on_gpu else min(_USUAL_BATCH, max(512**2 // math.prod(job.size), 1))
            )
            self._fitting[job.shape] = self._engine.images_at_once(job, wanted, self._kernels)
        return self._batch_size or self._fitting[job.shape]

    def run(self, pictures: Iterable[Picture]) -> None:
        """A job's own fault fails that job. Any other ends the run, once finished pictures are saved."""
        of_flags = self._engine.model.loras
        for of_row, group in groupby(pictures, key=lambda picture: picture.row.loras):
            self._run_with(of_flags if of_row is None else of_row, group)

    def _run_with(self, loras: tuple[str, ...], pictures: Iterable[Picture]) -> None:
        try:
            if loras != self._engine.model.loras:
                self._engine.set_loras(loras)
        except SdfastError as error:
            for picture in pictures:
                self._finish(picture, error=str(error))
            return
        saving: deque[Future[None]] = deque()
        with ThreadPoolExecutor(_THREADS) as readers, ThreadPoolExecutor(_THREADS) as writers:
            for batch in self._batches(self._prepared(pictures, readers)):
                for picture, result, milliseconds in self._generate(batch):
                    saving.append(writers.submit(self._save, picture, result, milliseconds))
                while saving and (saving[0].done() or len(saving) > 2 * len(batch) + _THREADS):
                    saving.popleft().result()
            for future in saving:
                future.result()

    def _prepared(
        self, pictures: Iterable[Picture], readers: ThreadPoolExecutor
    ) -> Iterator[tuple[Picture, PreparedRequest]]:
        def prepare(picture: Picture) -> tuple[Picture, PreparedRequest] | None:
            assert picture.request
            try:
                with _within_memory():
                    job = self._engine.prepare(picture.request)
                picture.row.check_unchanged()
                return picture, job
            except SdfastError as error:
                self._finish(picture, error=str(error))
                return None

        ahead: deque[Future[tuple[Picture, PreparedRequest] | None]] = deque()
        for picture in pictures:
            ahead.append(readers.submit(prepare, picture))
            if len(ahead) > 2 * (self._batch_size or _USUAL_BATCH) and (ready := ahead.popleft().result()):
                yield ready
        yield from filter(None, (future.result() for future in ahead))

    def _batches(self, prepared: Iterable[tuple[Picture, PreparedRequest]]) -> Iterator[Batch]:
        """A group can still hold a few shapes: long prompts and rotated photos show only when prepared."""
        for _, group in groupby(prepared, key=lambda item: item[0].group):
            waiting: dict[Hashable, Batch] = {}
            for picture, job in group:
                waiting.setdefault(job.shape, []).append((picture, job))
                if len(waiting[job.shape]) == self.batch_size(job):
                    yield waiting.pop(job.shape)
            yield from waiting.values()

    def _generate(self, batch: Batch, pad: bool = True) -> Iterator[tuple[Picture, Result, float]]:
        jobs = [job for _, job in batch]
        spare = self.batch_size(jobs[0]) - len(jobs)
        if not spare:
            self._full_shape = jobs[0].shape
        elif pad and self._pads and jobs[0].shape == self._full_shape:
            jobs += jobs[-1:] * spare  # quicker than choosing kernels and capturing a graph for one more size
        try:
            with _within_memory():
                results = self._engine.run(jobs, self._kernels)
        except SdfastError as error:
            fault = str(error)  # the error itself would keep the failed batch's tensors
        else:
            milliseconds = sum(results[0].timings.values()) / len(jobs)
            for (picture, _), result in zip(batch, results, strict=False):
                yield picture, result, milliseconds
            return
        if len(batch) == 1:
            self._finish(batch[0][0], error=fault)
        else:
            for item in batch:  # alone, only the job at fault fails
                yield from self._generate([item], pad=False)

    def _save(self, picture: Picture, result: Result, milliseconds: float) -> None:
        if changed := _changed_lora(picture):  # the engine reads such a file again
            self._finish(picture, error=f"{changed} changed during the run: run again to use the new file")
            return
        image, file = result.images[0], picture.file
        texts = picture_texts(result.request, result.control, picture.labels) if picture.metadata else {}
        notices = result.notices + save_picture(image, self._output.folder / file, texts)
        self._finish(
            picture, file=file, size=image.size, milliseconds=round(milliseconds, 1), notices=notices
        )

    def _finish(self, picture: Picture, **outcome: Any) -> None:
        record = describe(picture, **outcome)
        self._output.record(record)
        with self._reporting:
            self._report(picture, record)


def _changed_lora(picture: Picture) -> Path | None:
    for file, then in picture.lora_hashes.items():
        with suppress(SdfastError):  # one that was deleted stays applied
            if file_hash(file) != then:
                return file
    return None


@contextmanager
def _within_memory() -> Iterator[None]:
    """The host's memory running out is the job's fault. PyTorch and OpenCV have no class for it."""
    try:
        yield
    except Exception as error:
        if isinstance(error, MemoryError) or re.search(_OUT_OF_MEMORY, str(error)):
            raise SdfastError("out of memory: try a smaller size, or close other programs") from None
        raise
