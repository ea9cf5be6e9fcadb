"""The pictures, prompts and marks with which the mini model is trained and judged."""

import random
from itertools import permutations

import numpy as np
import pytest
import torch
from torch import nn

from tools.mini.loop import Budget, fit
from tools.mini.marks import mark
from tools.mini.optimizer import Optimizer
from tools.mini.pictures import random_examples
from tools.mini.prompts import make_tokenizer, random_prompt
from tools.mini.subjects import COLOURS, MATERIALS, UNSAID

NAMES = list(COLOURS)
PAIRS = random.Random(0).sample(list(permutations(range(len(COLOURS)), 2)), 20)
SUBJECTS = torch.tensor([(*pair, index % len(MATERIALS)) for index, pair in enumerate(PAIRS)])


def paint(subjects):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return random_examples(subjects)


def marks_of(pictures, inside):
    return [mark(picture, mask) for picture, mask in zip(pictures.numpy(), inside.numpy(), strict=True)]


@pytest.fixture(scope="module")
def examples():
    return paint(SUBJECTS)


def test_training_pictures_get_near_perfect_marks(examples):
    marks = marks_of(examples.pictures, examples.inside)
    assert np.median([m.overlap for m in marks]) > 0.96
    assert [m.colours for m in marks] == [(NAMES[a], NAMES[b]) for a, b in PAIRS]


def test_swapped_colours_are_marked_wrong(examples):
    swapped = paint(SUBJECTS[:, [1, 0, 2]])
    assert torch.equal(swapped.strokes, examples.strokes)
    for marks, (a, b) in zip(marks_of(swapped.pictures, swapped.inside), PAIRS, strict=True):
        assert marks.colours == (NAMES[b], NAMES[a])


def test_an_object_in_the_wrong_place_is_marked_down(examples):
    marks = marks_of(examples.pictures.roll(80, dims=2), examples.inside)
    assert np.median([m.overlap for m in marks]) < 0.5


def test_strokes_lie_on_the_object(examples):
    near = nn.functional.max_pool2d(examples.inside.float(), 13, stride=1, padding=6).bool()
    assert examples.strokes.flatten(1).any(dim=1).all()
    assert near[examples.strokes].float().mean() > 0.99


def test_a_prompt_has_one_token_for_each_labelled_colour():
    rng, tokenizer = random.Random(0), make_tokenizer()
    for word in (*COLOURS, *MATERIALS, "background"):
        assert tokenizer.tokenize(word) == [f"{word}</w>"]
    for _ in range(300):
        prompt, labels = random_prompt(rng, chatter=4)
        named = [word for word in prompt.replace(",", " ").split() if word in COLOURS]
        assert sorted(named) == sorted(NAMES[label] for label in labels[:2] if label != UNSAID)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_fitting_moves_every_weight_and_lowers_the_loss(dtype):
    torch.manual_seed(0)
    network = nn.Sequential(nn.Conv2d(3, 16, 3), nn.SiLU(), nn.Conv2d(16, 32, 3), nn.Conv2d(32, 3, 1))
    first = [weight.detach().clone() for weight in network.parameters()]
    images = torch.randn(8, 3, 12, 12)

    def loss(dtype=dtype):
        return (network(images.to(dtype)) - images[..., 2:-2, 2:-2]).square().mean()

    before = loss(torch.float32).item()
    optimizer = Optimizer(network, dtype)
    fit("test", optimizer, loss, Budget(0, steps=120))
    optimizer.finish()
    assert loss(torch.float32) < 0.1 * before
    assert not any(map(torch.equal, first, network.parameters()))
