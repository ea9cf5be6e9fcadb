"""AUTOMATIC1111's tags in a prompt, such as `<lora:name:0.8>`."""

import re
from dataclasses import dataclass

TAG = re.compile(r"<\s*(lora|lyco|hypernet)\s*:([^<>]*)>", re.IGNORECASE)


@dataclass(frozen=True)
class Tag:
    kind: str  # lora or hypernet
    name: str
    arguments: tuple[str, ...]  # the first is the weight


def split_tags(text: str) -> tuple[str, list[Tag]]:
    """The text without its tags, and the tags."""
    tags = []
    for kind, inside in TAG.findall(text):
        name, *arguments = map(str.strip, inside.split(":"))
        tags.append(Tag(kind.lower().replace("lyco", "lora"), name, tuple(filter(None, arguments))))
    return TAG.sub("", text), tags
