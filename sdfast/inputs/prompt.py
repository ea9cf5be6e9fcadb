"""Prompts of any length, with AUTOMATIC1111's weights: `(x)`, `[x]` and `(x:1.3)`."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import torch

from sdfast.errors import SdfastError

EMPHASIS = 1.1
MAX_WEIGHT = 100  # far past any useful value, and short of overflowing fp16
_COMMA_REACH = 20  # a chunk ends at a comma if there is one among its last so many tokens
_PIECE = re.compile(r"\\[][()\\]|:\s*[+-]?(?:\d+\.?\d*|\.\d+)\s*\)|[^][()\\:]+|.", re.DOTALL)

Token = tuple[int, float]  # id and weight


@dataclass(frozen=True)
class Tokens:
    """Tokenized texts, cut into chunks that the text encoder reads one at a time."""

    ids: torch.Tensor  # [texts, chunks, 77], on the CPU
    weights: torch.Tensor | None  # the same shape, or None when all are 1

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


def tokenize(tokenizer: Any, texts: Sequence[str]) -> Tokens:
    """Tokenize `texts` with a CLIP tokenizer, padding all of them to the same number of chunks."""
    length = tokenizer.model_max_length
    start, end, pad = tokenizer.bos_token_id, tokenizer.eos_token_id, tokenizer.pad_token_id
    comma = tokenizer.convert_tokens_to_ids(",</w>")

    parsed = [parse_weights(text) for text in texts]
    phrases = [phrase for spans in parsed for phrase, _ in spans]
    encoded = iter(tokenizer(phrases, add_special_tokens=False, verbose=False)["input_ids"])
    chunked = [
        _cut([(token, weight) for _, weight in spans for token in next(encoded)], length - 2, comma)
        for spans in parsed
    ]

    ids = torch.full((len(texts), max(map(len, chunked)), length), pad)
    weights = torch.ones(ids.shape)
    id_view, weight_view = ids.numpy(), weights.numpy()  # NumPy's small writes are ten times as quick
    id_view[..., :2] = start, end
    for row, chunks in enumerate(chunked):
        for column, chunk in enumerate(chunks):
            id_view[row, column, 1 : len(chunk) + 2] = [token for token, _ in chunk] + [end]
            weight_view[row, column, 1 : len(chunk) + 1] = [weight for _, weight in chunk]
    return Tokens(ids, None if (weight_view == 1).all() else weights)


def parse_weights(text: str) -> list[tuple[str, float]]:
    """Split a prompt into phrases and their weights. A bracket with no partner is ordinary text."""
    pieces: list[str] = []
    weights: list[float] = []
    opened: dict[str, list[int]] = {"(": [], "[": []}
    for piece in _PIECE.findall(text):
        escaped = len(piece) == 2 and piece[0] == "\\"
        partners = [] if escaped else opened.get({")": "(", "]": "["}.get(piece[-1], ""), [])
        if partners:
            factor = {")": EMPHASIS, "]": 1 / EMPHASIS}.get(piece) or float(piece[1:-1])
            first = partners.pop()
            pieces[first] = ""
            weights[first:] = [weight * factor for weight in weights[first:]]
            continue
        if piece in opened:
            opened[piece].append(len(pieces))
        pieces.append(piece[1] if escaped else piece)
        weights.append(1.0)

    spans = [span for span in zip(pieces, weights, strict=True) if span[0]]
    for phrase, weight in spans:
        if not abs(weight) <= MAX_WEIGHT:
            raise SdfastError(f"the weight of {phrase[:40]!r} is {weight:g}; the limit is {MAX_WEIGHT}")
    runs = groupby(spans, key=lambda span: span[1])
    return [("".join(phrase for phrase, _ in run), weight) for weight, run in runs] or [("", 1.0)]


def _cut(tokens: list[Token], room: int, comma: int) -> list[list[Token]]:
    """Chunks of at most `room` tokens, cut after a comma where possible so that phrases stay whole."""
    chunks = []
    while len(tokens) > room:
        commas = (i + 1 for i in range(max(room - _COMMA_REACH, 0), room) if tokens[i][0] == comma)
        cut = max(commas, default=room)
        chunks.append(tokens[:cut])
        tokens = tokens[cut:]
    return [*chunks, tokens]
