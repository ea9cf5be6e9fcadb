"""Records CUDA graphs under either of ComfyUI's allocators, and in pieces where a node's code must run.

With cudaMallocAsync, its usual one, allocating and freeing become part of a graph.
"""

from collections.abc import Callable, Hashable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from sdfast.backends.recorder import Recorder
from sdfast.backends.streams import Streams

Piece = Callable[[], Any]


class PieceRecorder(Recorder):
    def __init__(self, streams: Streams) -> None:
        super().__init__(streams)
        self._pieces: list[Piece] | None = None  # of the recording that is under way
        self._buffers: dict[Hashable, list[Tensor]] = {}  # through which a node's code is called
        self._capture: Any = None

    def record(self, work: Callable[[], Any]) -> tuple[Callable[[], None], Any]:
        """The work returns a tensor or a list of them."""
        self._buffers, pieces = {}, list[Piece]()
        outputs = work()  # a rehearsal makes all that outlives a replay, which no graph should allocate
        with self._undisturbed(), ExitStack() as afterwards:
            afterwards.callback(self._forget)
            afterwards.callback(self._end)
            self._pieces = pieces
            self._capture = self._begin_capture()
            _fill(outputs, work())

        def replay() -> None:
            for piece in pieces:
                piece()

        return replay, outputs

    def interrupt(self, work: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        """Stands for `work(*inputs)`, which only replays call. Its result is shaped like its first input."""
        shapes = tuple(x.shape for x in inputs)
        if self._pieces is None:
            self._buffers[shapes] = [x.new_empty(x.shape) for x in inputs]
            return inputs[0]
        buffers = self._buffers[shapes]
        _fill(buffers, list(inputs))
        self._end()
        self._pieces.append(lambda: buffers[0].copy_(work(*map(torch.clone, buffers))))
        self._capture = self._begin_capture()
        return buffers[0]

    def _end(self) -> None:
        capture, self._capture = self._capture, None
        if capture is not None and self._pieces is not None:
            self._pieces.append(self._end_capture(capture))

    def _forget(self) -> None:
        self._pieces, self._buffers = None, {}


def _fill(targets: Any, values: Any) -> None:
    if isinstance(targets, Tensor):
        targets, values = [targets], [values]
    for target, value in zip(targets, values, strict=True):
        target.copy_(value)
