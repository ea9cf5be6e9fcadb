"""The settings that a picture's file stores: writing ours, and reading ours and other tools'."""

from sdfast.inputs.parameters.png import png_info

__all__ = ["png_info"]
