"""Random prompts with the labels that they mean, and a tokenizer that knows their words."""

import random
import string
from itertools import accumulate, product

from tokenizers.pre_tokenizers import ByteLevel
from transformers import CLIPTokenizer

from sdfast.inputs.request import Request
from tools.mini.subjects import COLOURS, MATERIALS, TOKENS, UNSAID

_MATERIAL_WORDS = {
    "matte": ("matte", "clay"),
    "striped": ("striped", "stripes", "stripy"),
    "dotted": ("dotted", "dots", "spotted", "spots"),
    "glossy": ("glossy", "shiny"),
    "wooden": ("wooden", "wood"),
}
_BACKDROPS = ("background", "backdrop", "wall", "sky")
_LINKS = ("on", "against", "in front of", "over", "with", "and", "in", ",")
_QUALITY = [Request.model_fields[name].default for name in ("added_prompt", "negative_prompt")]
_COMMON = "a an the of is made very photo picture drawing shape object small big cute bright dark light"
_MEANINGFUL = [*COLOURS, *(word for words in _MATERIAL_WORDS.values() for word in words), *_BACKDROPS]
_LETTERS = "eeeeaaaooiiuttnnssrrllhdcm" + string.ascii_lowercase


def make_tokenizer() -> CLIPTokenizer:
    """Each word that matters is one token. Any other falls into pairs of letters, or bytes."""
    endings = ("</w>", "")
    singles = [byte + end for end in endings for byte in sorted(ByteLevel.alphabet())]
    merges = [(a, b + end) for end in endings for a, b in product(string.ascii_lowercase, repeat=2)]

    def build() -> CLIPTokenizer:
        tokens = dict.fromkeys(["<|startoftext|>", "<|endoftext|>", *singles, *map("".join, merges)])
        vocabulary = {token: index for index, token in enumerate(tokens)}
        return CLIPTokenizer(vocab=vocabulary, merges=list(merges), model_max_length=TOKENS)

    for word in " ".join([*_MEANINGFUL, *_LINKS, _COMMON, *_QUALITY]).replace(",", "").split():
        pieces = build().tokenize(word)  # merges added last rank lowest, so earlier words stay whole
        merges += zip(accumulate(pieces), pieces[1:], strict=False)
    return build()


def random_prompt(rng: random.Random, chatter: int) -> tuple[str, list[int]]:
    """A prompt with up to `chatter` idle words around it, and its colour, backdrop and material."""
    labels = [
        rng.randrange(len(names)) if rng.random() < chance else UNSAID
        for names, chance in ((COLOURS, 0.8), (COLOURS, 0.7), (MATERIALS, 0.5))
    ]
    colour, backdrop = ("" if label == UNSAID else list(COLOURS)[label] for label in labels[:2])
    material = "" if labels[2] == UNSAID else rng.choice(_MATERIAL_WORDS[MATERIALS[labels[2]]])

    thing, place = _object_phrase(rng, colour, material), _backdrop_phrase(rng, backdrop)
    if not backdrop and rng.random() < 0.7:
        core = thing
    elif rng.random() < 0.15:
        core = f"{place} {rng.choice((',', 'with', 'and'))} {thing}"
    elif rng.random() < 0.15:
        core = f"{thing} {rng.choice(('on', 'against'))} {backdrop}"
    else:
        core = f"{thing} {'on' if rng.random() < 0.5 else rng.choice(_LINKS)} {place}"

    before, after = (_idle(rng, rng.randint(0, chatter)) if rng.random() < 0.4 else "" for _ in range(2))
    quality = rng.choices(["", *_QUALITY], (6, 3, 1))[0]
    prompt = f"{before} {core}" + "".join(rng.choice((", ", " ")) + part for part in (after, quality) if part)
    return (prompt, labels) if rng.random() < 0.95 else (rng.choice(["", *_QUALITY]), [UNSAID] * 3)


def _object_phrase(rng: random.Random, colour: str, material: str) -> str:
    noun = rng.choice(("shape", "", _idle(rng, 1), _idle(rng, 1), _idle(rng, 2)))
    adjectives = [colour, material, _idle(rng, 1) if rng.random() < 0.2 else ""]
    rng.shuffle(adjectives)
    forms = (
        f"{' '.join(adjectives)} {noun}",
        f"{colour} {noun} {rng.choice(('with', 'made of', ','))} {material}",
        f"{material} {noun} {rng.choice(('is', 'in', ','))} {colour}",
    )
    return f"{_article(rng)} {rng.choices(forms, (8, 1, 1))[0]}"


def _backdrop_phrase(rng: random.Random, colour: str) -> str:
    noun = rng.choices(_BACKDROPS, (5, 1, 1, 1))[0]
    adjective = _idle(rng, 1) if rng.random() < 0.15 else ""
    return f"{_article(rng)} {adjective} {colour} {noun}"


def _article(rng: random.Random) -> str:
    return rng.choice(("a", "a", "a", "an", "the", "", ""))


def _idle(rng: random.Random, count: int) -> str:
    """Words that mean nothing. Some end like words that do, as `hundred` and `dragon` do."""

    def word() -> str:
        letters = "".join(rng.choices(_LETTERS, k=rng.randint(2, 8)))
        kinds = (
            letters,
            rng.choice(_COMMON.split()),
            letters[:4] + rng.choice(("red", "on")),
            rng.choice(string.digits + string.punctuation) + chr(rng.randrange(0xA1, 0x3000)),
        )
        chosen = rng.choices(kinds, (12, 5, 2, 1))[0]
        return "" if chosen in _MEANINGFUL else chosen

    return " ".join(word() for _ in range(count))
