"""Measures live frames through `/v1/live`, for one client and for eight, beside the engine's own time.

Each client sends its next drawing as soon as it has a frame. They run in a process of their own, so that they
take no turns with the server at Python's interpreter lock. It needs no Gradio.
"""

import argparse
import asyncio
import base64
import io
import json
import multiprocessing
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import count
from typing import Any

from PIL import Image, ImageDraw

PROMPT = "a cottage by a lake"
Frames = list[dict[str, Any]]  # each frame's message, with its `round_trip` and its `end`


def drawing(number: int) -> Image.Image:
    image = Image.new("L", (512, 512), "white")
    pen = ImageDraw.Draw(image)
    pen.rectangle((100, 260, 340, 450), outline="black", width=6)
    pen.line((80, 270, 220, 120 + 5 * number, 360, 270), fill="black", width=6)
    return image


def run_clients(url: str, clients: int, seconds: float, settings: dict[str, Any]) -> Frames:
    from websockets.asyncio.client import connect

    def message(number: int) -> str:
        drawing(number).save(file := io.BytesIO(), "PNG")
        return json.dumps(settings | {"scribble": base64.b64encode(file.getvalue()).decode()})

    async def client(deadline: float) -> Frames:
        frames = []
        async with connect(f"ws{url[4:]}v1/live", proxy=None, max_size=None) as socket:
            while time.perf_counter() < deadline or len(frames) < 2:
                began = time.perf_counter()
                await socket.send(messages[len(frames) % len(messages)])
                while (frame := json.loads(await socket.recv()))["type"] == "status":
                    pass
                if frame["type"] != "frame":
                    raise RuntimeError(frame)
                await socket.recv()
                end = time.perf_counter()
                frames.append(frame | {"round_trip": 1e3 * (end - began), "end": end, "began": began})
        return frames

    async def together() -> Frames:
        deadline = time.perf_counter() + seconds
        each = await asyncio.gather(*(client(deadline) for _ in range(clients)))
        return [frame for frames in each for frame in frames]

    messages = [message(number) for number in range(16)]
    return asyncio.run(together())


def time_engine(engine: Any, batch: int, seconds: float, settings: dict[str, Any], job: Any) -> float:
    """The median milliseconds from decoded drawings to their pictures. The first run records the graphs."""
    from sdfast import Request

    drawings, times = [drawing(number) for number in range(16)], list[float]()
    for number in count():
        began = time.perf_counter()
        requests = [Request(scribble=drawings[(number + i) % 16], **settings) for i in range(batch)]
        engine.run([engine.prepare(request) for request in requests])
        times.append(1e3 * (time.perf_counter() - began))
        if number and sum(times[1:]) >= 1e3 * seconds:
            break
    return statistics.median(times[1:])


def medians(frames: Frames, group: str) -> str:
    stages = frames[0][group]
    return ", ".join(
        f"{name} {statistics.median(each[group][name] for each in frames):.2f}" for name in stages
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="sd15-random")
    parser.add_argument("--preset", default="live")
    parser.add_argument("--device")
    parser.add_argument("--size", type=int, default=512)
    parser.add_argument("--seconds", type=float, default=5, help="for each number of clients")
    options, began = parser.parse_args(), time.perf_counter()

    import torch

    from sdfast.server import limits
    from sdfast.server.access import Access
    from sdfast.server.hosting import serve
    from sdfast.server.jobs import Job
    from sdfast.server.offer import offer_models

    say = partial(print, flush=True)
    settings = {"prompt": PROMPT, "seed": 1, "size": options.size, "ink": "dark"}
    models = offer_models(options.model, preset=options.preset, device=options.device)
    with (
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as outside,
        serve(models, Access()) as server,
    ):
        name, loaded = server.wait_until_ready(), models.get(models.first)
        assert loaded
        engine, device = loaded.engine, loaded.engine.model.device
        card = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
        say(f"{name} at size {options.size} on {card}, ready after {time.perf_counter() - began:.0f} s")
        say("\n| Path | Frames a second | A frame, median ms | 90th percentile | Mean batch |")
        say("|---|---|---|---|---|")

        def engine_ms(batch: int, seconds: float) -> float:
            work = partial(time_engine, engine, batch, seconds, settings)
            return server.service.worker.submit(Job(), work).outcome.result()

        def through_the_socket(clients: int) -> Frames:
            frames = outside.submit(run_clients, server.url, clients, options.seconds, settings).result()
            trips = [frame["round_trip"] for frame in frames]
            span = max(frame["end"] for frame in frames) - min(frame["began"] for frame in frames)
            batch = len(frames) / sum(1 / frame["batch"] for frame in frames)
            median, slow = statistics.median(trips), statistics.quantiles(trips, n=10)[-1]
            say(
                f"| {clients} client{'s' * (clients > 1)} | {len(frames) / span:.1f} | "
                f"{median:.1f} | {slow:.1f} | {batch:.1f} |"
            )
            return frames

        alone = engine_ms(1, options.seconds / 3)
        say(f"| The engine alone | {1e3 / alone:.1f} | {alone:.1f} | | 1 |")
        one = through_the_socket(1)
        for batch in range(2, limits.SHARED_BATCH):
            engine_ms(batch, 0)
        full = engine_ms(batch := limits.SHARED_BATCH, options.seconds / 3)
        say(f"| The engine, in batches | {1e3 * batch / full:.1f} | {full:.1f} | | {batch} |")
        eight = through_the_socket(8)

    added = statistics.median(frame["round_trip"] for frame in one) - alone
    say(f"\nThe server adds {added:.1f} ms for one client.")
    for clients, frames in (("One client", one), ("Eight clients", eight)):
        say(f"{clients}, median ms. Server: {medians(frames, 'server_timings')}.")
        say(f"  The engine, for a whole batch: {medians(frames, 'timings')}.")
    say(f"Notices: {one[-1]['notices']}. It all took {time.perf_counter() - began:.0f} s.")


if __name__ == "__main__":
    main()
