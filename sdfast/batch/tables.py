"""CSV and JSON Lines as people save them, read as named values that are still to be validated."""

import csv
import difflib
import json
import re
import unicodedata
from collections import deque
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any

from sdfast.errors import SdfastError
from sdfast.inputs.request import FILE_FIELDS, Request

Entry = tuple[int, dict[str, Any] | SdfastError]  # a row's first line, and its fields or its fault

_SEPARATORS = ",;\t|"
_HEADER_REACH = 50  # lines
_MISSPELLING = 0.68  # a likeness to a field that "negative" has, and "notes" and "comment" do not
_CLOSE_MISSPELLING = 0.85
_PAINTING = ("image", "mask", "reference", "controls")
_NEXT_VALUE = re.compile(r"[^\s,\[\]]")
_FIELDS = Request.model_fields
_COLUMNS = {*_FIELDS, "lora"}
_TEXTS = {name for name, field in _FIELDS.items() if field.annotation is str}
_FRACTIONS = {name for name, field in _FIELDS.items() if field.annotation is float}
_WHOLE_NUMBERS = {name for name, field in _FIELDS.items() if field.annotation in (int, int | None)} | {"size"}


def read_csv(lines: Iterator[str]) -> Iterator[Entry]:
    """The rows below the header. Only a fault in the header is raised."""
    top = list(islice(lines, _HEADER_REACH))
    number, separator, header = _find_header(top)
    try:
        columns = _columns(header)
    except SdfastError as error:
        raise SdfastError(f"line {number}: {error}") from None
    for line, cells in _split_rows(chain(top[number:], lines), number + 1, separator):
        try:
            if isinstance(cells, csv.Error):
                raise SdfastError(
                    f'a stray quote or a huge cell ({cells}): quote the cell, and double each "'
                )
            if list(map(_field_name, cells)) != columns and (
                fields := _from_cells(columns, cells, separator)
            ):
                yield line, fields
        except SdfastError as error:
            yield line, error


def read_json_lines(lines: Iterator[str]) -> Iterator[Entry]:
    """One object a line, or one JSON document that lists them."""
    begun = False
    for number, line in enumerate(map(str.strip, lines), 1):
        if not begun and re.match(r"\[\s*({|$)|{$", line):
            yield from _read_json_document("\n" * (number - 1) + line + "\n" + "".join(lines))
            return
        begun = begun or any(mark in line for mark in "{}")
        if not (begun and line) or line.startswith(("#", "//")):  # a title, an empty line or a comment
            continue
        yield from _json_entry(number, line)


def _read_json_document(text: str) -> Iterator[Entry]:
    """Past a fault in a document there is no telling where the next job starts, so that fault is raised."""
    decoder, number, counted, end = json.JSONDecoder(), 1, 0, 0
    while found := _NEXT_VALUE.search(text, end):
        start = found.start()
        number, counted = number + text.count("\n", counted, start), start
        try:
            end = decoder.raw_decode(text, start)[1]
        except (RecursionError, ValueError) as error:
            raise SdfastError(f"not valid JSON: {error}") from None
        yield from _json_entry(number, text[start:end])


def _json_entry(number: int, text: str) -> Iterator[Entry]:
    try:
        if fields := _from_json(text):
            yield number, fields
    except SdfastError as error:
        yield number, error


def _find_header(lines: list[str]) -> tuple[int, str, list[str]]:
    """The line and separator that give the most known columns, so that a title cannot pass for a header."""
    best, most = None, 0
    for number, line in enumerate(lines, 1):
        for separator in _SEPARATORS:
            cells = next(csv.reader([line[:10_000]], delimiter=separator, skipinitialspace=True), [])
            known = _COLUMNS.intersection(map(_field_name, cells))
            if known & {"scribble", "image", "controls"} and len(known) > most:
                best, most = (number, separator, cells), len(known)
    if best is None:
        raise SdfastError("it has no header row with a column named scribble or image")
    return best


