"""`sdfast batch` from end to end, on the tiny model."""

import errno
import gc
import json
import os
import signal
import socket
import sqlite3
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw
from typer.testing import CliRunner

from sdfast.batch import manifest, runner, sheet
from sdfast.batch.shard import Shard
from sdfast.cli.main import app
from sdfast.cli.options import ModelFlags
from sdfast.engine import Engine, Result
from sdfast.engine import engine as engine_module
from sdfast.errors import SdfastError
from sdfast.inputs.parameters.png import read_parameters
from sdfast.inputs.parameters.texts import read_texts
from sdfast.inputs.request import Request
from sdfast.models import Model

QUICK = ["--size", "32", "--steps", "2"]
ROOT = Path(__file__).parents[1]

FIRST_MANIFEST = """\
{"version": 1, "source": "old.csv", "line": 2, "file": "cat-7-0123456789ab.png", "size": [512, 512], \
"milliseconds": 98.1, "notices": [], "id": "0123456789ab", "seed": 7, "settings": {"scribble": "cat.png", \
"prompt": "a café", "added_prompt": "", "negative_prompt": "", "seed": 7, "size": 512, "steps": 20, \
"guidance": 9.0, "strength": 1.0, "guess_mode": false, "eta": 0.0, "sampler": "ddim", "control_start": 0.0, \
"control_end": 1.0, "ink": "auto"}, "model": {"Model": "sd15", "ControlNet": "control_v11p_sd15_scribble"}}
{"version": 1, "source": "old.csv", "line": 3, "error": "steps should be from 1 to 100, not '0'"}
"""


