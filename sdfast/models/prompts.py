"""A request's prompts as a model reads them: their tokens, and the LoRAs that they name."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from sdfast.inputs.prompts.syntax import as_read, by_step, syntax_notices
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
    steps: int,
) -> Prompts:
    """Those of its first image, for so many steps. `lora_files` are the LoRAs that the model has besides."""
    chosen = as_read(request)
    prompt, tags = split_tags(chosen.full_prompt)
    negative, negative_tags = split_tags(chosen.negative_prompt)
    stages = list(
        zip(*(by_step(text, steps) for text in [negative] * (request.guidance > 1) + [prompt]), strict=True)
    )
    distinct = dict.fromkeys(stages)
    texts = [text for stage in distinct for text in stage]

    loras, notices = find_loras(tags, folder)
    files = [*lora_files, *(Path(split_weight(lora)[0]) for lora in loras)]
    notices += [
        *misplaced(negative_tags),
        *syntax_notices(request),
        *left_in_loras(files, embeddings).notices(texts),
    ]
    tokenizers = [getattr(pipe, name) for name in family_of(pipe).tokenizers]
    tokens = tokenize_each(tokenizers, texts, embeddings)

    def read(number: int, stage: tuple[str, ...]) -> Prompts:
        rows = slice(number * len(stage), (number + 1) * len(stage))
        first, *second = (each.part(rows) for each in tokens)
        absent = len(stage) > 1 and not stage[0].strip()
        zeros = absent and pipe.config.get("force_zeros_for_empty_prompt", False)
        return Prompts(first, loras, tuple(notices), second[0] if second else None, zeros)

    prompts = {stage: read(number, stage) for number, stage in enumerate(distinct)}
    first = prompts[stages[0]]
    return replace(first, by_step=tuple(prompts[stage] for stage in stages)) if len(prompts) > 1 else first
