"""The pictures that the standard kernels are chosen for."""

from itertools import product

from tools.tune.census import Picture

# Those whose plans are measured, each with its weight in the choice.
MEASURED = {
    "headline": (Picture("sd15", (512, 512), painted=True), 4.0),
    "live": (Picture("sd15", (512, 512), steps=4, guided=False, tiny_vae=True, painted=True), 2.0),
    "sdxl": (Picture("sdxl", (1024, 1024), steps=30), 3.0),
    "sdxl-live": (Picture("sdxl", (1024, 1024), steps=4, guided=False, tiny_vae=True), 0.5),
    "8-images": (Picture("sd15", (512, 512), count=8), 3.0),
    "768x768": (Picture("sd15", (768, 768)), 0.5),
    "680x512": (Picture("sd15", (680, 512)), 1.0),
    "520x776": (Picture("sd15", (520, 776)), 0.5),
}

# These only add lines to the table. Their kernels are compiled when someone asks for fast precision.
FAST = {
    f"{name}-fast": MEASURED[name][0]._replace(int8_speedup=2) for name in ("headline", "sdxl", "8-images")
}

# Between them, these meet every kind of call that any size or count makes.
OTHERS = [
    Picture(architecture, size, count, tiny_vae=tiny_vae, painted=True, tokens=77 * count)
    for architecture, (size, count), tiny_vae in product(
        ("sd15", "sdxl"),
        [
            ((64, 64), 1),
            ((256, 256), 3),
            ((328, 248), 1),
            ((512, 768), 2),
            ((832, 1216), 1),
            ((1024, 1024), 2),
            ((1096, 1032), 1),
            ((2048, 2048), 1),
        ],
        (False, True),
    )
]
