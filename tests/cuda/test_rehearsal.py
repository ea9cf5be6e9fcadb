"""A rehearsal orders a network's kernels together, and leaves the real run as it was. Needs no GPU."""

from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
import torch

from sdfast.backends.cuda import CudaBackend, card, choices
from sdfast.backends.graphs import rehearse
from sdfast.blocks.networks import UNet
from sdfast.blocks.packing import Packer


@pytest.fixture
def mock(monkeypatch, tmp_path):
    """An RTX card, which no table covers, whose driver, compiler and races only note their calls."""
    mock = MagicMock()
    mock.race.side_effect = lambda call, runners, turn: list(range(len(runners)))
    properties = SimpleNamespace(name="RTX", multi_processor_count=46, major=8, minor=6)
    monkeypatch.setenv("SDFAST_CACHE", str(tmp_path))
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: properties)
    monkeypatch.setattr(card.Card, "stream", 0)
    for name in ("driver", "checked", "compile_variant"):
        monkeypatch.setattr(card, name, getattr(mock, name))
    monkeypatch.setattr(choices, "race", mock.race)
    return mock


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
