"""Weighted prompts of any length, as tokens and then as embeddings."""

import re
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from sdfast.errors import SdfastError
from sdfast.inputs.prompts.weights import parse_weights

_COMMA_REACH = 20  # a chunk ends at a comma if there is one among its last so many tokens
MAX_CUTS = 100  # BREAKs and embeddings in one prompt, each of which can cost a chunk
_NOTHING = "(?!)"  # a pattern that never matches
_BREAK = re.compile(r"\bBREAK\b")


class Token(NamedTuple):
    id: int
    weight: float
    continues: bool = False  # a later vector of an embedding, before which no chunk may end


@dataclass(frozen=True)
class Embeddings:
    """A model's textual inversion embeddings, by their names in lower case."""

    ids: Mapping[str, Sequence[int]] = field(default_factory=dict)  # a token for each vector
    faults: Mapping[str, str] = field(default_factory=dict)  # why each of the others cannot be used
    files: Mapping[str, Path] = field(default_factory=dict)  # where each is from, which may be a LoRA

    def split(self, text: str) -> list[str]:
        """Plain text and the names of embeddings, in turn."""
        return self._usable.split(text.lower()) if self.ids else [text]

    def notices(self, texts: Iterable[str]) -> list[str]:
        """Of those that are named and cannot be used."""
        suspect = (text for text in texts if self.faults or "embedding:" in text.lower())
        phrases = (phrase for text in suspect for phrase, _ in parse_weights(text))
        plain = (part.lower() for phrase in phrases for part in self.split(phrase)[::2])
        named = (known or other for part in plain for known, other in self._unusable.findall(part))
        faults = {name: self.faults.get(name, "is not in the model folder") for name in named}
        return [
            f"The embedding {name} {fault}, so its name was read as words." for name, fault in faults.items()
        ]

    @cached_property
    def _usable(self) -> re.Pattern[str]:
        return _any_of(self.ids)

    @cached_property
    def _unusable(self) -> re.Pattern[str]:
        """Only ComfyUI's spelling tells that an unknown word is meant as an embedding."""
        return re.compile(rf"{_any_of(self.faults).pattern}|(?<!\w)embedding:([\w./-]{{1,80}})")


def _any_of(names: Iterable[str]) -> re.Pattern[str]:
    """A name as a whole word, or in ComfyUI's spelling: `embedding:name.pt`."""
    longest_first = "|".join(map(re.escape, sorted(names, key=len, reverse=True))) or _NOTHING
    return re.compile(rf"(?<!\w)(?:embedding:)?({longest_first})(?:\.pt|\.bin|\.safetensors)?(?!\w)")


@dataclass(frozen=True)
class Tokens:
    """Tokenized texts, cut into chunks that the text encoder reads one at a time."""

    ids: torch.Tensor  # [texts, chunks, 77], on the CPU
    weights: torch.Tensor | None  # the same shape, or None when all are 1

    def part(self, texts: slice) -> "Tokens":
        return Tokens(self.ids[texts], None if self.weights is None else self.weights[texts])

    def embed(self, encode: Callable[[torch.Tensor], torch.Tensor]) -> torch.Tensor:
        """Embeddings [texts, chunks * 77, width], given `encode`: CPU ids [rows, 77] -> hidden states."""
        hidden = encode(self.ids.flatten(0, 1))
        if self.weights is not None:
            plain = hidden.float()
            weighted = plain * self.weights.flatten(0, 1)[..., None].to(plain.device)
            # Weights shift attention between words; each chunk keeps the magnitude the UNet was trained on.
            gain = plain.abs().mean((1, 2), keepdim=True) / weighted.abs().mean((1, 2), keepdim=True)
            hidden = (weighted * gain).to(hidden.dtype)
        return hidden.reshape(len(self.ids), -1, hidden.shape[-1])


@dataclass(frozen=True, eq=False)
class Prompts:
    """What a request's prompts ask of a model."""

    tokens: Tokens  # with guidance, the negative prompt and then the prompt
    loras: tuple[str, ...] = ()  # those that the prompt names, each `FILE:WEIGHT`
    notices: tuple[str, ...] = ()
    tokens_2: Tokens | None = None  # for a second text encoder, in as many chunks
    zero_negative: bool = False  # the negative prompt is absent, and the model takes zeros for that
    by_step: tuple["Prompts", ...] = ()  # if the words switch: each step's, all in as many chunks

    def at(self, step: int) -> "Prompts":
        return self.by_step[step] if self.by_step else self

    @property
    def shape(self) -> Hashable:
        """Prompts of one shape can share a batch."""
        return self.tokens.ids.shape, self.loras


