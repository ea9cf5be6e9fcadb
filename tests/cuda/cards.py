"""The cards that the kernels are for, as PyTorch describes them."""

from types import SimpleNamespace


def card(name, major, minor, multiprocessors, shared_kilobytes, threads):
    return name, SimpleNamespace(
        name=name.replace("RTX", "GeForce RTX"),
        major=major,
        minor=minor,
        multi_processor_count=multiprocessors,
        shared_memory_per_multiprocessor=shared_kilobytes << 10,
        max_threads_per_multi_processor=threads,
    )


CARDS = dict(
    [
        card("T4", 7, 5, 40, 64, 1024),
        card("A100", 8, 0, 108, 164, 2048),
        card("RTX 3070", 8, 6, 46, 100, 1536),
        card("RTX 4090", 8, 9, 128, 100, 1536),
        card("H100", 9, 0, 132, 228, 2048),
        card("RTX 5060", 12, 0, 30, 100, 1536),
    ]
)
