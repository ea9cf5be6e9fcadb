"""A stand-in for CUDA graphs, so that the code around them runs anywhere."""

import weakref

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only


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
    pool = None

    def __init__(self):
        self.tapes = weakref.WeakSet()

    def record(self, work):
        with Tape() as tape:
            outputs = work()
        for output in tree_leaves(outputs):  # recording a graph computes nothing
            output.fill_(float("nan") if output.is_floating_point() else 1)
        self.tapes.add(tape)
        return tape.replay, outputs