class Studio:
    """A table of jobs, and the command run on it with a model that is already loaded."""

    def __init__(self, folder, engine):
        self.folder, self.engine, self.out, self.table = folder, engine, folder / "out", folder / "jobs.csv"
        self.batches = []
        for number in range(3):
            self.draw(f"{number}.png", number)

    def draw(self, name, slant):
        sketch = Image.new("L", (32, 32), "white")
        ImageDraw.Draw(sketch).line((2, 4 + 8 * slant, 30, 28), "black", 2)
        sketch.save(self.folder / name)

    def write(self, *rows, header="scribble,prompt,seed"):
        self.table.write_text("\n".join([header, *rows]), "utf-8")

    def write_many(self, count):
        self.write(*(f"{number % 3}.png,house {number}" for number in range(count)))

    def arguments(self, out=None):
        return ["batch", str(self.table), "-o", str(out or self.out), *QUICK]

    def run(self, *flags, out=None, status=0):
        self.batches.clear()
        result = CliRunner().invoke(app, [*self.arguments(out), *flags], catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result.output

    def records(self, out=None):
        return [json.loads(line) for line in ((out or self.out) / "manifest.jsonl").read_bytes().splitlines()]

    def stamps(self):
        return {path.name: (path.stat().st_mtime_ns, path.read_bytes()) for path in self.out.glob("*.png")}

    def assert_complete(self, count, kept):
        files = [record["file"] for record in self.records()]
        assert len(files) == count
        assert {path.name for path in self.out.iterdir()} - {".manifest.lock"} == {
            *files,
            "index.html",
            "manifest.jsonl",
        }
        assert self.stamps().items() >= kept.items()
        assert all(pixels(self.out / file).shape == (32, 32, 3) for file in files)


def pixels(source):
    return np.asarray(source if isinstance(source, Image.Image) else Image.open(source), int)


def assert_same_pictures(folder, other):
    names = sorted(path.name for path in folder.glob("*.png"))
    assert names == sorted(path.name for path in other.glob("*.png"))
    assert max(np.abs(pixels(folder / name) - pixels(other / name)).max() for name in names) <= 1


@pytest.fixture(scope="module")
def engine(tiny_model):
    return Engine.load(tiny_model, device="cpu")


@pytest.fixture
def studio(tmp_path, engine, monkeypatch):
    studio, run = Studio(tmp_path, engine), engine.run
    monkeypatch.setattr(ModelFlags, "load", lambda _: engine)
    monkeypatch.setattr(
        engine, "run", lambda jobs, *rest: studio.batches.append(len(jobs)) or run(jobs, *rest)
    )
    return studio


@pytest.fixture
def idle(studio, monkeypatch):
    """The studio with no network run: a picture is its control map."""

    def run(jobs, kernels):
        studio.batches.append(len(jobs))
        return [
            Result([job.control.convert("RGB")], job.control, {"all": 8}, job.request, []) for job in jobs
        ]

    monkeypatch.setattr(studio.engine, "run", run)
    return studio


def test_a_picture_from_a_batch_matches_its_twin_made_alone(studio):
    studio.write(
        "0.png,a house,1,9,1,2",
        "1.png,a (red) boat,,4,0.5,",
        "2.png,a tree,1,9,2,",
        header="scribble,prompt,seed,guidance,strength,count",
    )
    output = studio.run("--sampler", "euler-a")
    assert studio.batches == [4]
    assert "4/4" in output and "left" in output and "4 made" in output

    records = studio.records()
    assert [(record["line"], record["seed"]) for record in records[:2]] == [(2, 1), (2, 2)]
    assert len({pixels(studio.out / record["file"]).tobytes() for record in records}) == 4
    for record in records:
        path, settings = studio.out / record["file"], record["settings"]
        alone = studio.engine.generate(
            Request(**settings | {"scribble": studio.folder / settings["scribble"]})
        )
        assert np.abs(pixels(path) - pixels(alone.images[0])).max() <= 1
        assert int(read_parameters(path)[0]["seed"]) == record["seed"]
        assert record["milliseconds"] > 0 and record["size"] == [32, 32]


def test_kernels_off_gives_the_same_pictures(studio):
    studio.write_many(2)
    studio.run()
    studio.run("--kernels", "off", out=studio.folder / "stock")
    assert_same_pictures(studio.out, studio.folder / "stock")


def test_jobs_of_one_shape_share_batches_wherever_they_stand(idle):
    kinds = ["0.png,a,32", "0.png,b,40", f"0.png,{'long ' * 60},32"]
    idle.write(*kinds * 9, header="scribble,prompt,size")
    idle.run()
    assert sorted(idle.batches) == [1, 1, 1, 8, 8, 8]
    assert [record["line"] for record in idle.records()] == list(range(2, 29))


def test_a_gpu_pads_the_last_batch_rather_than_capture_another_size(idle, monkeypatch):
    create = runner.Runner.__init__
    monkeypatch.setattr(runner.Runner, "__init__", lambda s, *a: create(s, *a) or setattr(s, "_pads", True))
    idle.write_many(11)
    idle.run()
    assert idle.batches == [8, 8]
    idle.assert_complete(11, {})


def test_reading_and_writing_go_on_while_the_engine_works(idle, monkeypatch):
    engine, run, prepare, save = idle.engine, idle.engine.run, idle.engine.prepare, runner.save_picture
    second_read, second_running, first_saved = (threading.Event() for _ in range(3))

    def prepare_and_tell(request):
        if request.prompt == "house 1":
            second_read.set()
        return prepare(request)

    def run_and_wait(jobs, kernels):
        assert second_read.wait(20)
        if idle.batches:
            second_running.set()
            assert first_saved.wait(20)
        return run(jobs, kernels)

    def save_late(*arguments):
        assert second_running.wait(20)
        notices = save(*arguments)
        first_saved.set()
        return notices

    monkeypatch.setattr(engine, "prepare", prepare_and_tell)
    monkeypatch.setattr(engine, "run", run_and_wait)
    monkeypatch.setattr(runner, "save_picture", save_late)
    idle.write_many(2)
    idle.run("--batch-size", "1")
    idle.assert_complete(2, {})


def test_bad_rows_are_reported_and_the_others_run(idle):
    whole = (idle.folder / "0.png").read_bytes()
    (idle.folder / "cut.png").write_bytes(whole[: len(whole) // 2])
    idle.write("0.png,a", "lost.png,b", "1.png,c,[/x]\x1b", "cut.png,d", "2.png,e")
    output = idle.run(status=1)
    assert output.index("jobs.csv, line 3: cannot read") < output.index("3 to make")
    assert "line 4: seed should be" in output and "\x1b" not in output
    assert "line 5: cannot read" in output
    assert [("file" in record, "error" in record) for record in idle.records()] == [
        (good, not good) for good in (True, False, False, False, True)
    ]
    assert "Failed (3)" in (idle.out / "index.html").read_text()

    kept = idle.stamps()
    idle.draw("cut.png", 0)
    idle.write("0.png,a", "0.png,b", "1.png,c", "cut.png,d", "2.png,e")
    idle.run()
    assert idle.batches == [3]
    idle.assert_complete(5, kept)


def test_no_model_is_loaded_when_every_row_is_bad(studio, monkeypatch):
    monkeypatch.delattr(ModelFlags, "load")
    studio.write("lost.png,a")
    assert "line 2" in studio.run(status=1)
    assert "error" in studio.records()[0]


def test_a_row_that_clashes_with_the_models_defaults_fails_alone(idle, monkeypatch):
    monkeypatch.setattr(idle.engine.model, "defaults", {"control_end": 0.5})
    idle.write("0.png,0.6", "0.png,0.4", header="scribble,control_start")
    assert idle.run(status=1).count("line 2: control_start") == 1
    assert idle.batches == [1]


def test_a_second_run_makes_only_what_is_missing_or_changed(idle):
    idle.write("0.png,a,-1", "1.png,b,", "2.png,c,3")
    idle.run()
    kept, records = idle.stamps(), idle.records()
    assert "0 made, 3 already there" in idle.run()
    assert (idle.batches, idle.stamps(), idle.records()) == ([], kept, records)

    idle.write("2.png,c,3", "0.png,new,", "1.png,b,", "0.png,a,-1")
    idle.run()
    assert idle.batches == [1]
    idle.run("--count", "2")
    assert idle.batches == [4]
    idle.draw("1.png", 0)
    idle.write("2.png,c,4", "1.png,b,", "0.png,a,-1")
    idle.run()
    assert idle.batches == [2]
    idle.assert_complete(10, kept)
    assert "earlier jobs (7)" in (idle.out / "index.html").read_text()

    (idle.out / records[0]["file"]).unlink()
    idle.run()
    assert idle.batches == [1]
    assert idle.stamps()[records[0]["file"]][1] == kept[records[0]["file"]][1]


def test_a_fast_row_has_its_own_id_and_batch_and_an_exact_one_keeps_its_id(idle):
    idle.write("0.png,a,1")
    idle.run()
    idle.write("0.png,a,1,Fast", "0.png,a,1,exact", "1.png,b,2,", header="scribble,prompt,seed,Precision")
    assert "2 to make, 1 already there" in idle.run() and idle.batches == [1, 1]
    assert sorted(record["settings"]["precision"] for record in idle.records()) == ["exact", "exact", "fast"]


def test_other_weights_are_another_job_but_another_dtype_is_not(idle, make_pipe, monkeypatch):
    pipe, generator = make_pipe(), torch.Generator().manual_seed(1)
    trained = make_pipe()
    for weight in trained.unet.parameters():
        weight += 1e-3 * weight.std() * torch.randn(weight.shape, generator=generator)
    idle.write_many(1)
    models = Model(pipe), Model(make_pipe(dtype=torch.float16), name="renamed"), Model(trained)
    for model, pictures in zip(models, (1, 1, 2), strict=True):
        monkeypatch.setattr(idle.engine, "model", model)
        idle.run()
        idle.assert_complete(pictures, {})


def test_users_text_stays_text(idle):
    name, prompt = "<b>#%2e&.png", "\"\"><script>alert('x')</script>"
    idle.draw(name, 0)
    idle.write(f'{name},"{prompt}"', "<i>.png,a")
    idle.run(status=1)
    page = (idle.out / "index.html").read_text()
    assert "<script" not in page and "<i>" not in page and "&lt;script&gt;" in page
    assert f'src="{idle.records()[0]["file"]}"' in page and idle.records()[0]["file"].startswith("b-2e-")


def test_skipped_columns_are_named_once(idle):
    idle.write("0.png,a,7,x", "1.png,b,8,y", header="scribble,prompt,CFG,# mine")
    assert idle.run().count("are skipped: cfg\n") == 1


def test_a_notice_names_its_row(studio):
    Image.new("L", (32, 32), "white").save(studio.folder / "blank.png")
    studio.write("0.png,a", "blank.png,b")
    assert "note: jobs.csv, line 3: " in studio.run()
    assert ["blank" in " ".join(record["notices"]) for record in studio.records()] == [False, True]


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("index.html", "<h1>My site</h1>", "not sdfast's"),
        ("manifest.jsonl", '{"scribble": "0.png"}\n', "not sdfast's"),
        ("manifest.jsonl", "my notes\n", "not sdfast's"),
        ("manifest.jsonl", '{"version": 2}\n', "newer sdfast"),
    ],
)
def test_files_that_are_not_ours_are_left_alone(idle, name, text, cause):
    idle.write_many(1)
    idle.out.mkdir()
    (idle.out / name).write_text(text)
    assert cause in idle.run(status=1)
    assert {path.name: path.read_text() for path in idle.out.iterdir()} == {name: text}


def test_pictures_are_not_written_among_the_sketches(idle):
    idle.table = idle.folder
    assert "another folder" in idle.run("--prompt", "a", out=idle.folder, status=1)
    idle.run("--prompt", "a")
    assert [record["settings"]["scribble"] for record in idle.records()] == ["0.png", "1.png", "2.png"]


def test_a_manifest_of_the_first_version_opens_whole(idle):
    idle.out.mkdir()
    (idle.out / "manifest.jsonl").write_text(FIRST_MANIFEST, "utf-8")
    picture, failure = map(json.loads, FIRST_MANIFEST.splitlines())
    assert list(manifest.read(idle.out / "manifest.jsonl")) == [picture, failure]
    idle.draw(f"out/{picture['file']}", 0)
    idle.write_many(1)
    idle.run()
    new, old = idle.records()
    assert old == picture
    assert new.keys() >= old.keys() and new["settings"].keys() >= old["settings"].keys()
    assert "a café" in (idle.out / "index.html").read_text("utf-8")


def test_a_torn_manifest_is_mended_without_remaking_pictures(idle):
    idle.write_many(3)
    idle.run()
    kept, records, path = idle.stamps(), idle.records(), idle.out / "manifest.jsonl"
    path.write_bytes(path.read_bytes()[:-40])
    idle.write_many(4)
    idle.run()
    idle.assert_complete(4, kept)
    assert idle.records()[:3] == [*records[:2], records[2] | {"milliseconds": None}]


def test_a_full_disk_loses_no_finished_picture(idle, monkeypatch):
    room, sync = iter(range(5)), os.fsync

    def sync_until_full(file):
        if next(room, None) is None:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        sync(file)

    idle.write_many(60)
    with monkeypatch.context() as full:
        full.setattr(os, "fsync", sync_until_full)
        assert "No space left" in idle.run("--batch-size", "2", status=1).splitlines()[-1]
    kept = idle.stamps()
    assert len(kept) == len(idle.records()) == 5
    assert sum(idle.batches) < 30
    idle.run()
    assert sum(idle.batches) == 55
    idle.assert_complete(60, kept)


def test_a_write_that_the_system_cuts_short_leaves_the_manifest_whole(idle):
    resource = pytest.importorskip("resource")
    idle.write_many(12)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (3000, limits[1]))
    try:
        output = idle.run(status=1)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "manifest.jsonl: File too large" in output
    kept = idle.stamps()
    assert 0 < len(idle.records()) < len(kept)
    idle.run()
    idle.assert_complete(12, kept)


