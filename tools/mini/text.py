"""Teaches the text encoder to read prompts. It is small enough to learn on the CPU, beside the GPU's work."""

import random

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from tools.mini.loop import Budget, fit
from tools.mini.networks import make_text_encoder
from tools.mini.optimizer import Optimizer
from tools.mini.prompts import make_tokenizer, random_prompt
from tools.mini.subjects import TOKENS, embed

_TOKENS_PER_BATCH = 2400


def train_text_encoder(budget: Budget, seed: int, threads: int) -> dict[str, np.ndarray]:
    """The encoder's weights, as arrays that can pass between processes."""
    torch.set_num_threads(threads)
    torch.manual_seed(seed)
    rng, tokenizer = random.Random(seed), make_tokenizer()
    encoder = make_text_encoder(len(tokenizer))

    def loss() -> Tensor:
        # The encoder is causal, so short prompts can leave out most of their padding.
        tokens, chatter = rng.choice(((28, 2), (28, 2), (TOKENS, 16)))
        prompts = [random_prompt(rng, chatter) for _ in range(_TOKENS_PER_BATCH // tokens)]
        encoded = tokenizer([text for text, _ in prompts], verbose=False)["input_ids"]
        kept = [
            (ids, labels) for ids, (_, labels) in zip(encoded, prompts, strict=True) if len(ids) <= tokens
        ]
        padded = torch.tensor([ids + [tokenizer.pad_token_id] * (tokens - len(ids)) for ids, _ in kept])
        ends = torch.tensor([len(ids) - 1 for ids, _ in kept])
        target = embed(torch.tensor([labels for _, labels in kept]), ends, tokens)
        return F.mse_loss(encoder(padded).last_hidden_state, target)

    optimizer = Optimizer(encoder, torch.float32)
    fit("text", optimizer, loss, budget)
    optimizer.finish()
    return {name: weight.numpy() for name, weight in encoder.state_dict().items()}
