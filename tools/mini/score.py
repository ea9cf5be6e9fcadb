"""Scores a trained model on outlines that it never saw: `python -m tools.mini.score FOLDER`."""

import random
import statistics
from itertools import permutations
from pathlib import Path
from typing import Annotated

import numpy as np
import torch
import typer
from PIL import Image, ImageOps

from sdfast import Engine, Request
from sdfast.engine import Result
from tools.mini.fields import SIZE, Fields
from tools.mini.marks import mark
from tools.mini.outlines import random_doodles
from tools.mini.subjects import COLOURS, MATERIALS

_SEED = 2**31  # of the outlines; not one to train with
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
    steps: int = 8,
    guidance: float = 2.0,
    sampler: str = "ddim",
    kernels: bool = True,
) -> None:
    """Print the median IoU and the share of pictures with both colours right, and save a contact sheet."""
    engine = Engine.load(folder)
    settings = {"size": SIZE, "steps": steps, "guidance": guidance, "sampler": sampler}

    def draw(scribble: Path | Image.Image, prompt: str, seed: int, strength: float = 1.0) -> Result:
        blank = {"added_prompt": "", "negative_prompt": ""}
        request = Request(scribble=scribble, prompt=prompt, seed=seed, strength=strength, **settings, **blank)
        return engine.generate(request, kernels=kernels)

    rng, pairs = random.Random(_SEED), list(permutations(COLOURS, 2))
    results, overlaps, right = [], [], 0
    for seed in range(count):
        torch.manual_seed(_SEED + seed)
        doodle = random_doodles(Fields(1, torch.device("cpu")))
        colours, material = rng.choice(pairs), rng.choice(("", *MATERIALS[1:]))
        prompt = f"a {material} {colours[0]} shape on a {colours[1]} background"
        results.append(draw(Image.fromarray(~doodle.strokes[0].numpy()).convert("L"), prompt, seed))
        marks = mark(np.asarray(results[-1].images[0]), doodle.body[0].numpy() > 0.5)
        overlaps.append(marks.overlap)
        right += marks.colours == colours

    seconds = statistics.median(sum(result.timings.values()) for result in results) / 1000
    print(f"median IoU {statistics.median(overlaps):.3f}, lowest {min(overlaps):.3f}")
    print(f"both colours right in {right} of {count}")
    print(f"{seconds:.2f} s a picture on {engine.pipe.device}", *results[-1].notices, sep="\n")

    tiles = [tile for result in results[:_SHOWN] for tile in (result.control, result.images[0])]
    rows = [tiles[first : first + 8] for first in range(0, len(tiles), 8)]
    for seed, scribble in enumerate(scribbles or []):
        row = [draw(scribble, prompt, seed) for prompt in _SHOWCASE]
        row += [draw(scribble, _SHOWCASE[0], seed, strength) for strength in (0.5, 0.0)]
        rows.append([row[0].control, *(result.images[0] for result in row)])
    _contact_sheet(rows).save(sheet)


def _contact_sheet(rows: list[list[Image.Image]]) -> Image.Image:
    sheet = Image.new("RGB", (SIZE * max(map(len, rows)), SIZE * len(rows)))
    for top, row in enumerate(rows):
        for left, tile in enumerate(row):
            sheet.paste(ImageOps.pad(tile, (SIZE, SIZE)), (SIZE * left, SIZE * top))
    return sheet


if __name__ == "__main__":
    typer.run(score)