def test_running_out_of_memory_fails_only_the_job_that_cannot_fit(studio, monkeypatch):
    render = engine_module._render

    def render_little(stages, batch, *rest):
        if len(batch) > 2 or any(job.request.prompt == "house 3" for job, _ in batch):
            raise torch.OutOfMemoryError("CUDA out of memory")
        return render(stages, batch, *rest)

    studio.write_many(6)
    with monkeypatch.context() as small:
        small.setattr(engine_module, "_render", render_little)
        small.setattr(gc, "collect", lambda: 0)
        assert "line 5: out of memory" in studio.run("--batch-size", "4", status=1)
    kept = studio.stamps()
    assert len(kept) == 5
    studio.run()
    assert studio.batches == [1]
    studio.assert_complete(6, kept)


@pytest.mark.parametrize("allocate", [lambda: torch.empty(2**60, dtype=torch.uint8), lambda: bytes(2**60)])
def test_the_hosts_memory_running_out_fails_only_that_job(idle, monkeypatch, allocate):
    run = idle.engine.run

    def run_greedily(jobs, kernels):
        return allocate() if any(job.request.prompt == "house 1" for job in jobs) else run(jobs, kernels)

    monkeypatch.setattr(idle.engine, "run", run_greedily)
    idle.write_many(3)
    assert "line 3: out of memory" in idle.run(status=1)
    assert len(idle.stamps()) == 2


