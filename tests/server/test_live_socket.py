"""`/v1/live`."""

import re
from pathlib import Path

import numpy as np
from PIL import Image
from serving import TEAPOT, live, opened, until


def test_a_request_gets_a_preview_and_then_its_pngs_and_control_map(url, spy):
    with live(url) as visitor:
        visitor.send(id="a", seed=1, count=2, preview=True, output_format="png", control_map=True)
        preview, whole = visitor.outcome(), visitor.outcome()
    facts = [(each["id"], each["format"], each["last"], each["seed"]) for each in (preview, whole)]
    assert facts == [("a", "jpeg", False, 1), ("a", "png", True, 1)]
    result = spy.finished[0]
    assert [opened(file).tobytes() for file in whole["files"]] == [each.tobytes() for each in result.images]
    assert np.abs(np.array(opened(preview["files"][0]), int) - result.images[0]).mean() < 8
    assert opened(whole["control_map"].partition(",")[2]).tobytes() == result.control.tobytes()


def test_the_newest_request_wins_and_the_one_under_way_is_finished(url, spy):
    spy.gate.clear()
    with live(url) as visitor:
        for number in range(5):
            visitor.send(id=number, seed=number)
        messages = [visitor.outcome() for _ in range(3)]
        spy.gate.set()
        messages += [visitor.outcome() for _ in range(2)]
    told = [(each["type"], each["id"]) for each in messages]
    assert told == [("dropped", 1), ("dropped", 2), ("dropped", 3), ("frame", 0), ("frame", 4)]
    assert [request.seed for request, _ in spy.started] == [0, 4]


def test_cancel_and_hanging_up_stop_the_engine(url, spy):
    spy.gate.clear()
    with live(url) as visitor:
        visitor.send(id=1)
        visitor.wait_for("Generating")
        visitor.send(id=2)
        visitor.socket.send('{"cancel": 1}')
        assert visitor.outcome() == {"type": "dropped", "id": 1, "files": []}
        until(lambda: len(spy.started) == 2)
    until(lambda: len(spy.cancelled) == 2)
    assert not spy.finished


def test_an_error_names_its_request_and_leaves_the_socket_open(url):
    with live(url) as visitor:
        for text in ("{", "[]", b"\xff"):
            visitor.socket.send(text)
            assert visitor.outcome()["status"] == 400
        for fields in ({"steps": 0}, {"scribble": "AAAA"}):
            visitor.send(id=7, **fields)
            error = visitor.outcome()
            assert (error["type"], error["id"], error["error"]["fields"]) == ("error", 7, list(fields))
        visitor.send()
        assert visitor.outcome()["type"] == "frame"


def test_the_example_in_the_docs_runs(url, tmp_path, monkeypatch):
    page = (Path(__file__).parents[2] / "docs" / "api.md").read_text("utf-8")
    (example,) = [code for code in re.findall(r"```python\n(.*?)```", page, re.DOTALL) if "v1/live" in code]
    monkeypatch.chdir(tmp_path)
    Path("sketch.png").write_bytes(TEAPOT.read_bytes())
    exec(example.replace("127.0.0.1:7860/", url.removeprefix("http://")), {})
    assert Image.open("frame.jpg").size == (64, 64)
