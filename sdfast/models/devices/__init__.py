"""The device and the number type that a model runs in."""
