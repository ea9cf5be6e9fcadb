"""AUTOMATIC1111's syntax for stressing words in a prompt: `(x)`, `[x]` and `(x:1.3)`."""

import re
from itertools import groupby

from sdfast.errors import SdfastError

EMPHASIS = 1.1
MAX_WEIGHT = 100  # far past any useful value, and short of overflowing fp16
ESCAPE = r"\\[][(){}|:#\\]"  # a backslash makes any character of the syntax an ordinary one
_PIECE = re.compile(rf"{ESCAPE}|:\s*[+-]?(?:\d+\.?\d*|\.\d+)\s*\)|[^][()\\:]+|.", re.DOTALL)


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
