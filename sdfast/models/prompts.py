"""A request's prompts as a model reads them: their tokens, and the LoRAs that they name."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from sdfast.inputs.prompts.tags import split_tags
from sdfast.inputs.prompts.tokens import Embeddings, Prompts, tokenize_each
from sdfast.inputs.request import Request
from sdfast.models.family import family_of
from sdfast.models.lora import split_weight
from sdfast.models.lora.tags import find_loras, misplaced
from sdfast.models.parts.embeddings import left_in_loras
from sdfast.models.sources.folder import ModelFolder


def read_prompts(
    request: Request,
    pipe: Any,
    embeddings: Embeddings,
    folder: ModelFolder | None,
    lora_files: Sequence[Path],
) -> Prompts:
    """`lora_files` are those that the model has besides."""
    prompt, tags = split_tags(request.full_prompt)
    negative, negative_tags = split_tags(request.negative_prompt)
    texts = [negative] * (request.guidance > 1) + [prompt]
    loras, notices = find_loras(tags, folder)
    files = [*lora_files, *(Path(split_weight(lora)[0]) for lora in loras)]
    notices += misplaced(negative_tags)
    notices += left_in_loras(files, embeddings).notices(texts)
    tokenizers = [getattr(pipe, name) for name in family_of(pipe).tokenizers]
    first, *second = tokenize_each(tokenizers, texts, embeddings)
    absent = len(texts) > 1 and not negative.strip()
    zeros = absent and pipe.config.get("force_zeros_for_empty_prompt", False)
    return Prompts(first, loras, tuple(notices), second[0] if second else None, zeros)