def _split_rows(
    lines: Iterator[str], number: int, separator: str
) -> Iterator[tuple[int, list[str] | csv.Error]]:
    """Each row's line number and cells. A stray quote costs its own line, not all that it would swallow."""
    unread: deque[str] = deque()
    taken: list[str] = []

    def feed() -> Iterator[str]:
        while line := (unread.popleft() if unread else next(lines, "")):
            taken.append(line)
            yield line

    while True:
        taken.clear()
        try:
            yield number, next(csv.reader(feed(), delimiter=separator, skipinitialspace=True, strict=True))
        except StopIteration:
            return
        except csv.Error as error:
            yield number, error
            while len(taken) > 1:
                unread.appendleft(taken.pop())
        number += len(taken)


def _field_name(heading: str) -> str:
    name = re.sub(r"[\s_-]+", "_", heading.strip().lower())
    return "lora" if name == "loras" else name


def _columns(headings: list[str]) -> list[str]:
    """Field names. A misspelt one is refused, since skipping it would give wrong pictures."""
    names = list(map(_field_name, headings))
    for heading, name in zip(headings, names, strict=True):
        if name in _COLUMNS:
            if names.count(name) > 1:
                raise SdfastError(f"{name} is given twice")
        elif not name.startswith("#") and (close := _close_fields(name)):
            raise SdfastError(
                f"unknown column {heading[:60]!r}: did you mean {close[0]}? Start a name with # to skip it"
            )
    return names


def _close_fields(name: str) -> list[str]:
    """Tables have notes under headings such as `image id`, so those fields need a closer likeness."""
    close = difflib.get_close_matches(name, _FIELDS, cutoff=_MISSPELLING)
    closer = difflib.get_close_matches(name, _FIELDS, cutoff=_CLOSE_MISSPELLING)
    return [field for field in close if field in closer or field not in _PAINTING]


def _from_cells(columns: list[str], cells: list[str], separator: str) -> dict[str, Any]:
    first = next(index for index, name in enumerate(columns) if name)  # before it: a margin or row numbers
    fields = {}
    for index, cell in enumerate(map(str.strip, cells[first:]), first):
        name = columns[index] if index < len(columns) else ""
        if cell and not name:
            raise SdfastError(f"{cell[:60]!r} is under no heading: quote any cell that holds {separator!r}")
        if cell and not name.startswith("#"):
            fields[name] = _from_text(name, cell)
    return fields


def _from_json(line: str) -> dict[str, Any]:
    try:
        # A dict would hide repeated keys.
        pairs = json.loads(re.sub(r",\s*}$", "}", line.removesuffix(",")), object_pairs_hook=tuple)
    except json.JSONDecodeError as error:
        raise SdfastError(f"not valid JSON at column {error.colno}: {error.msg}") from None
    except (RecursionError, ValueError):
        raise SdfastError("a value is too long or nested too deeply") from None
    if not isinstance(pairs, tuple):
        raise SdfastError('a job should be an object, as in {"scribble": "cat.png", "prompt": "a cat"}')
    fields = {}
    for name, (_, value) in zip(_columns([key for key, _ in pairs]), pairs, strict=True):
        if name == "controls" and isinstance(value, list | tuple):  # objects arrive as their pairs
            value = [
                dict(each) if isinstance(each, tuple) else each
                for each in (value if isinstance(value, list) else [value])
            ]
        if name == "extend" and isinstance(value, tuple):
            value = dict(value)
        value = _from_text(name, value.strip()) if isinstance(value, str) else value
        if not name.startswith("#") and value is not None and (value != "" or name in _TEXTS):
            fields[name] = value
    return fields


def _from_text(name: str, text: str) -> str:
    if name in _FRACTIONS | _WHOLE_NUMBERS:
        text = unicodedata.normalize("NFKC", text)  # an East Asian keyboard types full-width digits
    if name in _WHOLE_NUMBERS and re.fullmatch(r"[1-9]\d{0,2}([.,'\s])\d{3}(\1\d{3})*", text):
        if re.fullmatch(r"\d+[.,]000", text):  # a whole number whether that marks thousands or decimals
            raise SdfastError(f"{name} {text!r} is ambiguous: write it with no separator")
        return re.sub(r"\D", "", text)
    if name in _FRACTIONS | _WHOLE_NUMBERS and re.fullmatch(r"-?\d*,\d+", text):
        return text.replace(",", ".")
    is_json = name == "controls" and text.startswith(("[", "{"))
    return text.replace("\\", "/") if name in FILE_FIELDS and not is_json else text