@pytest.mark.parametrize("room", [1, 6, 12, 24])
def test_a_full_temporary_folder_is_one_line(idle, monkeypatch, room):
    connect = sqlite3.connect

    def cramped(name):
        database = connect(name)
        database.execute(f"PRAGMA max_page_count = {room}")
        return database

    monkeypatch.setattr(sqlite3, "connect", cramped)
    idle.write_many(100)
    assert "in the temporary folder (database or disk is full)" in idle.run(status=1).splitlines()[-1]


def test_a_sketch_edited_during_the_run_is_not_saved_under_its_old_id(idle, monkeypatch):
    monkeypatch.setattr(ModelFlags, "load", lambda _: idle.draw("1.png", 3) or idle.engine)
    idle.write_many(3)
    assert "1.png changed during the run" in idle.run(status=1)
    kept = idle.stamps()
    assert len(kept) == 2
    idle.run()
    idle.assert_complete(3, kept)


def test_the_manifest_keeps_every_digit_of_a_long_seed(idle):
    idle.write(f"0.png,a,{2**64 - 1}", f"0.png,a,{2**53 - 1}")
    idle.run()
    seeds = [(record["seed"], record["settings"]["seed"]) for record in idle.records()]
    assert seeds == [("18446744073709551615",) * 2, (2**53 - 1,) * 2]


