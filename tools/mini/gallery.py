"""Redraws assets/mini.jpg, each example scribble above its picture: `python -m tools.mini.gallery`."""

import tomllib
from pathlib import Path

from PIL import ImageOps

from sdfast import Engine, Request
from tools.mini.score import contact_sheet

_ASSETS = Path(__file__).parents[2] / "assets"


def main() -> None:
    engine = Engine.load("mini", device="cpu")
    examples = tomllib.loads((_ASSETS / "examples" / "prompts.toml").read_text("utf-8"))
    results = [
        engine.generate(
            Request(scribble=_ASSETS / "examples" / f"{name}.png", prompt=prompts["mini"], seed=1)
        )
        for name, prompts in examples.items()
    ]
    scribbles = [ImageOps.invert(result.control) for result in results]
    sheet = contact_sheet([scribbles, [result.images[0] for result in results]])
    sheet.save(_ASSETS / "mini.jpg", quality=90, subsampling=0, optimize=True)


if __name__ == "__main__":
    main()
