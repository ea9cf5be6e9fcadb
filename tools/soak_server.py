"""Sends mixed requests from eight clients to `mini`, and checks each picture against the one made alone.

Some clients leave early, and some requests are bad. The exit status is 1 if any reply is wrong, or if the
server's memory grows.
"""

import argparse
import base64
import io
import json
import random
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import httpx
import numpy as np
import psutil
from PIL import Image, ImageDraw
from websockets.sync.client import connect

KINDS = 60  # of request
GROWTH_MB = 20  # what a memory allocator may wander by
ROUNDING = 2  # levels of 255


def as_text(image: Image.Image) -> str:
    image.save(file := io.BytesIO(), "PNG")
    return base64.b64encode(file.getvalue()).decode()


def make_request(seed: int) -> dict[str, Any]:
    """Many differ only in what may differ within a batch."""
    choose, colours = random.Random(seed).choice, ("red", "green", "blue", "yellow")
    scribble = Image.new("L", (64, 64), "white")
    ImageDraw.Draw(scribble).ellipse((seed % 20, 8, 40 + seed % 23, 56), outline="black", width=2)
    request = {"seed": seed, "prompt": f"a {choose(colours)} shape on a {choose(colours)} background"}
    request |= {"scribble": as_text(scribble), "size": 32, "steps": 2, "guidance": choose((2, 5))}
    others: list[dict[str, Any]] = [{}] * 6 + [{"size": 48}, {"steps": 12}, {"count": 2}, {"kernels": False}]
    others += [{"sampler": "euler-a"}, {"scribble": None}, {"preset": "live"}]
    others += [{"image": as_text(Image.new("RGB", (32, 32), choose(colours)))}]
    return request | choose(others) | {"output_format": "png"}


def over_http(client: httpx.Client, request: dict[str, Any]) -> tuple[list[bytes], int]:
    reply = client.post("v1/images/generations", json=request).raise_for_status().json()
    return [base64.b64decode(each["b64_json"]) for each in reply["data"]], reply["batch"]


def over_a_socket(url: str, request: dict[str, Any], leave: bool) -> tuple[list[bytes], int]:
    with connect(f"ws{url[4:]}v1/live", proxy=None) as socket:
        socket.send(json.dumps(request))
        if leave:
            time.sleep(0.05)
            return [], 0
        while (frame := json.loads(socket.recv(120)))["type"] == "status":
            pass
        return [bytes(socket.recv(120)) for _ in range(frame["count"])], frame["batch"]  # type: ignore[arg-type]


def pixels(files: list[bytes]) -> np.ndarray:
    return np.stack([np.array(Image.open(io.BytesIO(file)), int) for file in files])


def soak(url: str, server: psutil.Process, total: int) -> bool:
    client, requests = (
        httpx.Client(base_url=url, timeout=120, trust_env=False),
        [*map(make_request, range(KINDS))],
    )
    alone = [pixels(over_http(client, request)[0]) for request in requests]

    def visit(number: int) -> str:
        chance = random.Random(number)
        kind, way = (
            chance.randrange(KINDS),
            chance.choices(("http", "socket", "left", "bad"), (9, 9, 1, 1))[0],
        )
        if way == "bad":
            status = client.post(
                "v1/images/generations", json=requests[kind] | {"scribble": "AAAA"}
            ).status_code
            return "refused" if status == 400 else "wrong"
        files, batch = (
            over_http(client, requests[kind])
            if way == "http"
            else over_a_socket(url, requests[kind], way == "left")
        )
        if way == "left":
            return way
        if np.abs(pixels(files) - alone[kind]).max() > ROUNDING:
            return "wrong"
        return "right, in a shared batch" if batch > len(files) else "right, alone"

    outcomes, memory = Counter[str](), []
    with ThreadPoolExecutor(8) as pool:
        for part in np.array_split(range(total), 5):
            outcomes.update(pool.map(visit, part.tolist()))
            memory.append(round(server.memory_info().rss / 2**20))
    print(f"{total} requests: {dict(outcomes)}\nMB of memory after each fifth: {memory}")
    return not outcomes["wrong"] and memory[-1] - memory[0] <= GROWTH_MB


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=1000)
    total = parser.parse_args().requests
    command = [sys.executable, "-m", "sdfast", "serve", "--model", "mini", "--device", "cpu"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as server:
        try:
            assert server.stdout
            address, ready = server.stdout.readline(), server.stdout.readline()
            passed = ready and soak(address.split()[-1], psutil.Process(server.pid), total)
        finally:
            server.terminate()
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()
