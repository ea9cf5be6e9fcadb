"""Weighted prompts of any length, as tokens and then as embeddings."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from sdfast.inputs.weights import parse_weights

_COMMA_REACH = 20  # a chunk ends at a comma if there is one among its last so many tokens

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


@dataclass(frozen=True)
class Prompts:
    """What a request's prompts ask of a model."""

    tokens: Tokens  # with guidance, the negative prompt and then the prompt
    loras: tuple[str, ...] = ()  # those that the prompt names, each `FILE:WEIGHT`
    notices: tuple[str, ...] = ()

    @property
    def shape(self) -> Hashable:
        """Prompts of one shape can share a batch."""
        return self.tokens.ids.shape, self.loras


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


def _cut(tokens: list[Token], room: int, comma: int) -> list[list[Token]]:
    """Chunks of at most `room` tokens, cut after a comma where possible so that phrases stay whole."""
    chunks = []
    while len(tokens) > room:
        commas = (i + 1 for i in range(max(room - _COMMA_REACH, 0), room) if tokens[i][0] == comma)
        cut = max(commas, default=room)
        chunks.append(tokens[:cut])
        tokens = tokens[cut:]
    return [*chunks, tokens]
