import os

import pytest
import torch
from PIL import Image, ImageDraw


def pytest_collection_modifyitems(items):
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    """Keep compiled kernels and tuning results out of the user's own cache."""
    os.environ.setdefault("SDFAST_CACHE", str(tmp_path_factory.mktemp("cache")))


@pytest.fixture(scope="session")
def make_pipe():
    """A factory of fresh tiny pipelines, all with the same weights on one device."""
    from sdfast.models.random import random_pipeline

    return lambda device="cpu", dtype=torch.float32: random_pipeline("tiny", device, dtype)


@pytest.fixture(scope="session")
def tiny_model(make_pipe, tmp_path_factory):
    """The folder of a tiny pipeline, ControlNet included, to pass as --model."""
    folder = tmp_path_factory.mktemp("models") / "tiny"
    make_pipe().save_pretrained(folder)
    return folder


@pytest.fixture
def scribble():
    """A house under the sun, black on white, 512x512."""
    image = Image.new("RGB", (512, 512), "white")
    draw = ImageDraw.Draw(image)
    draw.rectangle((100, 260, 340, 450), outline="black", width=6)
    draw.line((80, 270, 220, 120, 360, 270), fill="black", width=6)
    draw.ellipse((380, 50, 470, 140), outline="black", width=4)
    return image
