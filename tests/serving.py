"""What the tests of the server and of the page share."""

import base64
import dataclasses
import io
import threading
import time

import httpx
from PIL import Image, ImageDraw

from sdfast.resources import resource
from sdfast.server.pictures import png_url

TEAPOT = resource("assets", "examples", "teapot.png")


def sketch(offset=0, size=(128, 128)):
    image = Image.new("L", size, "white")
    ImageDraw.Draw(image).ellipse((10 + 5 * offset, 20, 70 + 5 * offset, 100), outline="black", width=3)
    return png_url(image)


def generations(url, **fields):
    """The response to a sketch, by default on the quick model."""
    order = {"scribble": sketch(), "model": "other"} | fields
    return httpx.post(f"{url}v1/images/generations", json=order, timeout=60)


def png(url, **fields):
    return base64.b64decode(generations(url, **fields).raise_for_status().json()["data"][0]["b64_json"])


def opened(content):
    return Image.open(io.BytesIO(base64.b64decode(content) if isinstance(content, str) else content))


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
