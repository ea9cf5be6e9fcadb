"""Networks on a backend's operations, each built from named tensors and a small config.

The names are diffusers'. A network never changes: other weights make another network.
"""
