from concurrent.futures import Future
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
import torch
from cards import CARDS

from sdfast.backends.cuda import device, driver, tensor_maps


@pytest.fixture
def mock(monkeypatch, tmp_path):
    """An RTX card, or whichever `properties` names, whose driver and compiler only note their calls."""
    mock = MagicMock(properties=CARDS["RTX 3070"], ordered=[])

    def order(build, urgent):
        mock.ordered += [build.kernel] * urgent
        future = Future()
        future.set_result(b"")
        return future

    monkeypatch.setenv("SDFAST_CACHE", str(tmp_path))
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: mock.properties)
    monkeypatch.setattr(device.Device, "stream", 0)
    monkeypatch.setattr(device.Device, "wait_for_stream", mock.wait_for_stream)
    monkeypatch.setattr(device, "compilers", lambda: SimpleNamespace(order=order))
    monkeypatch.setattr(driver, "_context", lambda index: None)
    # A MagicMock's calls are slow, and a network makes thousands.
    calls = SimpleNamespace(cuCtxPushCurrent=id, cuCtxPopCurrent=int)
    monkeypatch.setattr(driver, "driver", calls)
    monkeypatch.setattr(device, "driver", mock.driver)
    for module in (driver, device):
        monkeypatch.setattr(module, "checked", lambda result: 0)
    for name in ("tiles", "windows"):
        monkeypatch.setattr(tensor_maps, name, lambda *arguments: b"")
    return mock
