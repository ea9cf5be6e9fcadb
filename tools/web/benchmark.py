"""Measures what the page adds to the engine's time, and what live frames leave behind in memory and on disk.

Other flags go to `sdfast ui`. The exit status is 1 if a target is missed.
"""

import argparse
import math
import os
import statistics
import sys
from collections.abc import Iterator

import psutil
from driver import App, open_app

OVERHEAD_MS = 40
GROWTH_MB = 20  # what a memory allocator may wander by
WARM_UP_FRAMES = 50
FRAMES_A_STROKE = 10

# From the pointer event's own timestamp to the start of the display frame that shows the picture.
PROBE = """() => {
    let pen;
    for (const type of ["pointerdown", "pointermove", "pointerup"]) {
        sketch.addEventListener(type, (event) => (pen = event.timeStamp));
    }
    window.expectFrame = () => {
        window.overhead = new Promise((resolve) => {
            const painted = () => resolve(performance.now() - pen - latency.dataset.milliseconds);
            picture.addEventListener("load", () => requestAnimationFrame(painted), { once: true });
        });
    };
}"""


def frames(app: App) -> Iterator[tuple[str, float]]:
    """Draws for ever, a pointer event to a frame. Yields each event's kind and its overhead."""
    page = app.page
    box = page.locator("#sketch").bounding_box()
    assert box
    page.evaluate(PROBE)
    for index in range(sys.maxsize):
        reach = 0.25 + 0.15 * math.sin(index / 7)
        x = box["x"] + box["width"] * (0.5 + reach * math.cos(index / 3))
        y = box["y"] + box["height"] * (0.5 + reach * math.sin(index / 3))
        lifts = index % FRAMES_A_STROKE == FRAMES_A_STROKE - 1
        page.evaluate("expectFrame()")
        if lifts:
            page.mouse.up()
        else:
            page.mouse.move(x, y)
            if index % FRAMES_A_STROKE == 0:
                page.mouse.down()
        overhead = page.evaluate("overhead")
        if lifts:
            page.wait_for_selector("#download:enabled")
            page.evaluate("picture.decode()")
        yield "pen up" if lifts else "pen down", overhead


def take_up(app: App, tool: str) -> None:
    """Colour goes under an example's lines: as dabs on nothing, or on a picture that was kept."""
    if tool == "pen":
        return
    page = app.page
    page.get_by_role("button", name="teapot").click()
    page.wait_for_selector("#download:enabled")
    page.uncheck("#live")
    page.fill("#prompt", "a shape")
    page.click("#keep" if tool == "picture" else "#paint")
    page.wait_for_selector("#paint[aria-pressed=true]")
    pictures = page.locator("#gallery button").count()
    page.click("#generate")
    page.wait_for_selector(f"#gallery button:nth-child({pictures + 1})")
    page.check("#live")


def footprint(app: App) -> dict[str, float]:
    """In megabytes."""
    devtools = app.page.context.new_cdp_session(app.page)
    devtools.send("HeapProfiler.collectGarbage")
    sizes = {
        "server's memory": psutil.Process(app.pid).memory_info().rss,
        "page's heap": devtools.send("Runtime.getHeapUsage")["usedSize"],
        "temporary files": sum(path.stat().st_size for path in app.folder.rglob("*") if path.is_file()),
    }
    return {name: size / 2**20 for name, size in sizes.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--frames", type=int, default=1000)
    parser.add_argument("--size", default="512")
    parser.add_argument("--steps", default="1")
    parser.add_argument("--model", default="mini")
    parser.add_argument("--tool", choices=("pen", "dabs", "picture"), default="pen", help=take_up.__doc__)
    options, flags = parser.parse_known_args()

    overheads: dict[str, list[float]] = {}
    with open_app(["--model", options.model, *flags], viewport={"width": 1440, "height": 900}) as app:
        app.page.fill("#size", options.size)
        app.page.fill("#steps", options.steps)
        app.page.check("#live")
        take_up(app, options.tool)
        drawing = frames(app)
        for _ in range(WARM_UP_FRAMES):
            next(drawing)
        before = footprint(app)
        for _, (kind, overhead) in zip(range(options.frames), drawing, strict=False):
            overheads.setdefault(kind, []).append(overhead)
        after = footprint(app)

    load = f"load {os.getloadavg()[0]:.1f} on {os.cpu_count()} cores"
    print(f"{options.frames} frames of {options.model} at size {options.size}, {options.tool}, {load}")
    for kind, times in overheads.items():
        median, slow = statistics.median(times), statistics.quantiles(times, n=10)[-1]
        print(f"{kind}: the page adds {median:.1f} ms (median), {slow:.1f} ms (90th percentile)")
    for name in before:
        print(f"{name}: {before[name]:.1f} MB, then {after[name]:.1f} MB")
    quick = all(statistics.median(times) <= OVERHEAD_MS for times in overheads.values())
    flat = all(after[name] - before[name] <= GROWTH_MB for name in before)
    sys.exit(0 if quick and flat and after["temporary files"] == before["temporary files"] else 1)


if __name__ == "__main__":
    main()
