"""What decides a prompt's words before any is weighted: comments, choices by seed and switches by step."""

import random
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from sdfast.errors import SdfastError
from sdfast.inputs.prompts.tags import TAG, split_tags
from sdfast.inputs.prompts.weights import ESCAPE, parse_weights
from sdfast.inputs.request import PROMPTS, Request

_MAX_NESTING = 50
_CLOSERS = {"(": ")", "[": "]", "{": "}"}
_NUMBER = r"\s*(?:\d+\.?\d*|\.\d+)\s*"
_WORDS = rf"{ESCAPE}|{TAG.pattern}"  # nothing in these is syntax
_COMMENT_START = r"(?<!\w)#(?!\d|(?:[0-9a-f]{3}|[0-9a-f]{6}|[0-9a-f]{8})\b)"  # not `C#`, `#1` or `#ff0000`
_COMMENT = re.compile(rf"{_WORDS}|[ \t]*(?P<comment>{_COMMENT_START}[^\r\n]*)", re.IGNORECASE)
_PIECE = re.compile(rf"{_WORDS}|[^][(){{}}|:\\<]+|.", re.IGNORECASE | re.DOTALL)
# What `as_plain_words` escapes. The first alternative is what was an escape or a tag already.
_NEW_SYNTAX = re.compile(
    rf"(?P<old>\\[][()\\]|{TAG.pattern})|\\(?=[{{}}|:#])|\||:(?={_NUMBER}\])|{_COMMENT_START}", re.IGNORECASE
)
_UNSUPPORTED = {
    r"\bAND\b": "AND does not combine prompts here, and was read as a word. BREAK keeps their words apart.",
    r"\{[\d-]*\$\$|[{|]\s*[\d.]+::|(?<!\w)__[\w/*-]+__(?!\w)": (
        "Dynamic Prompts' counts, odds and __wildcards__ are not supported, and were read as words."
    ),
}


@dataclass
class _Group:
    """Text in brackets. A `|` or a `:` is an item of its own, and belongs to the innermost group."""

    opener: str
    items: list["str | _Group"] = field(default_factory=list)

    def split(self, separator: str) -> list[list["str | _Group"]]:
        parts: list[list[str | _Group]] = [[]]
        for item in self.items:
            if item == separator:
                parts.append([])
            else:
                parts[-1].append(item)
        return parts


def as_read(request: Request) -> Request:
    """The request with no comments in its prompts, and with each `{a|b}` chosen by its seed."""
    seed = request.seed % 2**32  # all that the noise reads, too
    texts = {name: getattr(request, name) for name in PROMPTS}
    read = {name: _choose(_without_comments(text), f"{name} {seed}") for name, text in texts.items()}
    return request if read == texts else request.replace(**read)


def by_step(text: str, steps: int) -> list[str]:
    """The text of each step, with `[from:to:when]` and `[a|b]` decided."""
    if "[" not in text:
        return [text] * steps
    items = _parse(text)
    return [_at_step(items, step, steps) for step in range(steps)]


def check_prompts(request: Request) -> None:
    """Raises what can be known to be wrong before there is a model."""
    read = as_read(request)
    for text in (read.full_prompt, read.negative_prompt):
        for each in set(by_step(text, read.steps)):
            parse_weights(each)


def syntax_notices(request: Request) -> Iterator[str]:
    """What may not have been read as its writer meant."""
    for text in (getattr(request, name) for name in PROMPTS):
        # A live frame should not wait.
        if not any(sign in text for sign in ("#", "AND", "{", "|", "__", "<")):
            continue
        for match in _COMMENT.finditer(text):
            follows_words = text[: match.start()].rpartition("\n")[2].strip()
            if follows_words and (word := re.match(r"#\w{1,40}", match["comment"] or "")):
                yield f"{word[0]} began a comment, so the rest of its line was left out. \\# is a plain #."
        text = _without_comments(text)
        yield from (notice for form, notice in _UNSUPPORTED.items() if re.search(form, text))
        if _has_switched_tag(_parse(text)):
            yield "A LoRA's tag counts in every step, even inside [a:b:0.5] or [a|b]."


def as_plain_words(text: str) -> str:
    """A prompt that was stored before there was this syntax, escaped so that it keeps its meaning."""
    has_escapes = re.search(r"\\[{}|:#]", text)
    if not has_escapes and by_step(_choose(_without_comments(text), ""), 1) == [text]:
        return text
    return _NEW_SYNTAX.sub(lambda match: match["old"] or f"\\{match[0]}", text)


def _without_comments(text: str) -> str:
    if "#" not in text:
        return text
    rest = _COMMENT.sub(lambda match: "" if match["comment"] else match[0], text)
    return text if rest == text else rest.strip()


def _parse(text: str) -> list[str | _Group]:
    """A bracket with no partner is ordinary text."""
    groups = [_Group("")]

    def give_up_innermost() -> None:
        unclosed = groups.pop()
        groups[-1].items += [unclosed.opener, *unclosed.items]

    for piece in (match[0] for match in _PIECE.finditer(text)):
        if piece in _CLOSERS:
            groups.append(_Group(piece))
        elif any(_CLOSERS[group.opener] == piece for group in groups[1:]):
            while _CLOSERS[groups[-1].opener] != piece:
                give_up_innermost()
            closed = groups.pop()
            groups[-1].items.append(closed)
        else:
            groups[-1].items.append(piece)
        if len(groups) > _MAX_NESTING:
            raise SdfastError(f"a prompt may have at most {_MAX_NESTING} brackets open at once")
    while len(groups) > 1:
        give_up_innermost()
    return groups[0].items


def _choose(text: str, seed: str) -> str:
    if "{" not in text:
        return text
    draw = random.Random(seed).random  # the one method whose numbers Python promises to keep

    def write(items: Sequence[str | _Group]) -> str:
        return "".join(item if isinstance(item, str) else write_group(item) for item in items)

    def write_group(group: _Group) -> str:
        if group.opener == "{" and len(options := group.split("|")) > 1:
            return write(options[int(draw() * len(options))])
        return group.opener + write(group.items) + _CLOSERS[group.opener]

    return write(_parse(text))


def _at_step(items: Sequence[str | _Group], step: int, steps: int) -> str:
    parts = []
    for item in items:
        if isinstance(item, str):
            parts.append(item)
        elif (current := _switch(item, step, steps)) is not None:
            parts.append(_at_step(current, step, steps))
        else:
            parts.append(item.opener + _at_step(item.items, step, steps) + _CLOSERS[item.opener])
    return "".join(parts)


def _switch(group: _Group, step: int, steps: int) -> list[str | _Group] | None:
    """The part of a switch that counts at this step, from 0. None if the group is no switch."""
    if group.opener != "[":
        return None
    if len(options := group.split("|")) > 1:
        return options[step % len(options)]
    match group.split(":"):
        case [*texts, [str(number)]] if len(texts) in (1, 2) and re.fullmatch(_NUMBER, number):
            before, after = [[], *texts][-2:]
            when = float(number)
            return before if step + 1 <= (when * steps if when < 1 else when) else after
    return None


def _has_switched_tag(items: Sequence[str | _Group], switched: bool = False) -> bool:
    return any(
        switched and bool(split_tags(item)[1])
        if isinstance(item, str)
        else _has_switched_tag(item.items, switched or _switch(item, 0, 1) is not None)
        for item in items
    )
