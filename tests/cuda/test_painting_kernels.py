"""Painting, masks, references and more ControlNets on our kernels and graphs, against stock diffusers."""

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw

from sdfast import Engine, Request
from sdfast.models import Model
from sdfast.models.catalog import Recipe
from sdfast.models.parts.extras import Extras

pytestmark = pytest.mark.gpu


def drawn(mode, ground, colour):
    image = Image.new(mode, (128, 128), ground)
    ImageDraw.Draw(image).ellipse((16, 24, 90, 100), colour)
    return image


IMAGE, DABS, MASK = drawn("RGB", "blue", "red"), drawn("RGBA", 0, "red"), drawn("L", 0, 255).rotate(180)
USES = {
    "image": {"image": IMAGE},
    "image-alone": {"image": IMAGE, "scribble": None, "count": 2},
    "dabs": {"image": DABS},
    "mask": {"image": IMAGE, "mask": MASK, "sampler": "euler-a"},
    "dabs-and-mask": {"image": DABS, "mask": MASK},
    "reference": {"reference": IMAGE, "reference_strength": 1},
    "unguided-reference": {"reference": IMAGE, "reference_strength": 1, "guidance": 1},
    "two-controlnets": {"controls": {"model": 0, "map": IMAGE, "end": 0.75}},
}


@pytest.fixture(scope="module", params=["make_pipe", "make_sdxl_pipe"])
def engine(request):
    pipe = request.getfixturevalue(request.param)("cuda", torch.float16)
    return Engine(Model(pipe, extras=Extras(Recipe(image_encoder="random:tiny"))), force=True)


def error(images, references):
    """The root mean square, in levels."""
    return np.sqrt(np.square(np.array(images, float) - np.array(references, float)).mean())


@pytest.mark.parametrize("use", USES)
def test_it_is_far_nearer_to_stocks_picture_than_one_of_other_pictures_is(engine, scribble, use):
    request = Request(scribble=scribble, prompt="a house", seed=1, size=128, steps=4, guidance=2, denoise=0.5)
    request = request.replace(**USES[use])
    turned = {name: USES[use][name].rotate(90) for name in ("image", "reference") if name in USES[use]}
    turned |= {"reference": MASK} if "reference" in turned else {}
    maps = [dict(control) | {"map": MASK} for control in request.controls]
    other, ours = engine.generate(request.replace(**turned, controls=maps)), engine.generate(request)
    stock = engine.generate(request, kernels=False)
    errors = error(ours.images, stock.images), error(other.images, stock.images)
    print("from stock {:.2f}; with other pictures {:.2f}".format(*errors))
    assert ours.notices == []
    assert errors[0] < 0.35 * errors[1]
    assert engine.generate(request).images == ours.images
