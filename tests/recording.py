"""Stand-ins for what only a GPU has, so that the code around graphs and parked weights runs anywhere."""

import weakref

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from sdfast.backends.reference import Backend


class Tape(TorchDispatchMode):
    """Like a CUDA graph, it repeats operators on the memory that they first saw, and none of the Python."""

    def __init__(self):
        super().__init__()
        self.operations = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        assert operator is not torch.ops.aten._local_scalar_dense.default, "a graph cannot wait for a value"
        outputs = operator(*args, **kwargs or {})
        if not operator.is_view:
            self.operations.append(
                (operator, *tree_map_only(torch.Tensor, torch.detach, (args, kwargs or {}, outputs)))
            )
        return outputs

    @torch.inference_mode(False)
    @torch.no_grad()
    def replay(self):
        for operator, args, kwargs, outputs in self.operations:
            for target, value in zip(
                tree_leaves(outputs), tree_leaves(operator(*args, **kwargs)), strict=True
            ):
                if isinstance(target, torch.Tensor) and target.data_ptr() != value.data_ptr():
                    target.copy_(value)


class TapeRecorder:
    def __init__(self):
        self.tapes = weakref.WeakSet()

    def record(self, work):
        with Tape() as tape:
            outputs = work()
        for output in tree_leaves(outputs):  # recording a graph computes nothing
            output.fill_(float("nan") if output.is_floating_point() else 1)
        self.tapes.add(tape)
        return tape.replay, outputs


class Parking:
    """Gives the `torch` backend a second memory to park weights in, and tells which tensors lie there."""

    def __init__(self, monkeypatch):
        self._storages = weakref.WeakSet()
        monkeypatch.setattr(Backend, "park", self._park)
        monkeypatch.setattr(Backend, "lasting", lambda _, weight: weight.clone())
        monkeypatch.setattr(Backend, "is_parked", lambda _, weight: self.holds(weight))

    def _park(self, weight):
        parked = weight if self.holds(weight) else weight.clone()
        self._storages.add(parked.untyped_storage())
        return parked

    def holds(self, tensor):
        return tensor.untyped_storage() in self._storages
