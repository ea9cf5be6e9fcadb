"""A rehearsal orders a network's kernels together, and leaves the real run as it was. Needs no GPU."""

import pytest
import torch

from sdfast.backends.cuda import CudaBackend
from sdfast.backends.graphs import rehearse
from sdfast.blocks.networks import UNet
from sdfast.blocks.packing import Packer


@pytest.mark.parametrize("force", [False, True])
def test_the_real_run_needs_no_kernel_that_the_rehearsal_did_not_order(make_pipe, mock, force):
    model = make_pipe("cpu", torch.float16).unet.requires_grad_(False)
    shapes = {"latents": (2, 32, 32, 4), "time": (1, 128), "text": (2, 77, 32)}
    inputs = {name: torch.zeros(shape).half() for name, shape in shapes.items()} | {"residuals": []}
    backend = CudaBackend(torch.device("cpu"), force=force)
    forward = UNet(model, Packer(backend, 1.0)).forward

    rehearse(forward, inputs)
    ordered = set(backend.card._cubins)
    assert len(ordered) > 10
    assert not (mock.driver.cuLaunchKernelEx.called or mock.race.called or backend.routes())

    forward(**inputs)
    assert set(backend.card._modules) == ordered
    assert mock.compile_variant.call_count == len(ordered)
    assert mock.driver.cuLaunchKernelEx.call_count >= len(backend.routes()) > 10
    assert mock.race.call_count == (0 if force else len(backend.routes()))
