"""Downloads from a hub that is slow, busy or changing, and sources that name a part of a repository."""

import _thread
import json
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import Future
from contextlib import nullcontext
from pathlib import Path

import pytest
from huggingface_hub import constants
from mock_hub import COMMIT, Stall, write_json

from sdfast import Cancelled, SdfastError
from sdfast.models.sources import downloads
from sdfast.models.sources.locations import locate
from sdfast.models.sources.waits import result_of, watched_by

NAME = "someone/parts"
NETWORKS = ("unet", "vae")


@pytest.fixture
def folder(hub, monkeypatch, tmp_path):
    """A repository of two networks and two single files, on a hub of its own."""
    monkeypatch.setattr(hub, "root", tmp_path / "hub")
    folder = hub.root / NAME
    for network in (*NETWORKS, "models/image_encoder"):
        write_json(folder / network / "config.json", {"name": network})
        (folder / network / "model.safetensors").write_text(f"old {network}")
    for file in ("one step.safetensors", "models/adapter.safetensors"):
        (folder / file).write_text(file)
    return folder


def load():
    repository = locate(NAME)
    assert repository.config("unet/config.json") == {"name": "unet"}
    return [(repository.fetch_weights(each, False)[0] / "model.safetensors").read_text() for each in NETWORKS]


OLD, NEW = ([f"{age} {network}" for network in NETWORKS] for age in ("old", "new"))


def cached(pattern):
    return list(Path(constants.HF_HUB_CACHE).rglob(pattern))


class Watcher:
    def __init__(self, cancels=lambda *status: False):
        self.seen, self.cancels, self.waiting = [], cancels, nullcontext

    def report(self, doing, done=None, total=None):
        self.seen.append((doing, done, total))
        if self.cancels(doing, done):
            raise Cancelled


@pytest.mark.parametrize("file", ["one step.safetensors", "models/adapter.safetensors"])
def test_a_source_names_one_file_of_a_repository(hub, folder, file):
    assert locate(f"{NAME}/{file}").read_text() == file
    assert hub.downloads == [f"{NAME}/{file}"]
    hub.refusal = (503, "")
    assert locate(f"{NAME}/{file}").read_text() == file
    with pytest.raises(SdfastError, match="status 503"):
        locate(f"{NAME}/unet/model.safetensors")


def test_a_source_names_a_subfolder(hub, folder):
    for hub.refusal in (None, (503, "")):
        encoder = locate(f"{NAME}/models/image_encoder")
        assert encoder.config("config.json") == {"name": "models/image_encoder"}
        place, _ = encoder.fetch_weights("", half=True)
        assert (place / "model.safetensors").read_text() == "old models/image_encoder"
    assert hub.downloads == [f"{NAME}/models/image_encoder/{x}" for x in ("config.json", "model.safetensors")]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (f"{NAME}/other.safetensors", "has no file other.safetensors"),
        (f"{NAME}/model", "has no folder model"),
        (f"{NAME}/model.bin", "pickled"),
        (f"{NAME}/../parts/unet", "^cannot load .* no such file or folder"),
        ("hub/loras/ink.safetensors", "^cannot load .* no such file or folder"),  # hub/ is a folder here
    ],
)
def test_a_wrong_path_in_a_repository(folder, tmp_path, monkeypatch, source, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SdfastError, match=message):
        locate(source).config("config.json")


