from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
import torch

from sdfast.backends.cuda import card, choices, tensor_maps


@pytest.fixture
def mock(monkeypatch, tmp_path):
    """An RTX card, which no table covers, whose driver, compiler and races only note their calls."""
    mock = MagicMock()
    mock.race.side_effect = lambda call, runners, turn: list(range(len(runners)))
    mock.properties = SimpleNamespace(name="RTX", multi_processor_count=46, major=8, minor=6)
    monkeypatch.setenv("SDFAST_CACHE", str(tmp_path))
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: mock.properties)
    monkeypatch.setattr(card.Card, "stream", 0)
    for name in ("driver", "checked", "compile_variant"):
        monkeypatch.setattr(card, name, getattr(mock, name))
    for name in ("tiles", "windows"):
        monkeypatch.setattr(tensor_maps, name, lambda *arguments: b"")
    monkeypatch.setattr(choices, "race", mock.race)
    return mock
