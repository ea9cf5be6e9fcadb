"""From a host's own models to what networks are built from: named tensors and a config."""