def test_an_expired_token_does_not_block_a_public_model(hub, folder, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", False)
    monkeypatch.setenv("HF_TOKEN", "hf_expired")
    monkeypatch.setattr(hub, "refuses_tokens", True)
    assert load() == OLD
    with pytest.raises(SdfastError, match=r"refused your token.*hf auth login"):
        locate("someone/private").config("config.json")


def test_a_busy_hub_is_asked_again_for_a_while(hub, folder, monkeypatch):
    pauses = []
    monkeypatch.setattr(downloads.time, "sleep", pauses.append)
    monkeypatch.setattr(hub, "busy", 1)
    monkeypatch.setattr(hub, "retry_after", 3600)
    with pytest.raises(SdfastError, match="status 429"):
        load()
    hub.busy, hub.retry_after = 3, 2
    with watched_by(watcher := Watcher()):
        assert load() == OLD
    assert ("Waiting for the hub, which is busy", None, None) in watcher.seen
    hub.busy, hub.retry_after = 1, 60  # not worth the wait, now that there is a copy
    assert load() == OLD
    assert pauses == [2, 2, 4]


def test_a_moved_main_does_not_strand_a_complete_copy(hub, folder, monkeypatch):
    assert load() == OLD
    for network in NETWORKS:
        (folder / network / "model.safetensors").write_text(f"new {network}")
    monkeypatch.setattr(hub, "commit", "f" * 40)
    monkeypatch.setattr(hub, "lost", "unet/model")
    assert load() == OLD

    hub.lost = "vae/model"
    with pytest.raises(SdfastError, match="cannot download"):
        load()  # rather than put the new UNet with the old VAE
    hub.refusal = (503, "")
    assert load() == OLD
    assert cached("main")[0].read_text() == COMMIT

    hub.lost = None
    for hub.refusal in (None, (503, "")):
        assert load() == NEW
    assert cached("main")[0].read_text() == hub.commit


def test_a_watcher_sees_progress_and_cancelling_leaves_no_partial_file(hub, folder):
    (folder / "unet/model.safetensors").write_bytes(bytes(24 * 10**6))
    watcher = Watcher(cancels=lambda doing, done: done)
    with Stall(hub, "unet/model"), watched_by(watcher):
        with pytest.raises(Cancelled):
            load()
        assert not cached("*.incomplete")
    doing, done, total = watcher.seen[-1]
    assert (doing, total) == ("Downloading parts/unet (MB)", 24) and 0 < done <= 12

    with watched_by(watcher := Watcher()):
        assert len(load()[0]) == 24 * 10**6
    assert ("Reading parts/unet (MB)", 24, 24) in watcher.seen


def test_cancelling_leaves_no_partial_file_where_an_open_one_cannot_be_deleted(hub, folder, monkeypatch):
    (folder / "unet/model.safetensors").write_bytes(bytes(24 * 10**6))
    monkeypatch.setattr(downloads, "_CLOSING_SECONDS", 30)
    unlink = Path.unlink

    def as_on_windows(path, **options):
        if path.suffix == ".incomplete" and threading.current_thread().name != "hub-request":
            stall.over.set()
            raise PermissionError
        unlink(path, **options)

    monkeypatch.setattr(Path, "unlink", as_on_windows)
    with Stall(hub, "unet/model") as stall, watched_by(Watcher(cancels=lambda doing, done: done)):
        with pytest.raises(Cancelled):
            load()
        assert not cached("*.incomplete")


def test_ctrl_c_ends_a_wait_even_if_it_wakes_no_lock(request):
    """That is how Windows delivers it, and how `interrupt_main` does everywhere."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, previous))
    download = Future()
    end = threading.Timer(20, download.set_result, [None])
    with pytest.raises(KeyboardInterrupt):
        end.start()
        threading.Timer(0.2, _thread.interrupt_main).start()
        result_of(download)
    end.cancel()
    assert not download.done()


def test_ctrl_c_ends_the_process_while_a_download_hangs(hub, folder):
    # The packages' own modules are left out, since they import PyTorch.
    program = f"""
import signal, sys, types
signal.signal(signal.SIGINT, signal.default_int_handler)
for name in ("sdfast", "sdfast.models"):
    sys.modules[name] = package = types.ModuleType(name)
    package.__path__ = [{json.dumps(str(Path(downloads.__file__).parents[3]))} + "/" + name.replace(".", "/")]
from sdfast.models.sources.locations import locate
locate("{NAME}/unet").fetch_weights("", False)
"""
    settings = {"HF_ENDPOINT": hub.url, "HF_HUB_CACHE": constants.HF_HUB_CACHE, "HF_HOME": str(folder.parent)}
    settings["HF_HUB_DISABLE_TELEMETRY"] = "1"
    with Stall(hub, "unet/model") as stall:
        with subprocess.Popen([sys.executable, "-c", program], env=settings) as process:
            assert stall.reached.wait(60)
            time.sleep(0.5)
            process.send_signal(signal.SIGINT)
            assert process.wait(8) == -signal.SIGINT
        assert not cached("*.incomplete")
