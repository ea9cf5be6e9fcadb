"""Draws the README's comparison from a recorded benchmark: python -m tools.chart BENCH.json CHART.svg"""

import textwrap
from collections.abc import Sequence
from html import escape
from pathlib import Path
from typing import Annotated

import typer
from pydantic import ValidationError

from sdfast.bench.jobs import SIDES
from sdfast.bench.report import FAST, KERNELS, Comparison, Report
from sdfast.errors import SdfastError
from sdfast.inputs.files.writing import write_atomically

WIDTH, MARGIN, BARS_LEFT, BARS_WIDTH, ROW = 760, 28, 244, 400, 34

# The card has its own background, so the text stays legible where a site's theme is not the system's.
STYLE = """
text { font: 14px system-ui, -apple-system, "Segoe UI", Helvetica, Arial, sans-serif; fill: #1f2328 }
.card { fill: #ffffff; stroke: #d1d9e0 }
.title { font-size: 26px; font-weight: 700 }
.note { font-size: 13px; fill: #59636e }
.strong { font-weight: 700 }
.peer { fill: #9aa4af } .ours { fill: #8fbcf5 } .lead { fill: #0969da }
@media (prefers-color-scheme: dark) {
  text { fill: #f0f6fc }
  .card { fill: #0d1117; stroke: #3d444d }
  .note { fill: #9198a1 }
  .peer { fill: #656c76 } .ours { fill: #2a5a9e } .lead { fill: #58a6ff }
}
"""


def draw_chart(report: Report, jobs: Sequence[str]) -> str:
    comparisons = [_comparison(report, job) for job in jobs]
    ratios = [f"{each.speed_up(KERNELS, 'compile'):.2f}\u00d7" for each in comparisons]
    title = f"{' and '.join(ratios)} as fast as torch.compile"
    parts, y = [_text(MARGIN, 50, title, "title")], 60
    for comparison in comparisons:
        parts.append(_text(MARGIN, y + 24, f"{comparison.model}: {comparison.summary}", "strong"))
        y += 38
        times = {m.side: m.median_ms for m in comparison.measurements if m.median_ms}
        for side, time in sorted(times.items(), key=lambda item: item[1]):
            parts += _bar(y, side, time, max(times.values()))
            y += ROW
    for line in _footnotes(report, comparisons):
        y += 18
        parts.append(_text(MARGIN, y, line, "note"))
    height = y + 24
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}" '
            f'viewBox="0 0 {WIDTH} {height}" role="img">',
            f"<title>sdfast is {title}</title>",
            f"<style>{STYLE}</style>",
            f'<rect class="card" x="0.5" y="0.5" width="{WIDTH - 1}" height="{height - 1}" rx="10"/>',
            *parts,
            "</svg>\n",
        ]
    )


def _comparison(report: Report, job: str) -> Comparison:
    comparison = next((c for c in report.comparisons if c.job == job), None)
    if comparison is None:
        raise SdfastError(f"there is no job {job!r}, only {', '.join(c.job for c in report.comparisons)}")
    if comparison.speed_up(KERNELS, "compile") is None:
        raise SdfastError(f"{job} needs the sides kernels and compile: record it with --compile")
    return comparison


def _bar(y: int, side: str, time: float, longest: float) -> list[str]:
    kind = "lead" if side == KERNELS else "peer" if side in ("stock", "compile") else "ours"
    length, emphasis = BARS_WIDTH * time / longest, "strong" * (side == KERNELS)
    return [
        _text(MARGIN, y + 16, SIDES.get(side, side), emphasis),
        f'<rect class="{kind}" x="{BARS_LEFT}" y="{y}" width="{length:.1f}" height="22" rx="3"/>',
        _text(BARS_LEFT + length + 8, y + 16, f"{time:,.0f} ms", emphasis),
    ]


def _footnotes(report: Report, comparisons: Sequence[Comparison]) -> list[str]:
    environment = report.environment
    method = "Medians, from a new prompt and scribble to the picture."
    notes = [f"{environment.device}, {comparisons[0].dtype}, torch {environment.versions['torch']}. {method}"]
    if any(each.get("sm80") or each.get("sm75") for each in comparisons):
        notes.append(
            "The mma.sync and Turing paths are what RTX cards run: here held to their shared memory."
        )
    if any(each.get(FAST) for each in comparisons):
        notes.append("Fast precision is opt-in, and changes the picture.")
    notes += [notice for each in comparisons for notice in each.notices]
    return [line for note in notes for line in textwrap.wrap(note, 106)]


def _text(x: float, y: float, words: str, style: str) -> str:
    return f'<text class="{style}" x="{x:.0f}" y="{y}">{escape(words)}</text>'


def main(
    recorded: Annotated[Path, typer.Argument(exists=True, dir_okay=False, help="From sdfast bench --json.")],
    output: Annotated[Path, typer.Argument(help="The SVG file to write.")],
    job: list[str] = ["headline", "sdxl"],  # noqa: B006
) -> None:
    try:
        write_atomically(output, draw_chart(Report.read(recorded), job).encode())
    except ValidationError:
        raise SystemExit(f"error: {recorded} is not a file from sdfast bench --json") from None
    except SdfastError as error:
        raise SystemExit(f"error: {error}") from None


if __name__ == "__main__":
    typer.run(main)
