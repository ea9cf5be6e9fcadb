"""Scribble to picture on SD 1.5 + ControlNet, with fused CUDA kernels."""
