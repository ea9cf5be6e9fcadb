"""Packed networks for tests."""

from sdfast.readers.pipeline import read


def pack(module, ops, precision="exact"):
    reading = read(module)
    return reading.pack(reading.weights(next(module.parameters()).device), ops, precision)


def packed(engine):
    """What an engine holds now, by the modules that it was made of."""
    return {module: each.network for module, each in engine.card.packs.known.items() if each.network}