def tokenize(tokenizer: Any, texts: Sequence[str], embeddings: Embeddings | None = None) -> Tokens:
    return tokenize_each([tokenizer], texts, embeddings)[0]


def tokenize_each(
    tokenizers: Sequence[Any], texts: Sequence[str], embeddings: Embeddings | None = None
) -> list[Tokens]:
    """Tokenize `texts` with each CLIP tokenizer, padding all of them to the same number of chunks."""
    chunked = [[_chunks(each, text, embeddings or Embeddings()) for text in texts] for each in tokenizers]
    count = max(len(chunks) for by_text in chunked for chunks in by_text)
    return [_pad(each, by_text, count) for each, by_text in zip(tokenizers, chunked, strict=True)]


def _chunks(tokenizer: Any, text: str, embeddings: Embeddings) -> list[list[Token]]:
    room, comma = tokenizer.model_max_length - 2, tokenizer.convert_tokens_to_ids(",</w>")
    return [chunk for section in _read(tokenizer, text, embeddings) for chunk in _cut(section, room, comma)]


def _pad(tokenizer: Any, chunked: list[list[list[Token]]], count: int) -> Tokens:
    start, end = Token(tokenizer.bos_token_id, 1), Token(tokenizer.eos_token_id, 1)
    pad, length = Token(tokenizer.pad_token_id, 1), tokenizer.model_max_length
    tokens: list[Token] = []
    for chunks in chunked:
        for chunk in chunks + [[]] * (count - len(chunks)):
            tokens += [start, *chunk, end] + [pad] * (length - 2 - len(chunk))
    # Through NumPy, which reads lists several times as fast as PyTorch.
    ids = np.array([token.id for token in tokens], np.int64).reshape(-1, count, length)
    weights = np.array([token.weight for token in tokens], np.float32).reshape(ids.shape)
    return Tokens(torch.from_numpy(ids), None if (weights == 1).all() else torch.from_numpy(weights))


def _read(tokenizer: Any, text: str, embeddings: Embeddings) -> list[list[Token]]:
    """The tokens of each section of a text. Sections end at BREAK."""
    parsed = [
        ([embeddings.split(part) for part in _BREAK.split(phrase)], weight)
        for phrase, weight in parse_weights(text)
    ]
    words = [words for parts, _ in parsed for pieces in parts for words in pieces[::2]]
    if len(words) - len(parsed) > MAX_CUTS:
        raise SdfastError(f"a prompt may hold at most {MAX_CUTS} BREAKs and embeddings")
    encoded = iter(_encode(tokenizer, words))

    sections: list[list[Token]] = [[]]
    for parts, weight in parsed:
        for after_break, pieces in enumerate(parts):
            if after_break:
                sections.append([])
            for index, piece in enumerate(pieces):
                if index % 2:
                    sections[-1] += [Token(id, weight, i > 0) for i, id in enumerate(embeddings.ids[piece])]
                else:
                    sections[-1] += [Token(id, weight) for id in next(encoded)]
    return sections if sections[-1] or len(sections) == 1 else sections[:-1]


def _encode(tokenizer: Any, texts: list[str]) -> list[list[int]]:
    """Calling the tokenizer itself would check all its options and wake a pool of threads."""
    backend = tokenizer.backend_tokenizer
    if backend.truncation or backend.padding:  # it keeps the settings of whoever called the tokenizer last
        backend.no_truncation()
        backend.no_padding()
    return [backend.encode(text, add_special_tokens=False).ids for text in texts]


def _cut(tokens: list[Token], room: int, comma: int) -> list[list[Token]]:
    """Chunks of at most `room` tokens, cut after a comma where possible so that phrases stay whole."""
    chunks = []
    while len(tokens) > room:
        commas = (i + 1 for i in range(max(room - _COMMA_REACH, 0), room) if tokens[i].id == comma)
        cut = max(commas, default=room)
        while tokens[cut].continues:
            cut -= 1
        chunks.append(tokens[:cut])
        tokens = tokens[cut:]
    return [*chunks, tokens]
