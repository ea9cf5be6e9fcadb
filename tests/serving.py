"""What the tests of the server and of the page share."""

import base64
import dataclasses
import io
import json
import threading
import time
from contextlib import contextmanager

import httpx
from PIL import Image, ImageDraw
from websockets.sync.client import connect

from sdfast.resources import resource
from sdfast.server.pictures import png_url

TEAPOT = resource("assets", "examples", "teapot.png")
_HTTP = httpx.Client(timeout=60, trust_env=False, limits=httpx.Limits(max_keepalive_connections=0))


def sketch(offset=0, size=(128, 128)):
    image = Image.new("L", size, "white")
    ImageDraw.Draw(image).ellipse((10 + 5 * offset, 20, 70 + 5 * offset, 100), outline="black", width=3)
    return png_url(image)


def generations(url, **fields):
    """The response to a sketch, by default on the quick model."""
    order = {"scribble": sketch(), "model": "other"} | fields
    return _HTTP.post(f"{url}v1/images/generations", json=order)


def png(url, **fields):
    return base64.b64decode(generations(url, **fields).raise_for_status().json()["data"][0]["b64_json"])


def opened(content):
    return Image.open(io.BytesIO(base64.b64decode(content) if isinstance(content, str) else content))


class Live:
    """A client of /v1/live."""

    def __init__(self, socket):
        self.socket = socket

    def send(self, **fields):
        self.socket.send(json.dumps({"scribble": sketch(), "model": "other"} | fields))

    def receive(self):
        message = json.loads(self.socket.recv(30))
        return message | {"files": [self.socket.recv(30) for _ in range(message.get("count", 0))]}

    def outcome(self):
        """The next message that is no status."""
        deadline = time.monotonic() + 60
        while (message := self.receive())["type"] == "status":
            assert time.monotonic() < deadline
        return message

    def wait_for(self, doing):
        assert any(self.receive()["doing"].startswith(doing) for _ in range(300))  # 30 s


@contextmanager
def live(url, **options):
    with connect(f"ws{url[4:]}v1/live", proxy=None, max_queue=None, **options) as socket:
        yield Live(socket)


@contextmanager
def waiting_for(url, doing, **fields):
    """A visitor who has been shown this status, and hangs up when the block ends."""
    with live(url) as visitor:
        visitor.send(**fields)
        visitor.wait_for(doing)
        yield visitor


def until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


class Spy:
    """Records what the engines are asked and what they answer, and can hold a picture in mid-run."""

    def __init__(self):
        self.engine = None  # the one that was asked last
        self.gate = threading.Event()
        self.reset()

    def reset(self):
        self.started, self.finished, self.cancelled = [], [], []
        self.batches = []  # the number of jobs in each
        self.prepared = []  # for each request: the thread that prepared it, and the LoRAs in place by then
        self.timings = None  # to report in place of the real ones
        self.patient = False  # whether a held picture waits for the gate even to be cancelled
        self.gate.set()

    def watch(self, engine):
        from sdfast import Cancelled

        prepare, run = engine.prepare, engine.run

        def noted(request):
            self.prepared.append((threading.current_thread().name, engine.model.loras))
            return prepare(request)

        def watched(jobs, kernels=True, progress=None):
            def held(done, total):
                progress(done, total)
                while not self.gate.wait(0.01):
                    if not self.patient:
                        progress(done, total)

            self.engine, requests = engine, [job.request for job in jobs]
            self.batches.append(len(jobs))
            self.started += [(request, kernels) for request in requests]
            try:
                results = run(jobs, kernels, progress and held)
            except Cancelled:
                self.cancelled += requests
                raise
            # Too slow for two frames in flight on any machine, so that the last to finish is the last sent.
            timings = self.timings or results[0].timings | {"inputs": 51.0}
            results = [dataclasses.replace(result, timings=timings) for result in results]
            self.finished += results
            return results

        engine.prepare, engine.run = noted, watched
        return engine
