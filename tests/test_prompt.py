import random

import numpy as np
import pytest
import torch

from sdfast import Engine, Request, SdfastError
from sdfast.inputs.prompts.tokens import tokenize
from sdfast.inputs.prompts.weights import parse_weights


@pytest.fixture(scope="module")
def engine(make_pipe):
    return Engine(make_pipe())


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("", [("", 1)]),
        ("a (red) [car]", [("a ", 1), ("red", 1.1), (" ", 1), ("car", 1 / 1.1)]),
        ("(a ((b)) c: .5 )", [("a ", 0.5), ("b", 0.5 * 1.21), (" c", 0.5)]),
        (r"kirby \(game\) 16:9", [("kirby (game) 16:9", 1)]),
        ("smile :) (open [", [("smile :) (open [", 1)]),
        ("(time: noon)", [("time: noon", 1.1)]),
    ],
)
def test_weights(text, expected):
    assert parse_weights(text) == [(phrase, pytest.approx(weight)) for phrase, weight in expected]


def test_no_arrangement_of_brackets_loses_a_letter():
    generator = random.Random(0)
    for _ in range(500):
        text = "".join(generator.choices("()[]\\: ab", k=20))
        phrases = "".join(phrase for phrase, _ in parse_weights(text))
        assert list(filter(str.isalpha, phrases)) == list(filter(str.isalpha, text))


def test_a_weight_that_would_overflow_is_refused():
    with pytest.raises(SdfastError, match="the limit is 100"):
        parse_weights("(" * 60 + "red" + ")" * 60)


def test_every_token_of_a_long_prompt_is_kept_and_chunks_end_at_commas(engine):
    tokenizer, text = engine.model.pipe.tokenizer, "a small red house, " * 50
    ids = tokenize(tokenizer, ["", text]).ids
    chunks = [
        [token for token in chunk if token not in tokenizer.all_special_ids] for chunk in ids[1].tolist()
    ]
    assert [token for chunk in chunks for token in chunk] == tokenizer(text, verbose=False).input_ids[1:-1]
    assert {tokenizer.decode(chunk[-1]) for chunk in chunks} == {","}
    assert ids[0].tolist() == [tokenizer("", padding="max_length").input_ids] * len(chunks)


@pytest.mark.parametrize("options", [{"padding": "max_length"}, {"truncation": True, "max_length": 3}])
def test_the_options_of_another_caller_of_the_tokenizer_change_no_token(engine, options):
    tokenizer, texts = engine.model.pipe.tokenizer, ["a (small) red house"]
    expected = tokenize(tokenizer, texts).ids
    tokenizer("a fox", **options)
    assert torch.equal(tokenize(tokenizer, texts).ids, expected)


@pytest.mark.parametrize(
    ("text", "sections"),
    [
        ("a cat BREAK a dog", ["a cat", "a dog"]),
        ("a cat,\nBREAK\n(a BREAK dog:1.2) BREAK", ["a cat,", "(a:1.2)", "(dog:1.2)"]),
        ("BREAK a cat", ["", "a cat"]),
        ("a break, BREAKFAST", ["a break, breakfast"]),
    ],
)
def test_break_starts_a_new_chunk(engine, text, sections):
    whole, apart = (
        tokenize(engine.model.pipe.tokenizer, [text]),
        tokenize(engine.model.pipe.tokenizer, sections),
    )
    assert torch.equal(whole.ids[0], apart.ids[:, 0])
    assert whole.weights is apart.weights is None or torch.equal(whole.weights[0], apart.weights[:, 0])


def test_a_prompt_of_countless_chunks_is_refused(engine):
    assert tokenize(engine.model.pipe.tokenizer, ["a BREAK " * 100]).ids.shape[1] == 100
    with pytest.raises(SdfastError, match="at most 100 BREAKs"):
        tokenize(engine.model.pipe.tokenizer, ["a BREAK " * 101])


def test_a_weight_scales_its_own_tokens_and_keeps_the_magnitude(engine):
    hidden = tokenize(engine.model.pipe.tokenizer, ["a (b:2) c"]).embed(lambda ids: torch.ones(*ids.shape, 4))
    assert (hidden[0, :4, 0] / hidden[0, 0, 0]).tolist() == [1, 1, 2, 1]
    assert hidden.mean() == pytest.approx(1)


@pytest.mark.parametrize("field", ["prompt", "negative_prompt"])
def test_the_end_of_a_200_word_prompt_counts_with_kernels_on_and_off(engine, scribble, field):
    def draw(ending, kernels):
        request = Request(
            scribble=scribble, size=32, steps=2, seed=1, **{field: "a (be:1.2) " * 100 + ending}
        )
        return np.array(engine.generate(request, kernels).images, int)

    fused = draw("two turtles", True)
    assert abs(fused - draw("two turtles", False)).max() <= 1
    assert abs(fused - draw("red houses", True)).max() > 3
