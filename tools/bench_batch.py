"""Measures `sdfast batch` from disk to disk against the engine alone, with one load of one model.

python tools/bench_batch.py --model sd15-random --jobs 200
python tools/bench_batch.py --memory
"""

import argparse
import csv
import json
import random
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageChops, ImageDraw

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from sdfast.batch.output import Output
from sdfast.batch.rows import read_rows
from sdfast.batch.run import run_batch
from sdfast.batch.runner import Runner
from sdfast.batch.shard import Shard
from sdfast.engine import Engine, Result
from sdfast.inputs.request import Request
from sdfast.models.random.weights import random_pipeline

TARGET = 0.9
ENGINE_JOBS = 64  # the engine alone has a steady rate, so it needs fewer


def write_jobs(folder: Path, count: int, side: int) -> Path:
    """A table in which every job has its own sketch and prompt."""
    folder.mkdir()
    draw = random.Random(folder.name)
    with (folder / "jobs.csv").open("w", newline="") as file:
        table = csv.writer(file)
        table.writerow(["scribble", "prompt"])
        for number in range(count):
            sketch = Image.new("RGB", (side, side), "white")
            ImageDraw.Draw(sketch).line([draw.randrange(side) for _ in range(24)], "black", side // 100 + 1)
            sketch.save(folder / f"{number}.png", compress_level=1)
            table.writerow([f"{number}.png", f"a house, {folder.name} {number}"])
    return folder / "jobs.csv"


def compare_rates(options: argparse.Namespace, scratch: Path) -> None:
    engine = Engine.load(options.model)
    flags = {name: value for name in ("size", "steps") if (value := getattr(options, name))}
    side = options.size or 512
    rows = read_rows(write_jobs(scratch / "engine", min(options.jobs, ENGINE_JOBS), side), flags)
    jobs = [engine.prepare(row.request(engine.model.defaults)) for row in rows]
    size = options.batch_size or Runner(engine, Output(scratch / "out"), print).batch_size(jobs[0])
    size = min(size, len(jobs))
    batches = [jobs[start : start + size] for start in range(0, len(jobs) - size + 1, size)]
    for _ in range(2):  # kernels are chosen and graphs captured outside both timings
        engine.run(batches[0])

    start = time.perf_counter()
    for batch in batches:
        engine.run(batch)
    alone = len(batches) * size / (time.perf_counter() - start)

    table = write_jobs(scratch / "disk", options.jobs, side)
    start = time.perf_counter()
    tally = run_batch(table, scratch / "out", flags, lambda: engine, Shard(), batch_size=size)
    whole = tally.made / (time.perf_counter() - start)
    if tally.made != options.jobs:
        sys.exit(f"only {tally.made} of {options.jobs} pictures were made")

    width, height = jobs[0].control.size
    print(f"{options.model} on {engine.model.device}, {width}x{height}, {jobs[0].request.steps} steps")
    print(f"engine alone, batches of {size}: {alone:.2f} pictures/s")
    print(f"{options.jobs} jobs from disk to disk: {whole:.2f} pictures/s")
    print(f"ratio: {whole / alone:.1%} (target {TARGET:.0%})")
    if options.twin:
        record = json.loads((scratch / "out" / "manifest.jsonl").read_bytes().splitlines()[-1])
        request = Request(
            **record["settings"] | {"scribble": table.with_name(record["settings"]["scribble"])}
        )
        twin = Image.open(scratch / "out" / record["file"])
        gap = np.asarray(ImageChops.difference(engine.generate(request).images[0], twin))
        print(f"made alone, the last differs by {gap.mean():.2f} of 255 on average, {gap.max()} at most")


class IdleEngine(Engine):
    """Reads scribbles and prompts as usual but runs no network, so that 10,000 jobs take a minute."""

    made, early_peak = 0, 0.0

    def run(self, jobs: Any, *_: Any, **__: Any) -> list[Result]:
        self.made += len(jobs)
        if self.made <= 1_000:
            self.early_peak = peak_mebibytes()
        return [Result([job.control.convert("RGB")], job.control, {}, job.request, []) for job in jobs]


def peak_mebibytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def measure_memory(count: int, scratch: Path) -> None:
    engine = IdleEngine(random_pipeline("tiny"))
    table = write_jobs(scratch / "jobs", count, 64)
    tally = run_batch(table, scratch / "out", {"size": 64}, lambda: engine, Shard())
    early, final = engine.early_peak, peak_mebibytes()
    print(f"{tally.made} jobs: peak resident memory {early:.1f} MiB at picture 1,000, {final:.1f} MiB in all")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="sd15")
    parser.add_argument("--jobs", type=int, default=200)
    for name in ("--size", "--steps", "--batch-size"):
        parser.add_argument(name, type=int)
    parser.add_argument("--twin", action="store_true", help="also compare a picture with one made alone")
    parser.add_argument("--memory", action="store_true", help="compare the memory of 1,000 and 10,000 jobs")
    parser.add_argument("--memory-of", type=int, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.memory:
        for count in (1_000, 10_000):  # a process has only one peak
            subprocess.run([sys.executable, __file__, "--memory-of", str(count)], check=True)
        return
    with tempfile.TemporaryDirectory() as scratch:
        if options.memory_of:
            measure_memory(options.memory_of, Path(scratch))
        else:
            compare_rates(options, Path(scratch))


if __name__ == "__main__":
    main()