INTERRUPT_TWICE = """
import signal
from sdfast.cli.main import main
from sdfast.batch import run

def interrupted(*_):
    try:
        signal.raise_signal(signal.SIGINT)
    finally:
        print("cleaning up", flush=True)
        try:
            signal.raise_signal(signal.SIGINT)
        finally:
            print("still running", flush=True)

signal.signal(signal.SIGINT, signal.default_int_handler)
run.run_batch = interrupted
main(["batch", "jobs.csv", "-o", "out"])
"""


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX exit statuses")
def test_a_second_interrupt_ends_the_process_at_once():
    ended = subprocess.run([sys.executable, "-c", INTERRUPT_TWICE], cwd=ROOT, capture_output=True, text=True)
    assert (ended.returncode, ended.stdout) == (-signal.SIGINT, "cleaning up\n")
    assert ended.stderr.strip() == "Saving what is finished. Another Ctrl-C stops at once."


def test_an_interrupt_saves_what_is_finished(idle, monkeypatch):
    run = idle.engine.run

    def run_once(jobs, kernels):
        if idle.batches:
            raise KeyboardInterrupt
        return run(jobs, kernels)

    monkeypatch.setattr(idle.engine, "run", run_once)
    idle.write_many(12)
    assert "8 made" in idle.run(status=130)
    idle.assert_complete(8, {})


KILL_AT_FIFTH_WRITE = """
import itertools, os, signal
from sdfast.cli.main import main
writes, sync = itertools.count(1), os.fsync
os.fsync = lambda file: os.kill(os.getpid(), signal.SIGKILL) if next(writes) == 5 else sync(file)
main()
"""


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGKILL")
def test_kill_9_in_the_middle_of_a_write_loses_no_finished_picture(studio, tiny_model):
    studio.write_many(8)
    flags = ["--model", tiny_model, "--device", "cpu", "--batch-size", "1"]
    killed = subprocess.run(
        [sys.executable, "-c", KILL_AT_FIFTH_WRITE, *studio.arguments(), *flags], cwd=ROOT
    )
    assert killed.returncode == -signal.SIGKILL
    kept = studio.stamps()
    assert 0 < len(kept) <= 4 and list(studio.out.glob(".*.tmp"))
    studio.run()
    assert studio.batches == [8 - len(kept)]
    studio.assert_complete(8, kept)


def test_two_processes_under_torchrun_give_the_pictures_of_one(studio, tiny_model):
    # The first process has far less to do, and must not take the second down by failing early.
    studio.write(
        "0.png,a,1",
        "1.png,b,40",
        "lost.png,c,1",
        "2.png,d,2",
        "lost.png,e,1",
        "0.png,f,2",
        header="scribble,prompt,steps",
    )
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    launcher = [
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
        f"--master-port={port}",
    ]
    command = ["-m", "sdfast", *studio.arguments(), "--model", tiny_model, "--device", "cpu"]
    two = subprocess.run(
        [sys.executable, "-m", *launcher, *command], cwd=ROOT, capture_output=True, text=True, timeout=600
    )
    assert two.returncode == 1
    assert "[1/2] 1 made" in two.stderr and "[2/2] 3 made" in two.stderr, two.stderr
    assert two.stderr.count("line 4: cannot read") == 1

    one = studio.folder / "one"
    studio.run(out=one, status=1)
    assert_same_pictures(studio.out, one)
    assert [record.get("file") for record in studio.records()] == [r.get("file") for r in studio.records(one)]


