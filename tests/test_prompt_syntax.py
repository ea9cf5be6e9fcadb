"""Comments, choices by the seed, and switches by the step."""

import random
import re

import pytest

from sdfast import Request, SdfastError
from sdfast.inputs.parameters.png import format_parameters, parse_parameters
from sdfast.inputs.prompts.syntax import as_plain_words, as_read, by_step, check_prompts, syntax_notices
from sdfast.inputs.prompts.tags import split_tags
from sdfast.inputs.prompts.weights import parse_weights


def read(text, seed=0):
    return as_read(Request(prompt=text, seed=seed)).prompt


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("[a:b:0.5]", "a a b b"),
        ("[a:b: 3 ]", "a a a b"),
        ("[a:b:1.0]", "a b b b"),
        ("x[a:.25]", "x xa xa xa"),
        ("x[a::2]", "xa xa x x"),
        ("[a|b|c]", "a b c a"),
        ("x[a|]", "xa x xa x"),
        ("[a:[b:c:3]:1]", "a b b c"),
        ("[(a:1.2):[b|c]:0.5]", "(a:1.2) (a:1.2) b c"),
        ("([[a|b]]:2)", "([a]:2) ([b]:2) ([a]:2) ([b]:2)"),
        (":([a:<lora:b:1>:2]", ":(a :(a :(<lora:b:1> :(<lora:b:1>"),
    ],
)
def test_switches(text, expected):
    assert by_step(text, 4) == expected.split()


@pytest.mark.parametrize(
    "text",
    [
        *("[a]", "[a:b]", "[a:b:c:1]", "a | b", "[a|b", "{{a}}", "16:9", r"\[a|b\] {a\|b} \# c"),
        *("#ff0000 hair, #F00, the #1 fan of C# and F#", "<lora:ink # 2:0.5>"),
    ],
)
def test_what_only_looks_like_syntax_stays(text):
    assert by_step(read(text), 2) == [text] * 2


def test_a_comment_ends_with_its_line_or_its_field():
    request = Request(prompt="#old\na red shape # on {a|b}\r\nat dusk #ff0000 # x", added_prompt="sharp # y")
    assert as_read(request).full_prompt == "a red shape\r\nat dusk #ff0000, sharp"


def test_each_seed_makes_its_own_choices():
    texts = [read("{a|{b|[c|d]}} {x|y|}", seed) for seed in range(100)]
    assert set(texts) == {f"{one} {other}" for one in ("a", "b", "[c|d]") for other in ("x", "y", "")}
    # Stored pictures depend on these, and the noise reads only 32 bits of a seed.
    assert "".join(read("{a|b|c}", 2**32 + seed) for seed in range(12)) == "bccabccbaaaa"


def test_a_png_shows_its_own_choice_and_gives_back_what_was_typed():
    request = Request(prompt="a {red|blue} shape # nice", added_prompt="{x|y}", seed=0, count=8)
    texts = [format_parameters(request, (8, 8), {}, index) for index in range(8)]
    heads = [text.partition("\n")[0] for text in texts]
    assert heads == [as_read(request.replace(seed=seed)).full_prompt for seed in range(8)]
    assert len(set(heads)) > 1 and all(re.fullmatch("a (red|blue) shape, [xy]", head) for head in heads)
    assert {parse_parameters(text)[0]["prompt"] for text in texts} == {request.prompt}


@pytest.mark.parametrize(
    ("text", "notice"),
    [
        ("a cat AND a dog", "AND does not combine"),
        ("a van #vanlife, sunset", "#vanlife began a comment"),
        ("{2$$a|b|c}", "not supported"),
        ("a __colours__ van", "not supported"),
        ("[a:<lora:b>:0.5]", "counts in every step"),
        ("SAND and sea, <lora:b> [a::2] # AND\n#old", None),
    ],
)
def test_notices(text, notice):
    found = list(syntax_notices(Request(negative_prompt=text)))
    assert [notice in each for each in found] == [True] * bool(notice)


def test_endless_brackets_are_refused():
    with pytest.raises(SdfastError, match="at most 50 brackets"):
        check_prompts(Request(prompt="[" * 2000 + "]" * 2000))


def test_any_prompt_of_an_earlier_release_keeps_its_words_and_weights(monkeypatch):
    generator = random.Random(0)
    pieces = [*"[]{}()|:#\\ \na", "0.5", ":2]", " <lora:a|b #:1>"]
    texts = ["".join(generator.choices(pieces, k=generator.randrange(12))) for _ in range(1500)]
    stages = [set(by_step(read(as_plain_words(text)), 3)) for text in texts]
    now = [[parse_weights(split_tags(stage)[0]) for stage in each] for each in stages]
    then = re.compile(r"\\[][()\\]|:\s*[+-]?(?:\d+\.?\d*|\.\d+)\s*\)|[^][()\\:]+|.", re.DOTALL)
    monkeypatch.setattr("sdfast.inputs.prompts.weights._PIECE", then)
    for text, weighted in zip(texts, now, strict=True):
        assert weighted == [parse_weights(split_tags(text)[0])], text
