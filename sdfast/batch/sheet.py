"""The contact sheet: one page that shows a folder's pictures, with no script and nothing from elsewhere."""

from collections.abc import Iterable, Iterator
from html import escape
from urllib.parse import quote

from sdfast.batch.manifest import Record

SIGNATURE = '<!doctype html>\n<meta charset="utf-8">\n<meta name="generator" content="sdfast batch">\n'
_HEAD = """\
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>Contact sheet</title>
<style>
  :root { color-scheme: light dark; font: 14px/1.4 system-ui, sans-serif }
  body { margin: 24px; overflow-wrap: anywhere }
  h2 { font-size: 18px; margin: 28px 0 12px }
  section { display: grid; grid-template-columns: repeat(auto-fill, minmax(220px, 1fr)); gap: 20px 16px }
  figure { margin: 0; content-visibility: auto; contain-intrinsic-size: auto 300px }
  img { display: block; width: 100%; aspect-ratio: 1; object-fit: contain; background: #8882 }
  figcaption { margin-top: 6px; max-height: 10em; overflow-y: auto }
  small { display: block; opacity: 0.7 }
  ul { max-height: 40vh; overflow-y: auto }
</style>
"""


def render(current: Iterable[Record], earlier: Iterable[Record]) -> Iterator[str]:
    """The page in pieces. Both arguments are read more than once."""
    yield SIGNATURE + _HEAD
    for title, records, failed in (
        ("Failed", current, True),
        ("Pictures", current, False),
        ("Pictures of earlier jobs", earlier, False),
    ):
        tag, show = ("ul", _failure) if failed else ("section", _figure)
        if count := sum(("error" in record) == failed for record in records):
            yield f"<h2>{title} ({count})</h2>\n<{tag}>\n"
            yield from (show(record) for record in records if ("error" in record) == failed)
            yield f"</{tag}>\n"


def _failure(record: Record) -> str:
    return f"<li><b>{_place(record)}</b>: {escape(record['error'])}</li>\n"


def _figure(record: Record) -> str:
    link, prompt = quote(record["file"]), escape(record.get("settings", {}).get("prompt", ""))
    notes = [
        f"{_place(record)}, seed {escape(str(record.get('seed')))}",
        *map(escape, record.get("notices", [])),
    ]
    return (
        f'<figure><a href="{link}"><img src="{link}" alt="{prompt}" loading="lazy"></a>'
        f"<figcaption>{prompt}{''.join(f'<small>{note}</small>' for note in notes)}</figcaption></figure>\n"
    )


def _place(record: Record) -> str:
    return escape(f"{record['source']}, line {record['line']}" if record.get("line") else record["source"])
