"""The LoRAs that a prompt names. A prompt may be a visitor's, so it reaches only the model folder's."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from pathlib import Path

from sdfast.errors import SdfastError
from sdfast.inputs.prompts.tags import Tag
from sdfast.models.lora import fetch_lora, split_weight
from sdfast.models.sources.folder import ModelFolder

MAX_TAGS = 20


def find_loras(tags: Sequence[Tag], folder: ModelFolder | None) -> tuple[tuple[str, ...], list[str]]:
    """The LoRAs, each `FILE:WEIGHT`, and notices of what was left out."""
    if len(tags) > MAX_TAGS:
        raise SdfastError(f"the prompt names {len(tags)} LoRAs; the limit is {MAX_TAGS}")
    weights: dict[str, float] = {}
    notices = []
    for tag in tags:
        try:
            file, weight = _find(tag, folder), _weight(tag)
        except SdfastError as reason:
            notices.append(f"<{tag.kind}:{tag.name}> was left out: {reason}.")
            continue
        weights[file] = weights.get(file, 0) + weight
        if len(tag.arguments) > 1:
            notices.append(
                f"<{tag.kind}:{tag.name}> has the weight {weight:g} throughout; the rest is ignored."
            )
    return tuple(f"{file}:{weight}" for file, weight in sorted(weights.items()) if weight), notices


def misplaced(tags: Iterable[Tag]) -> Iterator[str]:
    for tag in tags:
        yield f"<{tag.kind}:{tag.name}> was left out: it has no effect in the negative prompt."


def _find(tag: Tag, folder: ModelFolder | None) -> str:
    if tag.kind != "lora":
        raise SdfastError("hypernetworks are not supported")
    if folder is None:
        raise SdfastError("give the folder that holds it with --models")
    if (path := folder.find("LoRA", tag.name)) is None:
        raise SdfastError("the model folder has no such LoRA")
    try:
        return str(_file_of(path))
    except SdfastError as error:
        raise SdfastError(folder.without_paths(error)) from None


@cache  # fetching reads the file ahead, which a live frame should not do again
def _file_of(path: Path) -> Path:
    return fetch_lora(str(path))


def _weight(tag: Tag) -> float:
    text = tag.arguments[0] if tag.arguments else "1"
    source, weight = split_weight(f"{tag.name}:{text}")
    if source != tag.name:
        raise SdfastError(f"its weight should be a number, not {text!r}")
    return weight