def test_each_process_takes_its_own_gpu(monkeypatch):
    chosen = []
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr(torch.cuda, "set_device", chosen.append)
    for name, value in {"RANK": "6", "WORLD_SIZE": "8", "LOCAL_RANK": "2"}.items():
        monkeypatch.setenv(name, value)
    shard = Shard.from_environment()
    assert [shard.claim_device(asked) for asked in (None, "cpu", "cuda:0")] == ["cuda:2", "cpu", "cuda:0"]
    assert chosen == [2]
    monkeypatch.setenv("RANK", "8")
    with pytest.raises(SdfastError, match="below WORLD_SIZE"):
        Shard.from_environment()


def test_no_object_is_kept_for_each_job(idle, monkeypatch):
    """tools/bench_batch.py --memory measures the whole process, with 10,000 jobs."""
    blocks, render = [], sheet.render

    def count_blocks(*records):  # the last step, with rows, plan and records all still in use
        gc.collect()
        blocks.append(sys.getallocatedblocks())
        return render(*records)

    monkeypatch.setattr(sheet, "render", count_blocks)
    for count in (60, 20, 220):  # the first run fills caches
        idle.write_many(count)
        idle.run(out=idle.folder / str(count))
    assert blocks[2] - blocks[1] < 200 * 15  # keeping a job costs 200 blocks; caches wander by 1,500 in all


def test_a_rows_other_pictures_are_part_of_its_id_and_a_missing_one_is_named(studio):
    control = '"model=0,map=2.png,strength=0.5"'
    rows = ["0.png,,,,a", ",0.png,,,b", "0.png,0.png,,,c", "0.png,1.png,0.png,,d", f"0.png,,,{control},e"]
    studio.write(*rows, "0.png,lost.png", header="scribble,image,mask,controls,image id")
    assert "line 7: cannot read" in (output := studio.run(status=1)) and "lost.png" in output
    before = studio.records()[:5]
    assert "denoise" not in before[0]["settings"] and "scribble" not in before[1]["settings"]
    assert before[3]["settings"].items() >= {"image": "1.png", "mask": "0.png", "denoise": 0.6}.items()
    assert before[4]["settings"]["controls"][0].items() >= {"map": "2.png", "strength": 0.5}.items()

    studio.draw("1.png", 3)
    studio.draw("2.png", 3)
    studio.run(status=1)
    kept = [old["id"] == new["id"] for old, new in zip(before, studio.records(), strict=False)]
    assert kept == [True, True, True, False, False] and sum(studio.batches) == 2

    studio.table = studio.folder / "jobs.jsonl"
    job = {"scribble": "0.png", "controls": [{"model": 0, "map": "2.png", "strength": 0.5}]}
    studio.table.write_text(json.dumps(job))
    studio.run()
    assert studio.batches == []  # it is the table's job


def test_a_folder_in_another_format_or_without_metadata_is_made_anew(studio):
    studio.write("0.png,a secret,1")
    studio.run()
    for flags, suffix, holds in (("--no-metadata", ".png", False), ("--format JPEG", ".jpg", True)):
        studio.run(*flags.split())
        file = studio.out / studio.records()[0]["file"]
        assert file.suffix == suffix and ("a secret" in str(read_texts(file))) == holds
        studio.run(*flags.split())
        assert not studio.batches


def test_variations_and_margins_are_columns(studio):
    studio.write(
        "0.png,a house,1,2,0.5,1.png,right=8",
        header="scribble,prompt,seed,count,Variation strength,image,extend",
    )
    studio.run()
    first, second = (record["settings"] for record in studio.records())
    assert (second["seed"], second["variation_seed"]) == (1, first["variation_seed"] + 1)
    assert first["variation_seed"] >= 0 and studio.records()[0]["size"] == [40, 32]
