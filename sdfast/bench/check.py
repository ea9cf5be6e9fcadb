"""One denoising step of ours and of stock's, each against the same step in float32."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from diffusers import DDIMScheduler
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from sdfast.engine import Engine
from sdfast.inputs.request import Request
from sdfast.models.pipeline import controlnets
from sdfast.sampling.prepared import make_batch

TIMESTEP = 500  # at the first ones a trained UNet mostly repeats its input
FLOAT32_ALLOWANCE = 1e-4  # a float32 model is its own reference, but our sums run in another order


class StepErrors(NamedTuple):
    """Each is the norm of the difference from the float32 prediction, over that prediction's norm."""

    ours: float
    stock: float

    @property
    def limit(self) -> float:
        return max(2 * self.stock, FLOAT32_ALLOWANCE)

    @property
    def passed(self) -> bool:
        return self.ours <= self.limit  # never with a NaN


def step_errors(engine: Engine, request: Request) -> StepErrors:
    """Checks the guided prediction of the engine's own loop. Nothing else may use the engine meanwhile.

    The limit is for an exact request.
    """
    job = engine.prepare(request.replace(steps=1, sampler="ddim", schedule="default", eta=0))
    engine.run([job])  # as a picture would, it moves to PyTorch's operations if the kernels cannot run
    with torch.no_grad(), _stopping_at_the_prediction(engine.model.pipe):
        with engine.stages(job, kernels=False) as stock:
            batch = make_batch(stock, [(job, index) for index in range(job.request.count)])
            theirs = stock.denoise(batch, None)
            with _in_float32(engine.model.pipe):
                exact = stock.denoise(batch, None)
        with engine.stages(job, kernels=True) as packed:
            ours = packed.denoise(batch, None)
    return StepErrors(*(((x.float() - exact).norm() / exact.norm()).item() for x in (ours, theirs)))


@contextmanager
def _stopping_at_the_prediction(pipe: Any) -> Iterator[None]:
    """A last DDIM step returns what it takes for the clean picture: here, the output of the model."""
    scheduler = pipe.scheduler
    pipe.scheduler = DDIMScheduler(prediction_type="sample", set_alpha_to_one=True, steps_offset=TIMESTEP)
    try:
        yield
    finally:
        pipe.scheduler = scheduler


@contextmanager
def _in_float32(pipe: Any) -> Iterator[None]:
    with ExitStack() as undo:
        for network in (pipe.unet, *controlnets(pipe)):
            undo.enter_context(network.register_forward_pre_hook(lambda _, inputs: _widen(inputs)))
        undo.enter_context(torch.backends.cudnn.flags(enabled=True, allow_tf32=False))
        undo.enter_context(_WideWeights())
        yield


class _WideWeights(TorchFunctionMode):
    """Widens one layer's weights at a time: a float32 copy of the model would not fit a small card."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in (F.conv2d, F.linear, F.group_norm, F.layer_norm, F.multi_head_attention_forward):
            args, kwargs = _widen((args, kwargs))
        return function(*args, **kwargs or {})


def _widen(values: Any) -> Any:
    return tree_map_only(Tensor, lambda x: x.float() if x.is_floating_point() else x, values)
