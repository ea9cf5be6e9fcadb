"""Scores a trained model on outlines that it never saw: `python -m tools.mini.score FOLDER`."""

import statistics
from pathlib import Path
from typing import Annotated

import numpy as np
import typer
from PIL import Image, ImageOps

from sdfast import Engine, Request
from sdfast.engine import Result
from sdfast.models import read_catalog
from tools.mini.fields import SIZE
from tools.mini.marks import mark
from tools.mini.trials import make_trial

_DEFAULTS = read_catalog().recipe("mini").defaults
_SHOWN = 12
_SHOWCASE = (
    "a glossy green shape on a yellow background",
    "a striped red shape on a blue background",
    "a dotted purple shape on a pink background",
    "a wooden shape on a teal background",
    "a turtle",
)


def score(
    folder: Annotated[Path, typer.Argument(exists=True, file_okay=False, help="The model.")],
    scribbles: Annotated[
        list[Path] | None, typer.Argument(exists=True, help="Drawings to add to the sheet.")
    ] = None,
    sheet: Annotated[Path, typer.Option(help="Where to save the contact sheet.")] = Path("mini-sheet.png"),
    count: Annotated[int, typer.Option(min=1, help="Outlines to score.")] = 50,
    steps: int = _DEFAULTS["steps"],
    guidance: float = _DEFAULTS["guidance"],
    sampler: str = _DEFAULTS["sampler"],
    kernels: bool = True,
) -> None:
    """Print the median IoU and the share of pictures with both colours right, and save a contact sheet."""
    engine = Engine.load(folder)
    settings = _DEFAULTS | {"steps": steps, "guidance": guidance, "sampler": sampler}

    def draw(scribble: Path | Image.Image, prompt: str, seed: int, strength: float = 1.0) -> Result:
        request = Request(scribble=scribble, prompt=prompt, seed=seed, strength=strength, **settings)
        return engine.generate(request, kernels=kernels)

    results, overlaps, right = [], [], 0
    for number in range(count):
        trial = make_trial(number)
        results.append(draw(trial.scribble, trial.prompt, number))
        marks = mark(np.asarray(results[-1].images[0]), trial.inside)
        overlaps.append(marks.overlap)
        right += marks.colours == trial.colours

    seconds = statistics.median(sum(result.timings.values()) for result in results) / 1000
    print(f"median IoU {statistics.median(overlaps):.3f}, lowest {min(overlaps):.3f}")
    print(f"both colours right in {right} of {count}")
    print(f"{seconds:.2f} s a picture on {engine.model.device}", *results[-1].notices, sep="\n")

    tiles = [tile for result in results[:_SHOWN] for tile in (result.control, result.images[0])]
    rows = [tiles[first : first + 8] for first in range(0, len(tiles), 8)]
    for seed, scribble in enumerate(scribbles or []):
        row = [draw(scribble, prompt, seed) for prompt in _SHOWCASE]
        row += [draw(scribble, _SHOWCASE[0], seed, strength) for strength in (0.5, 0.0)]
        rows.append([row[0].control, *(result.images[0] for result in row)])
    contact_sheet(rows).save(sheet)


def contact_sheet(rows: list[list[Image.Image]]) -> Image.Image:
    sheet = Image.new("RGB", (SIZE * max(map(len, rows)), SIZE * len(rows)))
    for top, row in enumerate(rows):
        for left, tile in enumerate(row):
            sheet.paste(ImageOps.pad(tile, (SIZE, SIZE)), (SIZE * left, SIZE * top))
    return sheet


if __name__ == "__main__":
    typer.run(score)
