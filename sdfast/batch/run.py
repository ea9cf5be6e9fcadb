"""A whole batch, from the jobs on disk to the pictures on disk."""

import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sdfast.batch.output import Output
from sdfast.batch.plan import Picture, plan_pictures
from sdfast.batch.progress import Tally
from sdfast.batch.rows import read_rows
from sdfast.batch.shard import Shard
from sdfast.batch.spool import Spool
from sdfast.errors import SdfastError
from sdfast.inputs.parameters.saving import Format

if TYPE_CHECKING:
    from sdfast.engine import Engine

_ADOPTED = (
    "an earlier release's pictures are kept. It recorded little of LoRAs, embeddings, further ControlNets "
    "and IP-Adapters: if you have changed one since, delete its pictures to have them made anew."
)


def run_batch(
    jobs: Path,
    folder: Path,
    flags: Mapping[str, Any],
    load: Callable[[], "Engine"],
    shard: Shard,
    kernels: bool = True,
    batch_size: int | None = None,
    format: Format = "png",
    metadata: bool = True,
) -> Tally:
    """Makes the shard's missing pictures. `load` is slow, so it waits until every row has been checked."""
    if os.path.realpath(jobs) == os.path.realpath(folder):
        raise SdfastError("the next run would take the pictures for sketches: write them to another folder")
    output, rows, tally = Output(folder), read_rows(jobs, flags), Tally(shard)
    tally.review(rows)
    if tally.failed == len(rows):
        output.tidy(map(Picture, rows))
        return tally

    # These bring torch, which bad input need not wait for.
    from sdfast.batch.earlier import adopt, earlier_fingerprint
    from sdfast.batch.fingerprint import Fingerprints
    from sdfast.batch.runner import Runner

    engine = load()
    planned = plan_pictures(rows, engine.model.defaults, earlier_fingerprint(engine.model), format, metadata)
    pictures, adopted = adopt(map(Fingerprints(engine.model).stamp, planned), output, engine.model)
    if adopted:
        tally.say(f"note: {_ADOPTED}")
    for picture in pictures:
        if picture.row.error and picture.row.content:  # sound by itself, but not with this model
            tally.reject(picture.row)
    missing, present = _missing(pictures, output, shard)
    try:
        with tally.following(len(missing), present):
            Runner(engine, output, tally.count, kernels, batch_size).run(missing)
    except BaseException:
        with suppress(SdfastError):  # on a full disk this fails too, and the first error says more
            output.tidy(pictures)
        raise
    output.tidy(pictures)
    return tally


def _missing(pictures: Iterable[Picture], output: Output, shard: Shard) -> tuple[Spool[Picture], int]:
    """What this process has to make, sorted by group, and how much of its share is there already."""
    missing: Spool[Picture] = Spool()
    present = 0
    for picture in pictures:
        if picture.request and shard.owns(picture.turn):
            if output.has(picture.file):
                present += 1
            else:
                missing.add(picture, place=picture.group)
    return missing, present
